"""The `transaction()` blocks that are open in this thread or task.

A task inherits the blocks that were open when it was made, so several can work in one transaction,
and their inner blocks can overlap in time.
"""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

from tensorwell._core.support.guarded import guarded
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.write.merge import merge_committed_patches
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
    """After `enter`, clear `is_open` and call `leave`: Ctrl-C can skip a call, but not a store."""

    def __init__(self, transaction: Transaction, outer: "Block | None" = None) -> None:
        self.transaction = transaction
        self.outer = outer
        self.is_open = True
        self._owns_files = outer is None
        self._writes = 0
        self._inner: set[Block] = set()
        self._tangled = False

    def enter(self) -> None:
        _entered.set({**_entered.get(), self.transaction.connection: self})

    def commit(self) -> None:
        transaction = self.transaction
        transaction.check_process()
        with transaction.lock:
            transaction.connection.check_open()
            self._check_whole()
            merge_committed_patches(transaction)
            # From here the record may be in the log, and only the commit knows if it is not.
            self._owns_files = False
            try:
                transaction.commit()
            finally:
                self.is_open = False

    def leave(self) -> None:
        if self._owns_files:
            self.transaction.abort()
        # Not a reset to the old value: generators can leave two databases' blocks in any order.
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

    @guarded
    def nested(self) -> Iterator[None]:
        """An inner block, whose writes an error undoes."""
        transaction, root = self.transaction, self
        while root.outer:
            root = root.outer
        with transaction.lock:
            inner, mark, writes = Block(transaction, self), transaction.mark(), root._writes
            root._inner.add(inner)
        try:
            inner.enter()
            yield
            inner.check_usable()
        except BaseException:
            transaction.check_process()  # After a fork, nobody would release the lock.
            with transaction.lock:
                inner.is_open = False
                if inner._writes and transaction.is_open:
                    root._tangled |= root._writes - writes > inner._writes
                    transaction.roll_back(mark)
                    self.note_write()
            raise
        finally:
            inner.is_open = False
            root._inner.discard(inner)
            inner.leave()

    def _check_whole(self) -> None:
        """Every inner block must be in the commit either whole or not at all."""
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
