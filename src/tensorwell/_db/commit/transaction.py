"""Optimistic transactions: work on a private snapshot, then race for the next slot of the log."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.log import Record
from tensorwell._db.commit.reading import Reading
from tensorwell._db.state.footprint import About, Fact, Footprint
from tensorwell._db.state.ops import Op
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._layout.writer import FileWriter
from tensorwell.errors import ConflictError, FormatError, StateError, StorageError

_MOST_CHANGES_LISTED = 16


class Transaction(Reading):
    def __init__(self, connection: Connection, message: str | None = None) -> None:
        super().__init__(connection, connection.log.head(), self)
        self.base = self.snapshot
        self.identity = os.urandom(16).hex()
        self.reads = Footprint([(About.EVERYTHING,), (About.ABANDONED, self.identity)])
        self.origin: Reading = self
        """Where literal positions are looked up."""
        self.writer = FileWriter(connection.files, bytes.fromhex(self.identity))
        self.ops: list[tuple[Op, str | None]] = []
        self.outcome: Snapshot | None = None
        """The snapshot after the commit."""
        self.landing = self.base
        """The snapshot that the operations were last applied to."""
        self.lock = threading.RLock()
        self._message = message
        self._process = os.getpid()

    @property
    def is_open(self) -> bool:
        return self.reads is not None

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise StateError(
                "This transaction began in the process that this one was forked from; "
                "fork outside of transactions."
            )

    def pinned(self) -> Reading:
        return Reading(self.connection, self.snapshot, self)

    def note_reach(self, dimension: str, stop: int) -> None:
        # Rows that this transaction appended keep their ids only if nobody else appends first.
        before = self.base.nodes.get(dimension)
        if before is not None and stop > before.extent:
            self.note(About.LENGTH, dimension)

    def explain_damage(self) -> None:
        if self._catch_up(self.base).has_expired(self.base.version):
            raise ConflictError(
                f"gc removed version {self.base.version} while a transaction was reading it; "
                "run the transaction again."
            )

    def apply(self, op: Op, change: str | None = None) -> None:
        """Add an operation. `change` says what it does, for the history."""
        self.snapshot = op.apply(self.snapshot)
        self.ops.append((op, change))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """An error undoes the operations of the block. What it read still counts as read."""
        snapshot, count = self.snapshot, len(self.ops)
        try:
            yield
        except BaseException:
            self.snapshot = snapshot
            del self.ops[count:]
            raise

    def commit(self) -> None:
        self.check_process()
        if not self.ops:
            self.outcome = self.snapshot
            self.abort()
            return
        try:
            self._finish_files()
            outcome = self._publish()
        except (ConflictError, FormatError, StorageError):
            self.abort()
            raise
        finally:
            # After any other error the record may be in the log, so its files must stay.
            self._close()
        self.outcome = outcome
        self.connection.log.committed(outcome)

    def abort(self) -> None:
        if self.is_open and os.getpid() == self._process:
            self.writer.discard()
        self._close()

    def _close(self) -> None:
        # Without the cycles, the snapshot and its maps go as soon as nothing uses them.
        self.reads = self.within = None
        self.__dict__.pop("origin", None)

    def _finish_files(self) -> None:
        try:
            self.writer.finish()
        except StorageError:
            self._catch_up(self.base)  # If gc took the files, this says so.
            raise

    def _publish(self) -> Snapshot:
        ops = tuple(op for op, _ in self.ops)
        changes = list(dict.fromkeys(change for _, change in self.ops if change))
        if (more := len(changes) - _MOST_CHANGES_LISTED) > 0:
            changes[_MOST_CHANGES_LISTED:] = [f"and {more} more"]
        log = self.connection.log
        # Locally, looking first is far cheaper than syncing a record that will lose.
        head = self.base if self.connection.store.remote else self._catch_up(self.base)
        while True:
            now = max(time.time_ns() // 1000, head.time + 1)
            record = Record(head.version + 1, self.identity, now, self._message, (*changes,), ops)
            if head is self.base:
                outcome = replace(self.snapshot, version=record.version, time=now)
            else:
                outcome = record.apply(head)
            if log.publish(record):
                self.landing = head
                return outcome
            head = self._catch_up(head)

    def _catch_up(self, snapshot: Snapshot) -> Snapshot:
        """Replay the commits since `snapshot`, and fail if one of them changed what was read."""
        log, reads = self.connection.log, self.reads or Footprint()
        for record in log.after(snapshot.version):
            if (About.COMMITTED, record.transaction) in reads.facts:
                raise self._conflict(record, (About.COMMITTED,))
            after, step = log.replay(record, snapshot), snapshot
            for op in record.ops:
                if fact := reads.overlap(op.footprint(step)):
                    raise self._conflict(record, fact)
                step = op.apply(step) if len(record.ops) > 1 else after
            log.advance(snapshot := after)
        return snapshot

    def _conflict(self, record: Record, fact: Fact) -> ConflictError:
        subject = Reading(self.connection, self.base).describe(fact[1] if len(fact) > 1 else "")
        return ConflictError(
            f"Version {record.version} {fact[0].value.format(subject)}, and this transaction, "
            f"begun at version {self.base.version}, depends on that. Nothing was written: run it "
            "again, as db.transact(fn) does."
        )
