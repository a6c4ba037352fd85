"""Reads everything that the kept versions need, afresh, and reports all that is damaged."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell._db.commit import checkpoints
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.log import Log, record_key
from tensorwell._db.commit.marker import database_id
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._layout.fetch.files import BlockRun, DamagedFileError, DataFiles
from tensorwell._layout.grid.ids import IdSet
from tensorwell._layout.grid.paged import Page
from tensorwell._layout.grid.segments import Stream, file_key
from tensorwell.errors import CorruptionError, StateError

_BLOCKS_PER_READ = 4096
_ITEMS_PER_READ = 64
_MOST_RUNS_LISTED = 8


@dataclass(frozen=True)
class VerifyReport:
    """How much `verify` read and found sound.

    Attributes:
        files: How many files were read.
        bytes: How much of them; data that no kept version needs is passed over.
    """

    files: int
    bytes: int


def verify(connection: Connection) -> VerifyReport:
    location = connection.store.location
    if database_id(connection.store, create=False) != connection.identity:
        raise StateError(f"{location!r} now holds another database; open it again.")
    check = _Check(connection)
    check.run()
    if check.problems:
        listing = "\n".join(f"- {problem}" for problem in dict.fromkeys(check.problems))
        raise CorruptionError(f"{location!r} is damaged:\n{listing}")
    return VerifyReport(len(check.files), check.bytes)


class _Check:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = connection.store
        self._log = connection.log
        self.problems: list[str] = []
        self.files: set[str] = set()
        self.bytes = 0

    def run(self) -> None:
        self._attempt(self._log.head)
        # From here a new log, so that what is checked is what another process would find.
        self._log = self._attempt(lambda: Log(self._store, self._connection.identity)) or self._log
        self._check_log()
        self._check_checkpoints()
        self._check_data()

    def _attempt(self, step: Callable[..., Any], *arguments: object) -> Any:
        try:
            return step(*arguments)
        except CorruptionError as error:
            self.problems.append(str(error))
            return None

    def _each(self, read: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """`read` takes many items at once. Where one is damaged, the others are read singly."""
        for start in range(0, len(items), _ITEMS_PER_READ):
            some = items[start : start + _ITEMS_PER_READ]
            try:
                yield from list(read(some))
            except CorruptionError:
                for item in some:
                    yield from self._attempt(lambda one: list(read([one])), item) or ()

    def _count(self, key: str, size: int) -> None:
        self.files.add(key)
        self.bytes += size

    def _check_log(self) -> None:
        known, sizes = self._connection.log.known.version, self._log.listed()
        for version, size in sizes.items():
            self._count(record_key(version), size)
        # A stray file with a huge number must not make us look for every record below it.
        last = min(max(known, *sizes, 0), known + 2 * len(sizes) + _ITEMS_PER_READ)
        state: Snapshot | None = Snapshot()
        for record in self._each(self._log.records, range(1, last + 1)):
            if state and state.version == record.version - 1:
                state = self._attempt(self._log.replay, record, state)

    def _check_checkpoints(self) -> None:
        saved, pages = self._log.checkpoints, list[Page]()
        for entry in self._store.entries(checkpoints.FOLDER):
            folder, _, name = entry.key.rpartition("/")
            if version := checkpoints.version_of(entry.key):
                self._attempt(saved.load, version, pages)
            elif folder == checkpoints.PAGES and checkpoints.is_page_name(name):
                pages.append(Page(name, entry.size))
            self._count(entry.key, entry.size)
        distinct = list({(page.name, page.size): page for page in pages}.values())
        for _ in self._each(saved.read_pages, distinct):
            pass

    def _needed(self) -> dict[Stream, int]:
        """Each stream that the kept versions need, and one of those versions."""
        log = self._log
        self._attempt(log.head)
        head, found = log.known, dict[Stream, int]()

        def add(version: int) -> None:
            for tensor in log.at(version).tensors():
                found.update(dict.fromkeys(tensor.streams(), version))

        for record in self._each(log.records, range(head.horizon + 1, head.version + 1)):
            found.update((s, record.version) for op in record.ops for s in op.streams())
        for version in (head.horizon, *head.spared, head.version):
            self._attempt(add, version)
        return found

    def _check_data(self) -> None:
        files, damaged = DataFiles(self._store), dict[Stream, str]()
        streams = sorted(self._needed())
        for stream in streams:
            self._count(stream.key, stream.end - stream.offset)
        for runs in _reads(streams, damaged):
            try:
                files.fetch(runs)
            except DamagedFileError:
                for run in runs:
                    try:
                        files.fetch([run])
                    except DamagedFileError as error:
                        damaged[run.stream] = str(error)
        if not damaged:
            return
        # A gc may have removed files meanwhile, but none that the versions kept now need.
        needed, by_version = self._needed(), defaultdict[int, dict[str, str]](dict)
        latest = {s.key: s for s in sorted(damaged.keys() & needed.keys(), key=needed.__getitem__)}
        for key, stream in latest.items():
            by_version[needed[stream]][key] = damaged[stream]
        for version, problems in sorted(by_version.items(), reverse=True):
            held = self._attempt(self._held, version, set(problems)) or {}
            for key, problem in problems.items():
                contents = "; ".join(held.get(key, ["data of earlier versions"]))
                if version != self._log.known.version:
                    contents += f", as of version {version}"
                self.problems.append(f"{problem}. It holds {contents}. Restore it from a backup.")

    def _held(self, version: int, keys: set[str]) -> dict[str, list[str]]:
        return _contents(self._log.at(version), keys)


def _reads(streams: Sequence[Stream], damaged: dict[Stream, str]) -> Iterator[list[BlockRun]]:
    """Requests of a bounded size that cover the streams, up to the first damage in each."""
    runs, blocks = list[BlockRun](), 0
    for stream in streams:
        for first in range(0, stream.blocks, _BLOCKS_PER_READ):
            if stream in damaged:
                break
            runs.append(BlockRun(stream, first, min(first + _BLOCKS_PER_READ, stream.blocks)))
            blocks += runs[-1].stop - first
            if blocks >= _BLOCKS_PER_READ or len(runs) == _ITEMS_PER_READ:
                yield runs
                runs, blocks = [], 0
    if runs:
        yield runs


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
