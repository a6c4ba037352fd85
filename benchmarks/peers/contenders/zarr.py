"""Zarr: an uncompressed array of records, read by `oindex`, with zarrs' codecs where they help."""

import numpy as np
import torch.utils.data  # noqa: F401 - for the workers; imports are not timed
import zarr
from zarr.dtype import VariableLengthBytes

from benchmarks.peers import files
from benchmarks.peers.worker import feeding

VERSION = zarr.__version__
STORE, LAYOUT, FIELDS = "zarr", ("chunk", "shard"), False
_PLAIN = {"shard": 0, "zarrs": False}
_READ = _PLAIN | {"chunk": 1024, "sort": True, "batches": 64}
SETTINGS = {
    "small": _READ,
    "wide": _READ,
    "jpeg": _PLAIN | {"chunk": 1, "threads": 2},
    "ragged": _READ,
    "sparse": _READ,
    "windows": _READ | {"stride": 32},
    "cold": _READ,
    "bulk": _PLAIN | {"chunk": 2048},
    "commits-1": _PLAIN | {"chunk": 10},
    "commits-8": "Appends from two processes overwrite each other",
}


def describe(job) -> str:
    settings = job.settings
    return feeding.described(
        job,
        f"chunks of {settings.chunk:,}",
        f"shards of {settings.shard:,}" if settings.shard else "",
        "no compression",
        "zarrs' codecs" if settings.zarrs else "",
    )


def _configure(job) -> None:
    if job.settings.zarrs:
        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    zarr.config.set({"array.write_empty_chunks": True})


def _open(job, mode: str = "r") -> zarr.Array:
    _configure(job)
    return zarr.open_array(job.path / "array", mode=mode)


def write(job, pieces=None) -> None:
    _configure(job)
    settings, width = job.settings, job.packing.width
    count = len(pieces[0]) if pieces else job.packing.count
    row = (width,) if width else ()
    array = zarr.create_array(
        job.path / "array",
        shape=(count, *row),
        chunks=(settings.chunk, *row),
        shards=(settings.shard, *row) if settings.shard else None,
        dtype=np.uint8 if width else VariableLengthBytes(),
        compressors=None,
    )
    start = 0
    for records in pieces or job.packing.pieces():
        cells = records if width else records.to_numpy(zero_copy_only=False)
        array[start : start + len(records)] = cells
        start += len(records)


def stored(job):
    return _open(job)[:]


def appender(job, durable: bool):
    array = _open(job, "r+")

    def append(start: int, records) -> None:
        array.append(records)
        if durable:
            files.sync(job.path)

    return append


def _fetcher(job):
    array = _open(job)
    if job.packing.width:
        return lambda rows: array.oindex[rows]
    return lambda rows: job.packing.joined(array.oindex[rows])


def reader(job):
    return feeding.record_epochs(job, _fetcher)
