"""Warnings about settings that work, but are probably not what the user wants."""

import numpy as np

from tensorwell._dataset.source_node import SourceNode
from tensorwell._dataset.versions import leaves
from tensorwell._loader.job import Job
from tensorwell._model.columns import column_bytes

_SAMPLED_ROWS = 8

REPEATED_ROW = (
    "The last step has no row for this rank, so it repeats one to keep in step with the others. "
    'Use last="pad" to get a mask instead, or last="drop".'
)


def about_costly_shuffle(job: Job) -> str | None:
    if job.ordering.shuffle is not True or not job.node.costly:
        return None
    costly = {leaf for leaf in leaves(job.node) if leaf.costly}
    size = sum(map(_stored_bytes, costly))
    room = max(job.cache_bytes, min(getattr(leaf.source, "disk_cache_bytes", 0) for leaf in costly))
    if size <= room:
        return None
    return (
        f"shuffle=True reads a whole block for each row of this source, and its {size / 1e6:,.1f} "
        f"MB outgrow the cache's {room / 1e6:,.1f} MB. Use shuffle=tw.BlockShuffle(), "
        "raise memory, or ingest the data into a local database."
    )


def _stored_bytes(leaf: SourceNode) -> int:
    size = sum(field.row_bytes or 0 for field in leaf.schema.values()) * leaf.length
    varying = [name for name, field in leaf.schema.items() if field.row_bytes is None]
    if varying and leaf.length:
        rows = np.arange(min(leaf.length, _SAMPLED_ROWS))
        sample = leaf.source.read(rows, varying)
        size += sum(column_bytes(sample[name]) for name in varying) * leaf.length // len(rows)
    return size
