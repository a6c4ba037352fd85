"""The `transaction()` blocks that are open in this thread or task.

A task inherits the blocks that were open when it was made, so several can work in one transaction,
and their inner blocks can overlap in time.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.transaction import Transaction
from tensorwell.errors import StateError

_entered: ContextVar[Mapping[Connection, "Block"]] = ContextVar(
    "tensorwell_blocks", default=MappingProxyType({})
)


def open_block(connection: Connection) -> "Block | None":
    block = _entered.get().get(connection)
    while block and not block.is_open:
        block = block.outer
    return block


class Block:
    def __init__(self, transaction: Transaction, outer: "Block | None" = None) -> None:
        self.transaction = transaction
        self.outer = outer
        self.is_open = True
        self._writes = 0
        self._inner: set[Block] = set()
        self._tangled = False

    def __enter__(self) -> None:
        _entered.set({**_entered.get(), self.transaction.connection: self})

    def __exit__(self, *exception: object) -> None:
        # Not a reset to the old value: generators can leave two databases' blocks in any order.
        self.is_open = False
        still_open = {connection: open_block(connection) for connection in _entered.get()}
        _entered.set({connection: block for connection, block in still_open.items() if block})

    def check_usable(self) -> None:
        self.transaction.check_process()
        if self.outer and not self.transaction.is_open:
            raise StateError(
                "The transaction around this block ended before the block did, and none of the "
                "block's writes were committed; wait for a task in the transaction that made it."
            )

    def note_write(self) -> None:
        block: Block | None = self
        while block:
            block._writes += 1
            block = block.outer

    @contextmanager
    def nested(self) -> Iterator[None]:
        """An inner block, whose writes an error undoes."""
        transaction, root = self.transaction, self
        while root.outer:
            root = root.outer
        with transaction.lock:
            inner, mark, writes = Block(transaction, self), transaction.mark(), root._writes
            root._inner.add(inner)
        try:
            with inner:
                yield
            inner.check_usable()
        except BaseException:
            transaction.check_process()  # After a fork, nobody would release the lock.
            with transaction.lock:
                if inner._writes and transaction.is_open:
                    root._tangled |= root._writes - writes > inner._writes
                    transaction.roll_back(mark)
                    self.note_write()
            raise
        finally:
            root._inner.discard(inner)

    def check_whole(self) -> None:
        """Before the commit: every inner block must be in it either whole or not at all."""
        if self._tangled:
            raise StateError(
                "An inner transaction() block failed after another task had written to the same "
                "transaction, so it could not be undone alone. Nothing was written: give each task "
                "its own transaction, or run the inner blocks one at a time."
            )
        if any(block._writes for block in list(self._inner)):
            raise StateError(
                "Another task is still in an inner transaction() block. Nothing was written: wait "
                "for a task in the transaction that made it."
            )
