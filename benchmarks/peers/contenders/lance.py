"""Lance: `take` by row number, and appends that are atomic commits."""

import itertools

import lance
import pyarrow as pa
import torch.utils.data  # noqa: F401 - for the workers; imports are not timed

from benchmarks.peers import files
from benchmarks.peers.worker import feeding
from benchmarks.peers.worker.records import as_column, from_column

VERSION = lance.__version__
STORE, LAYOUT, FIELDS = "lance", ("encoding", "format"), False
ATOMIC = True
_PLAIN = {"encoding": "fullzip", "format": "stable", "scheme": "file", "fsync": False}
_READ = _PLAIN | {"sort": True, "batches": 16, "threads": 2}
SETTINGS = {
    "small": _READ,
    "wide": _READ,
    "jpeg": _PLAIN | {"threads": 2},
    "ragged": _READ,
    "sparse": _READ,
    "windows": _READ | {"stride": 32},
    "cold": _READ,
    "bulk": _PLAIN,
    "commits": _PLAIN,
}


def describe(job) -> str:
    settings = job.settings
    call = {"bulk": "`write_dataset`", "commits": "`insert`"}.get(job.workload.kind, "`take`")
    return feeding.described(
        job,
        call,
        f"format {settings.format}",
        f"{settings.encoding} encoding",
        "io_uring" if settings.scheme == "file+uring" else "",
    )


def _table(job, records) -> pa.Table:
    column = as_column(records)
    metadata = {
        "lance-encoding:structural-encoding": job.settings.encoding,
        "lance-encoding:compression": "none",
    }
    return pa.table([column], pa.schema([pa.field("record", column.type, False, metadata)]))


def write(job, pieces=None) -> None:
    tables = (_table(job, records) for records in pieces or job.packing.pieces())
    first = next(tables)
    batches = (batch for table in itertools.chain([first], tables) for batch in table.to_batches())
    lance.write_dataset(
        pa.RecordBatchReader.from_batches(first.schema, batches),
        job.path / "data.lance",
        data_storage_version=job.settings.format,
        max_rows_per_file=1 << 30,
    )


def _open(job, **options) -> lance.LanceDataset:
    return lance.dataset(f"{job.settings.scheme}://{job.path}/data.lance", **options)


def stored(job):
    return from_column(_open(job).to_table().column(0))


def appender(job, durable: bool):
    own = durable and job.settings.fsync
    dataset = _open(job, storage_options={"local_fsync": str(own).lower()})

    def append(start: int, records) -> None:
        dataset.insert(_table(job, records))
        if durable and not own:
            files.sync(job.path)

    return append


def _fetcher(job):
    dataset = _open(job)
    return lambda rows: from_column(dataset.take(pa.array(rows)).column(0))


def reader(job):
    return feeding.record_epochs(job, _fetcher)
