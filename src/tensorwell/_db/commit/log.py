"""The log: one record per commit, in a slot that only one writer can create."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from tensorwell._db.commit.checkpoints import INTERVAL, Checkpoints
from tensorwell._db.commit.frames import checked, parsing, require_features, seal, unseal
from tensorwell._db.commit.marker import database_id
from tensorwell._db.commit.record import Record
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._storage.store import Store, UnclearWriteError
from tensorwell.errors import CommitUnknownError, CorruptionError, StateError, StorageError

FOLDER = "log/main"
_SLOTS_PER_FOLDER = 10_000
_RECORDS_PER_READ = INTERVAL + 4
_WORTH_A_CHECKPOINT = 2 * _RECORDS_PER_READ
RESEND_PAUSES = (0.0, 0.05, 0.2, 0.5, 1.0, 2.0)


def record_key(version: int) -> str:
    return f"{FOLDER}/{version // _SLOTS_PER_FOLDER:012d}/{version:016d}"


class Log:
    """Thread-safe without a lock, so that a fork cannot catch it halfway."""

    def __init__(self, store: Store, identity: str) -> None:
        self._store = store
        self._identity = identity
        self._writer_features: set[str] = set()
        self.checkpoints = Checkpoints(store, identity, self._writer_features)
        self._past: dict[int, Snapshot] = {}
        self.known = self._starting_point()
        """The newest snapshot that this process has seen."""
        self.head(_RECORDS_PER_READ)

    def _starting_point(self) -> Snapshot:
        hint = self.checkpoints.hint()
        snapshot = self.checkpoints.load_if_sound(hint) if hint else Snapshot()
        if snapshot is None:
            snapshot = self.checkpoints.nearest(next(self.records([hint])).version, Snapshot())
            for record in self.records(range(snapshot.version + 1, hint + 1)):
                snapshot = self.replay(record, snapshot)
        return snapshot

    def head(self, expected: int = 1) -> Snapshot:
        """The latest snapshot, found by probing forward. Looks for `expected` records at first."""
        start = self.known
        return self._follow(start, self.after(start.version, expected))

    def head_to_build_on(self) -> Snapshot:
        """The same. A remote store is checked here, where that costs no round trip."""
        if not self._store.remote:
            return self.head()
        start = self.known
        last, *found = self._store.read_many([record_key(start.version + n) for n in (0, 1)])
        self._check_last(start, last)
        return self._follow(start, self._starting_with(found, start.version))

    def _follow(self, start: Snapshot, records: Iterator[Record]) -> Snapshot:
        snapshot = start
        for record in islice(records, _WORTH_A_CHECKPOINT):
            snapshot = self.replay(record, snapshot)
        if snapshot.version - start.version == _WORTH_A_CHECKPOINT:
            snapshot = self.checkpoints.nearest(self._last_version(snapshot.version), snapshot)
            for record in self.after(snapshot.version, _RECORDS_PER_READ):
                snapshot = self.replay(record, snapshot)
        self.advance(snapshot)
        return snapshot

    def advance(self, snapshot: Snapshot) -> None:
        if snapshot.version > self.known.version:
            self.known = snapshot

    def forget(self) -> None:
        """Let go of past snapshots, and so of their maps."""
        self._past = {}

    def at(self, version: int) -> Snapshot:
        """The snapshot of a version that exists."""
        known, past = self.known, self._past
        snapshot = known if version == known.version else past.get(version)
        if snapshot is None:
            earlier = [s for s in (known, *list(past.values())) if s.version < version]
            floor = max(earlier, key=lambda s: s.version, default=Snapshot())
            snapshot = self.checkpoints.nearest(version, floor)
            for record in self.records(range(snapshot.version + 1, version + 1)):
                snapshot = self.replay(record, snapshot)
            self._past = dict([*list(past.items())[-3:], (version, snapshot)])
        return snapshot

    def version_at(self, microseconds: int, latest: int) -> int:
        """The version that was the latest at that time; 0 before the first commit."""
        time_of = lru_cache(None)(lambda version: next(self.records([version])).time)
        return bisect_right(range(1, latest + 1), microseconds, key=time_of)

    def after(self, version: int, expected: int = 1) -> Iterator[Record]:
        """The records that follow `version`, up to the first empty slot."""
        yield from self._starting_with(self._read_after(version, expected), version)

    def _read_after(self, version: int, count: int) -> list[bytes | None]:
        return self._store.read_many([record_key(version + 1 + n) for n in range(count)])

    def _starting_with(self, found: list[bytes | None], version: int) -> Iterator[Record]:
        while True:
            for index, data in enumerate(found):
                if data is None and not any(found[index:]):
                    return
                version += 1
                # A later slot is filled, so this one is too by now, unless it has been lost.
                yield next(self.records([version])) if data is None else self._parse(version, data)
            count = min(4 * len(found), _RECORDS_PER_READ) if self._store.remote else 2
            found = self._read_after(version, count)

    def records(self, versions: Iterable[int]) -> Iterator[Record]:
        """The records of versions that exist."""
        remaining = iter(versions)
        while some := list(islice(remaining, 4 * _RECORDS_PER_READ)):
            found = self._store.read_many(list(map(record_key, some)))
            for version, data in zip(some, found, strict=True):
                if data is None:
                    raise self.missing(version)
                yield self._parse(version, data)

    def listed(self) -> dict[int, int]:
        """The size of each record, by version. Unlike probing, this sees beyond a lost one."""
        sizes = {}
        for entry in self._store.entries(FOLDER):
            number = entry.key.rpartition("/")[2]
            if number.isascii() and number.isdigit() and entry.key == record_key(int(number)):
                sizes[int(number)] = entry.size
        return sizes

    def check_complete(self) -> None:
        """Fail if a lost record hides later ones."""
        if max(self.listed(), default=0) > (last := self.head().version):
            raise self.missing(last + 1)

    def check_writable(self) -> None:
        require_features(self._writer_features, "write")

    def check_unchanged(self, snapshot: Snapshot) -> None:
        """Fail if the files were replaced while open, when a commit would damage what is there."""
        self._check_last(snapshot, self._store.read(record_key(snapshot.version)))

    def _check_last(self, snapshot: Snapshot, data: bytes | None) -> None:
        store, key = self._store, record_key(snapshot.version)
        if data is not None:
            with suppress(CorruptionError), parsing(key, store.location):
                if self._unsealed(key, data)["time"] == snapshot.time:
                    return
        if database_id(store, create=False) != self._identity:
            raise StateError(f"{store.location!r} now holds another database; open it again.")
        if snapshot.version:
            raise CorruptionError(
                f"The file {key} of {store.location!r} has changed or gone since it was read. If "
                "the database was put back from a backup, open it again; if not, restore the file."
            )

    def replay(self, record: Record, snapshot: Snapshot) -> Snapshot:
        with parsing(record_key(record.version), self._store.location):
            return record.apply(snapshot)

    def publish(self, record: Record) -> bool:
        """Try for the record's slot. True means committed and durable; False, that it is taken."""
        self.check_writable()
        key = record_key(record.version)
        data = seal(record.encoded(), self._identity, key)
        if record.version % _SLOTS_PER_FOLDER == 0:
            # Syncing the new folder would not cover the record that this one builds on.
            self.make_durable(record.version - 1)
        try:
            return self._store.create(key, data)
        except UnclearWriteError:
            return self._settle(record, data)

    def _settle(self, record: Record, data: bytes) -> bool:
        """Find out who has the slot, resending the same bytes for as long as nobody does."""
        key, cause = record_key(record.version), None
        for pause in RESEND_PAUSES:
            time.sleep(pause)
            try:
                found = self._store.read(key)
                if found == data:
                    self._store.sync([key])
                if found is not None:
                    return found == data
                if self._store.create(key, data):
                    return True
            except (UnclearWriteError, StorageError) as error:
                cause = error
        raise CommitUnknownError(
            f"{self._store.location!r} did not confirm the commit of version {record.version} "
            f"({cause}). It may have happened: look for the transaction {record.transaction} in "
            "history() before trying again, or append with a key."
        ) from cause

    def make_durable(self, version: int) -> None:
        """A record is visible a moment before its writer has synced it."""
        if version:
            self._store.sync([record_key(version)])

    def committed(self, snapshot: Snapshot) -> None:
        self.advance(snapshot)
        if snapshot.version % INTERVAL == 0:
            # The commit stands whatever happens here, and a later one will try again.
            with suppress(OSError):
                self.checkpoints.save(snapshot)

    def _last_version(self, known: int) -> int:
        """A version at or near the head, found in a number of reads that grows as a logarithm."""
        step = INTERVAL
        while self._store.read(record_key(known + step)) is not None:
            known, step = known + step, step * 2
        while (step := step // 2) >= INTERVAL:
            if self._store.read(record_key(known + step)) is not None:
                known += step
        return known

    def _parse(self, version: int, data: bytes) -> Record:
        key = record_key(version)
        with parsing(key, self._store.location):
            document = self._unsealed(key, data)
            record = Record.decoded(version, document)
            self._writer_features.update(document["writers"])
            return record

    def _unsealed(self, key: str, data: bytes) -> dict[str, Any]:
        return checked(self._store, key, data, lambda data: unseal(data, self._identity, key))

    def missing(self, version: int) -> CorruptionError:
        return CorruptionError(
            f"The file {record_key(version)} of {self._store.location!r} is missing; "
            "restore it from a backup."
        )
