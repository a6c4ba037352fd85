"""The handle of a whole database: its transactions, history and upkeep."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar

from tensorwell._core.arguments import whole_number
from tensorwell._core.names import suggest
from tensorwell._db.commit.connection import EPOCH, MICROSECOND, Connection, Ref
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.handles.scope import Scope
from tensorwell._db.handles.workspace import Workspace
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import Restore, Tag, Untag
from tensorwell._db.state.paths import check_name
from tensorwell._db.state.snapshot import ROOT
from tensorwell._db.upkeep.compact import compact
from tensorwell._db.upkeep.gc import GcPlan, GcReport
from tensorwell._db.upkeep.verify import VerifyReport, verify
from tensorwell._storage import open_store
from tensorwell.errors import NotFoundError, SchemaError

T = TypeVar("T")


@dataclass(frozen=True)
class Commit:
    """One entry of the history. `time` is in UTC, and never goes back."""

    version: int
    time: datetime
    message: str | None
    changes: tuple[str, ...]
    transaction: str


def open(
    path: str | os.PathLike[str],
    mode: str = "r",
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> "Database":
    """Open a database. Mode "r" reads; "a" also writes, and creates the database if need be."""
    if mode not in ("r", "a"):
        raise SchemaError(
            f"The mode {mode!r} is unknown; use 'r' to read, or 'a' to also write and create."
        )
    store = open_store(path, storage_options)
    connection = Connection(store, writable=mode == "a", create=mode == "a")
    if connection.writable:
        store.check_writable()
    return Database(Scope(connection), ROOT, store.location)


class Database(Workspace):
    """The root workspace. Safe to share between threads, and to open from many processes."""

    @contextmanager
    def transaction(self, message: str | None = None) -> Iterator[None]:
        """Commit the block's writes together when it ends, or none of them if it raises.

        Every handle of this database joins, in this thread or task, and reads one version plus the
        block's own writes. Raises `ConflictError` if another commit changed what was read. A block
        within another is part of it, and an error undoes only the inner one's writes.
        """
        with self._scope.transaction(message):
            yield

    def transact(self, fn: Callable[[], T], message: str | None = None) -> T:
        """Call `fn()` in a transaction, again and again until one commits; return its result."""
        if not callable(fn):
            raise SchemaError(f"transact takes a function to call, not {fn!r:.80}.")

        def attempt(_: object) -> T:
            result = fn()
            if inspect.iscoroutine(result) or inspect.isgenerator(result):
                result.close()
                raise SchemaError(
                    f"{fn!r:.80} returned a {type(result).__name__}, which would run after the "
                    "transaction; give a plain function, or use `with db.transaction()` within it."
                )
            return result

        if self._scope.current():
            with self._scope.transaction(message) as transaction:
                return attempt(transaction)
        return self._scope.retrying(attempt, message)

    def history(self, limit: int | None = None) -> list[Commit]:
        """The commits up to this version, oldest first; with `limit`, only the newest so many."""
        last = self.version
        first = 1 if limit is None else max(last - whole_number(limit, "limit") + 1, 1)
        return [
            Commit(r.version, EPOCH + r.time * MICROSECOND, r.message, r.changes, r.transaction)
            for r in self._scope.connection.log.records(range(first, last + 1))
        ]

    def at(self, ref: Ref) -> "Database":
        """A read-only database at a version, a tag, or a time (local, if it has no zone)."""
        connection = self._scope.connection
        transaction = self._scope.current()
        if transaction and isinstance(ref, str):
            ref = self._scope.read(lambda _: _kept_version(transaction, ref))
        reading = Reading(connection, connection.snapshot(ref))
        return Database(Scope(connection, reading), ROOT, connection.store.location)

    @property
    def tags(self) -> dict[str, int]:
        def look(reading: Reading) -> dict[str, int]:
            reading.note(About.TAGS)
            return dict(reading.snapshot.tags)

        return self._scope.read(look)

    def tag(self, name: str, ref: Ref | None = None) -> None:
        """Name a version, the current one by default, and keep it from `gc`.

        In a transaction that has written, the current version is the one that it will commit.
        """
        name = check_name(name, "tag")

        def change(transaction: Transaction) -> None:
            transaction.note(About.TAGS, name)
            version = None
            if ref is not None or not transaction.ops:
                version = _kept_version(transaction, ref)
            taken = transaction.snapshot.tags.get(name)
            if taken is None:
                transaction.apply(Tag(name, version), f"tag {name!r}")
            elif taken != version:
                raise SchemaError(
                    f"The tag {name!r} already names version {taken}; untag it first."
                )
            else:
                transaction.connection.log.make_durable(transaction.base.version)

        self._scope.write(change)

    def untag(self, name: str) -> None:
        def change(transaction: Transaction) -> None:
            transaction.note(About.TAGS, name)
            tags = transaction.snapshot.tags
            if name not in tags:
                raise NotFoundError(f"There is no tag {name!r}; {suggest(name, tags)}")
            transaction.apply(Untag(name), f"untag {name!r}")

        self._scope.write(change)

    def restore(self, ref: Ref) -> None:
        """Commit a version's contents and append keys again. History and tags stay as they are."""
        if ref is None:
            raise SchemaError("None names no version to restore; give a number, a tag or a time.")
        more_may_follow = self._scope.current() is not None

        def change(transaction: Transaction) -> None:
            past = transaction.connection.log.at(_kept_version(transaction, ref))
            # Later operations of this transaction count on the ids that the restore leaves.
            for uid in past.nodes if more_may_follow else ():
                transaction.note(About.LENGTH, uid)
            transaction.apply(Restore(past.nodes), f"restore version {past.version}")

        self._scope.write(change)

    def compact(self) -> int:
        """Fold in patches, drop deleted rows and merge small segments; `gc` then frees the space.

        No value or position changes, and no writer is held up. Returns how many tensors it rewrote.
        """
        self._scope.check_outside_transaction("compact()")
        return self._scope.write(lambda t: compact(t, t.snapshot.tensors()))

    def gc(self, *, keep: timedelta = timedelta(days=7), dry_run: bool = False) -> GcReport:
        """Remove what neither the latest version, a tag, nor a version live within `keep` needs.

        A transaction that has written no file within `keep` is given up, and fails to commit.
        """
        if not isinstance(keep, timedelta) or keep < timedelta(0):
            raise SchemaError(f"keep is {keep!r}; give a timedelta that is not negative.")
        scope = self._scope
        scope.check_outside_transaction("gc()")
        if dry_run:
            return GcPlan(scope.connection, scope.connection.log.head(), keep).report()
        return scope.write(lambda t: GcPlan(t.connection, t.base, keep).announce(t)).carry_out()

    def verify(self) -> VerifyReport:
        """Check every file that a kept version needs. `CorruptionError` lists all the damage."""
        self._scope.connection.check_open()
        return verify(self._scope.connection)

    def close(self) -> None:
        """Make the handles unusable. Datasets made from them go on working."""
        if not self._scope.pinned:
            self._scope.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _kept_version(transaction: Transaction, ref: Ref | None) -> int:
    transaction.note(About.EXPIRY)
    if isinstance(ref, str):
        transaction.note(About.TAGS, ref)
    return transaction.connection.kept_version(ref, transaction.snapshot)
