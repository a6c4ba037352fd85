"""Garbage collection: first commit what will go, and only then remove it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from tensorwell._db.commit import checkpoints
from tensorwell._db.commit.connection import MICROSECOND, Connection
from tensorwell._db.commit.log import Log
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import Expire
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._layout.grid.segments import DATA, Stream
from tensorwell._storage.local import SCRATCH, is_draft
from tensorwell._storage.store import Entry

_DATA_FILE = re.compile(rf"{DATA}/([0-9a-f]{{32}})-[0-9]+")
_DRAFT_SECONDS = 3600


@dataclass(frozen=True)
class GcReport:
    """What `gc` removed, or would remove.

    Attributes:
        expired_versions: How many versions can no longer be read.
        files: How many files went.
        bytes: Their total size.
        paths: Their paths within the database.
    """

    expired_versions: int
    files: int
    bytes: int
    paths: tuple[str, ...] = field(repr=False)


class GcPlan:
    """What can go, as of one snapshot."""

    def __init__(self, connection: Connection, head: Snapshot, keep: timedelta) -> None:
        self._connection, self._head = connection, head
        log = connection.log
        # The files of commits that this process cannot see or understand would look unneeded.
        log.check_complete()
        log.check_writable()
        cutoff = time.time_ns() // 1000 - keep // MICROSECOND
        horizon = max(log.version_at(cutoff, head.version) if keep else head.version, head.horizon)
        spared = tuple(sorted({version for version in head.tags.values() if version < horizon}))
        needed = {s.key for version in (*spared, horizon) for s in _streams_at(log, version)}
        needed.update(s.key for s in _streams_added(log, range(horizon + 1, head.version + 1)))

        by_transaction = defaultdict(list)
        for entry in connection.store.entries(DATA):
            if found := _DATA_FILE.fullmatch(entry.key):
                by_transaction[found[1]].append(entry)
        self._doomed: list[Entry] = []
        abandoned = []
        for name, entries in by_transaction.items():
            unneeded = [entry for entry in entries if entry.key not in needed]
            # A recent file may belong to a transaction that is still at work.
            if unneeded and (not keep or max(entry.modified for entry in entries) * 1e6 < cutoff):
                self._doomed += unneeded
                abandoned.append(name)
        self._expire = Expire(horizon, spared, tuple(abandoned))
        self._expired = (horizon - len(spared)) - (head.horizon - len(head.spared))
        self._doomed += self._leftovers()

    def _leftovers(self) -> list[Entry]:
        """Checkpoints that no kept version starts from, and drafts of writers that died."""
        store, interval = self._connection.store, checkpoints.INTERVAL
        horizon = self._expire.horizon
        kept = {version // interval for version in self._expire.spared}
        stale = time.time() - _DRAFT_SECONDS
        found = [e for e in store.entries(SCRATCH) if is_draft(e.key) and e.modified < stale]
        for entry in store.entries(checkpoints.FOLDER):
            version = checkpoints.version_of(entry.key)
            if version and version + interval <= horizon and version // interval not in kept:
                found.append(entry)
        return found

    def report(self) -> GcReport:
        keys = tuple(entry.key for entry in self._doomed)
        return GcReport(self._expired, len(keys), sum(entry.size for entry in self._doomed), keys)

    def announce(self, transaction: Transaction) -> None:
        if self._expired or self._expire.abandoned:
            transaction.note(About.TAGS)
            transaction.note(About.EXPIRY)
            transaction.apply(self._expire, f"gc: expire {self._expired} versions")

    def carry_out(self, landing: Snapshot) -> GcReport:
        """Once the announcement has committed after `landing`, which stops abandoned writers."""
        connection = self._connection
        # Writers that got in before the announcement keep their files.
        between = range(self._head.version + 1, landing.version + 1)
        needed = {stream.key for stream in _streams_added(connection.log, between)}
        self._doomed = [entry for entry in self._doomed if entry.key not in needed]
        report = self.report()
        connection.store.delete(report.paths)
        connection.forget()
        return report


def _streams_at(log: Log, version: int) -> Iterator[Stream]:
    for tensor in log.at(version).tensors():
        yield from tensor.streams()


def _streams_added(log: Log, versions: Iterable[int]) -> Iterator[Stream]:
    """A version needs at most what the one before needs, and what its own commit brought in."""
    for record in log.records(versions):
        for op in record.ops:
            yield from op.streams()
