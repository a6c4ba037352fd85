"""Decides which snapshot a handle reads, and which transaction its writes join."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from types import MappingProxyType
from typing import TypeVar

from tensorwell._core.limits import MAX_MESSAGE_LENGTH
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.merge import merge_committed_patches
from tensorwell.errors import ConflictError, ExpiredError, ReadOnlyError, SchemaError, StateError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.25
_open: ContextVar[Mapping[Connection, Transaction]] = ContextVar(
    "tensorwell_transactions", default=MappingProxyType({})
)
# Its own generator: the user's seeded one must not move, nor make rivals pause alike.
_jitter = random.SystemRandom()


class Scope:
    """With `pinned`, one read-only snapshot. Otherwise the open transaction, or else the head."""

    def __init__(self, connection: Connection, pinned: Reading | None = None) -> None:
        self.connection = connection
        self.pinned = pinned

    def current(self) -> Transaction | None:
        self.connection.check_open()
        transaction = None if self.pinned else _open.get().get(self.connection)
        if transaction is None or not transaction.is_open:
            return None
        transaction.check_process()
        return transaction

    def read(self, look: Callable[[Reading], T]) -> T:
        connection = self.connection
        if transaction := self.current():
            with transaction.lock:
                return look(transaction)
        if self.pinned:
            connection.check_kept(self.pinned.snapshot.version, connection.log.known)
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
        if outer := self.current():
            with outer.lock, self.transaction() as transaction:
                return change(transaction)
        origin: Reading | None = None

        def attempt(transaction: Transaction) -> T:
            nonlocal origin
            transaction.origin = origin = origin or Reading(self.connection, transaction.base)
            return change(transaction)

        return self.retrying(attempt)

    def retrying(self, attempt: Callable[[Transaction], T], message: str | None = None) -> T:
        for failures in count():
            try:
                with self.transaction(message) as transaction:
                    result = attempt(transaction)
            except ConflictError:
                limit = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures, 16), _LONGEST_PAUSE_SECONDS)
                time.sleep(_jitter.uniform(0, limit))
            else:
                break
        return result

    @contextmanager
    def transaction(
        self, message: str | None = None, *, writing: bool = True
    ) -> Iterator[Transaction]:
        if writing or self.pinned:
            self.check_writable()
        if message is not None and (
            not isinstance(message, str) or len(message) > MAX_MESSAGE_LENGTH
        ):
            raise SchemaError(
                f"The message {message!r:.80} must be a str within {MAX_MESSAGE_LENGTH} characters."
            )
        if outer := self.current():
            with outer.savepoint():
                yield outer
            return
        transaction = Transaction(self.connection, message)
        token = _open.set({**_open.get(), self.connection: transaction})
        try:
            yield transaction
            with transaction.lock:
                transaction.check_process()
                self.connection.check_open()
                merge_committed_patches(transaction)
                transaction.commit()
        finally:
            transaction.abort()
            _open.reset(token)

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
