"""Reads everything that the kept versions need, afresh, and reports all that is damaged."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorwell._db.commit import checkpoints
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.log import FOLDER, Log, record_key
from tensorwell._db.commit.marker import database_id
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._db.upkeep.needs import needed_streams
from tensorwell._layout.files import BlockRun, DamagedFileError, DataFiles
from tensorwell._layout.ids import IdSet
from tensorwell._layout.segments import Stream, file_key
from tensorwell.errors import CorruptionError

_BLOCKS_PER_READ = 4096
_MOST_RUNS_LISTED = 8


@dataclass(frozen=True)
class VerifyReport:
    """How much `verify` read and found sound."""

    files: int
    bytes: int


def verify(connection: Connection) -> VerifyReport:
    store = connection.store
    database_id(store, create=False)
    while True:
        check = _Check(connection)
        check.run()
        if not check.problems:
            return VerifyReport(len(check.files), check.bytes)
        if not check.was_overtaken_by_gc():
            problems = list(dict.fromkeys(check.problems))
            listing = "\n".join(f"- {problem}" for problem in problems)
            raise CorruptionError(f"{store.location!r} is damaged:\n{listing}")


class _Check:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = connection.store
        self._head = connection.log.known
        self.problems: list[str] = []
        self.files: set[str] = set()
        self.bytes = 0

    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except CorruptionError as error:
            self.problems.append(str(error))

    def run(self) -> None:
        self._attempt(self._connection.log.head)
        self._head = self._connection.log.known
        self._check_log(self._connection.log)
        self._attempt(self._check_data)

    def was_overtaken_by_gc(self) -> bool:
        self._attempt(self._connection.log.head)
        latest = self._connection.log.known
        return (latest.horizon, latest.spared) != (self._head.horizon, self._head.spared)

    def _check_log(self, log: Log) -> None:
        last = self._head.version
        for entry in self._store.entries(FOLDER):
            number = entry.key.rpartition("/")[2]
            if number.isascii() and number.isdigit() and entry.key == record_key(int(number)):
                self._count(entry.key, entry.size)
                last = max(last, int(number))
        for version in range(1, min(last, len(self.files) + self._head.version + 1) + 1):
            self._attempt(partial(next, log.records([version])))
        for entry in self._store.entries(checkpoints.FOLDER):
            folder, _, name = entry.key.rpartition("/")
            if saved := checkpoints.version_of(entry.key):
                self._attempt(partial(log.checkpoints.load, saved))
            elif folder == checkpoints.PAGES and not name.startswith("."):
                self._attempt(partial(log.checkpoints.read_pages, [name]))
            self._count(entry.key, entry.size)

    def _count(self, key: str, size: int) -> None:
        self.files.add(key)
        self.bytes += size

    def _check_data(self) -> None:
        # A new log, so that what is checked is what another process would find.
        log, head = Log(self._store, self._connection.identity), self._head
        streams = set(needed_streams(log, head.spared, head.horizon, head.version))
        streams.update(s for tensor in log.at(head.version).tensors() for s in tensor.streams())
        files, damaged = DataFiles(self._store), dict[str, str]()
        for stream in sorted(streams):
            self._count(stream.key, stream.end - stream.offset)
            try:
                for first in range(0, stream.blocks, _BLOCKS_PER_READ):
                    files.fetch(
                        [BlockRun(stream, first, min(first + _BLOCKS_PER_READ, stream.blocks))]
                    )
            except DamagedFileError as error:
                damaged.setdefault(stream.key, str(error))
        held = _contents(head, set(damaged)) if damaged else {}
        for key, problem in damaged.items():
            contents = "; ".join(held.get(key, ["data of earlier versions only"]))
            self.problems.append(f"{problem}. It holds {contents}. Restore it from a backup.")


def _contents(snapshot: Snapshot, keys: set[str]) -> dict[str, list[str]]:
    """For each of the files, the tensors and the rows that it holds in `snapshot`."""
    found = defaultdict(list)
    for tensor in snapshot.tensors():
        rows = defaultdict(list)
        for layer in (layer for column in tensor.columns.values() for layer in column.layers):
            for start, count, data, index, *_ in layer.records.tolist():
                for key in keys.intersection(file_key(*Stream(*s)[:2]) for s in (data, index)):
                    rows[key].append(layer.axes[0].slice(start, start + count))
        live = snapshot.ids(tensor.stored_axes[0])
        for key, sets in rows.items():
            runs = ", ".join(_runs(live.rank_runs(IdSet.union(sets) & live))) or "since deleted"
            noun = f"axis {tensor.spec.major} positions" if tensor.spec.major else "rows"
            found[key].append(f"tensor {snapshot.path(tensor.uid)!r}, {noun} {runs}")
    return found


def _runs(positions: IdSet) -> Iterator[str]:
    runs = np.reshape(positions.edges, (-1, 2)).tolist()
    for start, stop in runs[:_MOST_RUNS_LISTED]:
        yield str(start) if stop == start + 1 else f"{start} to {stop - 1}"
    if len(runs) > _MOST_RUNS_LISTED:
        yield f"and others up to {runs[-1][1] - 1}"
