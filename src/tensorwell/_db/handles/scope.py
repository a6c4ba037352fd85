"""Decides which snapshot a handle reads, and which transaction its writes join."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorwell._core.support.backoff import back_off
from tensorwell._core.support.guarded import guarded
from tensorwell._core.support.limits import MAX_MESSAGE_LENGTH
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.handles.blocks import Block, open_block
from tensorwell.errors import ConflictError, ExpiredError, ReadOnlyError, SchemaError, StateError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25


class Scope:
    """With `pinned`, one read-only snapshot. Otherwise the open transaction, or else the head."""

    def __init__(self, connection: Connection, pinned: Reading | None = None) -> None:
        self.connection = connection
        self.pinned = pinned

    def _block(self) -> Block | None:
        self.connection.check_open()
        block = None if self.pinned else open_block(self.connection)
        if block:
            block.check_usable()
        return block

    def current(self) -> Transaction | None:
        block = self._block()
        return block.transaction if block else None

    def read(self, look: Callable[[Reading], T]) -> T:
        connection = self.connection
        if transaction := self.current():
            with transaction.lock:
                return look(transaction)
        if self.pinned:
            self.pinned.check_kept()
            return look(self.pinned)
        while True:
            head = connection.log.head()
            try:
                return look(Reading(connection, head))
            except ExpiredError:
                # Unless a gc overtook this very read, the error is about another version.
                if not connection.log.head().has_expired(head.version):
                    raise

    def write(self, change: Callable[[Transaction], T]) -> T:
        """Run `change` in the open transaction, or else in one of its own until that commits."""
        self.check_writable()
        while block := self._block():
            joined = block.transaction
            with joined.lock:
                # The task that owns the transaction may have committed it while this one waited.
                if joined.is_open:
                    mark = joined.mark()
                    try:
                        result = change(joined)
                        block.note_write()  # Uncounted, it would outlast its block's failure.
                    except BaseException:
                        joined.roll_back(mark)
                        raise
                    return result
        origin: Reading | None = None

        def attempt(transaction: Transaction) -> T:
            nonlocal origin
            transaction.origin = origin = origin or Reading(self.connection, transaction.base)
            return change(transaction)

        return self.retrying(attempt)

    def retrying(self, attempt: Callable[[Transaction], T], message: str | None = None) -> T:
        """Run `attempt` in one new transaction after another, until one commits."""
        self._check_can_begin(message)
        failures = 0
        while True:
            self.connection.check_open()
            # Not `transaction()`: Ctrl-C can skip the exit of a `with`, and all later writes would
            # then join a transaction that never commits.
            block = Block(Transaction(self.connection, message))
            try:
                block.enter()
                result = attempt(block.transaction)
                block.commit()
                return result
            except ConflictError:
                pass
            finally:
                block.is_open = False
                block.leave()
            back_off(failures, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            failures += 1

    @guarded
    def transaction(self, message: str | None = None) -> Iterator[Transaction]:
        self._check_can_begin(message)
        if outer := self._block():
            with outer.nested():
                yield outer.transaction
            return
        block = Block(Transaction(self.connection, message))
        try:
            block.enter()
            yield block.transaction
            block.commit()
        finally:
            block.is_open = False
            block.leave()

    def _check_can_begin(self, message: object) -> None:
        if self.pinned:
            self.check_writable()
        if message is not None and (
            not isinstance(message, str) or len(message) > MAX_MESSAGE_LENGTH
        ):
            raise SchemaError(
                f"The message {message!r:.80} must be a str within {MAX_MESSAGE_LENGTH} characters."
            )

    def check_writable(self) -> None:
        if self.pinned:
            raise ReadOnlyError(
                f"This is a read-only view of version {self.pinned.snapshot.version}; write "
                "through the database's own handles, with tensor.write(as_of=) for its positions."
            )
        if not self.connection.writable:
            raise ReadOnlyError(
                f"{self.connection.store.location!r} is open for reading; open it with mode='a'."
            )

    def check_outside_transaction(self, action: str) -> None:
        if self.current():
            raise StateError(f"{action} commits by itself; call it outside of the transaction.")
