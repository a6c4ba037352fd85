"""Grain over ArrayRecord, with whole batches read by one call of its source."""

from importlib.metadata import version

import grain
import torch.utils.data  # noqa: F401 - for the workers; imports are not timed
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from benchmarks.peers.worker import feeding
from benchmarks.peers.worker.records import as_strings

VERSION = version("grain")
STORE, LAYOUT, FIELDS = "grain", ("group", "writer"), False
_READ = {"group": 1, "writer": "max_parallelism:1", "parallelism": 0}
SETTINGS = {
    "small": _READ,
    "wide": _READ,
    "jpeg": _READ | {"threads": 2},
    "ragged": _READ,
    "sparse": _READ,
    "windows": _READ | {"stride": 32},
    "cold": _READ,
    "bulk": _READ | {"group": 256},
    "commits": "An ArrayRecord file is written once",
}


def describe(job) -> str:
    layout = f"uncompressed ArrayRecord in groups of {job.settings.group}"
    return feeding.described(job, layout, "" if job.workload.kind == "bulk" else "batched reads")


def _file(job) -> str:
    return str(job.path / "data.array_record")


def write(job, pieces=None) -> None:
    options = f"group_size:{job.settings.group},uncompressed,{job.settings.writer}"
    writer = ArrayRecordWriter(_file(job), options)
    for records in pieces or job.packing.pieces():
        for record in records if job.packing.width else as_strings(records).to_pylist():
            writer.write(record.tobytes() if job.packing.width else record)
    writer.close()


def stored(job):
    return job.packing.joined(ArrayRecordReader(_file(job)).read_all())


def _fetcher(job):
    options = {"max_parallelism": str(job.settings.parallelism)}
    source = grain.sources.ArrayRecordDataSource(_file(job), reader_options=options)
    return lambda rows: job.packing.joined(source.__getitems__(rows.tolist()))


def reader(job):
    if job.settings.processes:
        # torch's workers are forked once, where Grain's own are spawned anew for every pass.
        return feeding.record_epochs(job, _fetcher)
    take, calls = feeding.taker(job, _fetcher(job)), feeding.Shuffled(job)
    threads = job.settings.threads
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads and threads + 1)

    def epoch():
        blocks = iter(grain.MapDataset.source(list(calls)).map(take).to_iter_dataset(options))
        try:
            yield from feeding.cut(blocks)
        finally:
            blocks.close()

    return epoch
