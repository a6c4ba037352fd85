"""TileDB: a dense array of records, read by `multi_index`, and written a fragment a commit."""

import numpy as np
import tiledb
import torch.utils.data  # noqa: F401 - for the workers; imports are not timed

from benchmarks.peers.worker import feeding
from benchmarks.peers.worker.records import as_strings

VERSION = tiledb.__version__
STORE, LAYOUT, FIELDS = "tiledb", ("tile",), False
ATOMIC = SYNCS = True
FRAGMENT_BYTES = 512 << 20
_READ = {"tile": 1, "sort": True, "batches": 16, "config": {}}
SETTINGS = {
    "small": _READ,
    "wide": _READ,
    "jpeg": _READ | {"batches": 1, "threads": 2},
    "ragged": _READ,
    "sparse": _READ,
    "windows": _READ | {"stride": 32},
    "cold": _READ,
    "bulk": {"tile": 1024, "config": {}},
    "commits": {"tile": 10, "config": {}},
}


def describe(job) -> str:
    return feeding.described(
        job,
        f"dense, tiles of {job.settings.tile}, no filters",
        "each writer is told where its rows go" if job.workload.kind == "commits" else "",
    )


def _open(job, mode: str = "r") -> tiledb.Array:
    return tiledb.open(str(job.path / "array"), mode, ctx=tiledb.Ctx(job.settings.config))


def _cells(records) -> np.ndarray:
    if isinstance(records, np.ndarray):
        return records.view(f"S{records.shape[1]}")[:, 0]
    return as_strings(records).to_numpy(zero_copy_only=False)


def _records(job, cells: np.ndarray):
    if job.packing.width:
        return cells.view(np.uint8).reshape(len(cells), -1)
    return job.packing.joined(cells)


def write(job, pieces=None) -> None:
    width, count, none = job.packing.width, job.packing.count, tiledb.FilterList()
    rows = tiledb.Dim("row", (0, count - 1), min(job.settings.tile, count), none, np.int64)
    record = tiledb.Attr("record", f"S{width}" if width else "blob", var=not width, filters=none)
    schema = tiledb.ArraySchema(tiledb.Domain(rows), [record], offsets_filters=none)
    tiledb.Array.create(str(job.path / "array"), schema)
    start = 0
    with _open(job, "w") as array:
        for records in pieces or job.packing.pieces(FRAGMENT_BYTES):
            array[start : start + len(records)] = _cells(records)
            start += len(records)


def stored(job):
    array, fragments = _open(job), tiledb.array_fragments(str(job.path / "array"))
    written = [slice(*bounds) for (bounds,) in sorted(fragments.nonempty_domain)]
    return _records(job, array.multi_index[written]["record"])


def appender(job, durable: bool):
    array = _open(job, "w")

    def append(start: int, records) -> None:
        array[start : start + len(records)] = _cells(records)

    return append


def _fetcher(job):
    array = _open(job)
    return lambda rows: _records(job, array.multi_index[rows]["record"])


def reader(job):
    return feeding.record_epochs(job, _fetcher)
