"""What one of 1,024 ranks pays to open, start and resume a huge database. No data is written.

The log and the checkpoints are real. The store makes up each data file when it is asked for it.
"""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import peak_megabytes, report, seconds
from benchmarks.workloads import BATCH
from tensorwell._api.database import Database
from tensorwell._db.commit.connection import Connection
from tensorwell._db.scope.scope import Scope
from tensorwell._db.state.snapshot import ROOT
from tensorwell._db.write.append import grow
from tensorwell._kernel import checksums
from tensorwell._layout.grid.ids import EVERY, IdSet
from tensorwell._layout.grid.layers import Layer
from tensorwell._layout.grid.paged import Paged
from tensorwell._layout.grid.segments import BLOCK, SEGMENT, Stream, pack_segment
from tensorwell._storage.local import LocalStore

RANKS, RANK = 1024, 777
WIDTH = 512
COMMITS = 100
SIZES = [(10**9, 100_000), (10**10, 100_000), (10**9, 10_000)]
"""Rows, and the segments of each of the two tensors."""
NAMES = ["vector", "serial"]
TRANSACTION = bytes(range(16))


def stream_of(number: int, segment_rows: int) -> Stream:
    size = segment_rows * (8 if number % 2 else WIDTH)
    return Stream(TRANSACTION, number, 0, 0, size, size)


def write_log(path: Path, rows: int, segments: int) -> None:
    db = tw.open(path, mode="a")
    with db.transaction():
        db.create_dimension("rows")
        db.create_tensor("vector", "uint8", ("rows", WIDTH))
        db.create_tensor("serial", "int64", ("rows",))
    height, each = rows // segments, segments // COMMITS

    def append(transaction, first: int) -> None:
        layers = {}
        for odd, name in enumerate(NAMES):
            streams = (stream_of(2 * (first + n) + odd, height) for n in range(each))
            records = b"".join(
                pack_segment(n * height, height, stream, Stream(), bytes(16))
                for n, stream in enumerate(streams)
            )
            axes = (EVERY,) if odd else (EVERY, IdSet.span(0, WIDTH))
            tensor = transaction.find(ROOT, [name])
            [column] = tensor.columns
            layers[tensor.uid] = {column: Layer(axes, Paged(SEGMENT.itemsize, records))}
        grow(transaction, transaction.dimension(ROOT, "rows").uid, each * height, layers)

    for first in range(0, segments, each):
        db._scope.write(lambda transaction, first=first: append(transaction, first))


class SimulatedStore(LocalStore):
    """Vectors hold ones, and "serial" each row's number. Every request is noted."""

    remote, concurrency = True, 32

    def __init__(self, path: Path, segment_rows: int) -> None:
        super().__init__(str(path))
        self._segment_rows = segment_rows
        self._ones = np.ones(16 << 20, np.uint8)
        self.requests: list[int] = []

    def map(self, key: str) -> None:
        return None

    def read(self, key: str) -> bytes | None:
        data = super().read(key)
        self.requests.append(len(data or b""))
        return data

    def read_ranges(self, ranges):
        self.requests += [wanted.length for wanted in ranges]
        return [self._make_up(int(key.rpartition("-")[2]), *span) for key, *span in ranges]

    def _make_up(self, number: int, start: int, length: int) -> bytes:
        stream = stream_of(number, self._segment_rows)
        if start < stream.size:
            return self._data(number, start, start + length).tobytes()
        first = (start - stream.size) // 8
        data = self._data(number, first * BLOCK, min((first + length // 8) * BLOCK, stream.size))
        return checksums(data, BLOCK, (stream.seed + first) % 2**64)

    def _data(self, number: int, start: int, stop: int) -> np.ndarray:
        if not number % 2:
            return self._ones[: stop - start]
        return (number // 2 * self._segment_rows + np.arange(start // 8, stop // 8)).view(np.uint8)


def measure(path: Path, segment_rows: int, resume: bool) -> dict[str, tuple[float, ...]]:
    """In a fresh process: seconds, megabytes of memory, requests and megabytes fetched."""
    store, found, made = SimulatedStore(path, segment_rows), {}, {}

    def step(name: str, job) -> None:
        store.requests, elapsed = [], []
        memory = peak_megabytes(lambda: elapsed.append(seconds(lambda: made.update({name: job()}))))
        requests = list(store.requests)
        found[name] = elapsed[0], memory, len(requests), sum(requests) / 1e6

    def first_batch() -> dict[str, np.ndarray]:
        dataset = tw.dataset(made["open"]).with_index()
        loader = tw.Loader(dataset, BATCH, shuffle=tw.BlockShuffle(), rank=RANK, world_size=RANKS)
        if resume:
            # Nine tenths into the fourth epoch.
            position = len(loader) * 9 // 10 * BATCH * RANKS
            state = loader.state_dict() | {"epoch": 3, "position": position}
            loader.load_state_dict(json.loads(json.dumps(state)))
        made["batches"] = iter(loader)
        return next(made["batches"])

    step("open", lambda: Database(Scope(Connection(store, writable=False)), ROOT, store.location))
    name = "resume" if resume else "first batch"
    step(name, first_batch)
    assert np.array_equal(made[name]["serial"], made[name]["index"]) and made[name]["vector"].all()
    if not resume:
        step("3,000 more batches", lambda: all(next(made["batches"]) for _ in range(3000)))
    made["batches"].close()
    return found


def run(scratch: Path) -> None:
    results = {}
    for rows, segments in SIZES:
        path = scratch / f"{rows}-{segments}"
        write_log(path, rows, segments)
        assert not os.path.exists(path / "data")
        results[rows, segments] = found = {}
        for resume in (False, True):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found |= pool.submit(measure, path, rows // segments, resume).result()
        for name, (elapsed, memory, requests, fetched) in found.items():
            note = f"{memory:.0f} MB of memory, {requests} requests for {fetched:.1f} MB"
            what = f"{rows:,} rows, {segments:,} segments: {name}"
            report(what, elapsed * 1e3, "ms", note=note)
    few, many = (results[size] for size in SIZES[:2])
    for index, what in enumerate(["time", "memory", "requests"]):
        totals = [sum(figures[index] for figures in found.values()) for found in (few, many)]
        report(
            f"{what} of all four steps, with ten times the rows",
            totals[1] / totals[0],
        )
