"""Vectorised arithmetic on many (start, length) ranges."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tensorwell._kernel import Table, partition
from tensorwell._util import buffers
from tensorwell._util.arrays import Array, Ints, is_masked


def offsets_of(lengths: Array) -> Ints:
    """Where each range starts when they lie end to end, and then where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand_ranges(starts: Array, lengths: Array) -> Ints:
    """Every integer of every range, in order."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1], dtype=np.int64)


def covered(starts: Ints, stops: Ints) -> Ints:
    """Each integer that is in any of the ranges, once, ascending."""
    order = starts.argsort(kind="stable")
    starts, reached = starts[order], np.maximum.accumulate(stops[order])
    starts[1:] = np.maximum(starts[1:], reached[:-1])
    return expand_ranges(starts, reached - starts)


def runs_from(starts: Ints, length: int) -> Ints:
    """`length` consecutive integers from each start, end to end."""
    return (starts[:, None] + np.arange(length)).reshape(-1)


def take_ranges(values: Array, starts: Ints, lengths: Ints) -> Array:
    """The given ranges of the one-axis array `values`, end to end."""
    if values.dtype.hasobject or not values.flags.c_contiguous or is_masked(values):
        return values[expand_ranges(starts, lengths)]
    taken = np.empty(int(lengths.sum()), dtype=values.dtype)
    table = Table(1)
    table.attach(0, values.view(np.uint8))
    parts = np.zeros(len(starts), dtype=np.int64)
    table.copy(parts, starts, lengths, values.itemsize, taken.view(np.uint8))
    return taken


def spliced(sources: Sequence[Array], starts: Ints, lengths: Ints) -> Array:
    """A range of each one-axis source in turn, for each row of `starts` and `lengths`."""
    dtype = sources[0].dtype
    if dtype.hasobject:
        starts = starts + offsets_of(np.array(list(map(len, sources))))[:-1]
        return take_ranges(np.concatenate(sources, dtype=dtype), starts.ravel(), lengths.ravel())
    joined, table = buffers.empty([int(lengths.sum())], dtype), Table(len(sources))
    for part, source in enumerate(sources):
        table.attach(part, np.ascontiguousarray(source, dtype).view(np.uint8))
    parts = np.arange(starts.size) % len(sources)
    table.copy(parts, starts.ravel(), lengths.ravel(), dtype.itemsize, joined.view(np.uint8))
    return joined


def split_by_size(sizes: Array, budget: int) -> Iterator[slice]:
    """Consecutive slices whose sizes add up to `budget` at most, or that hold one entry."""
    ends, start = offsets_of(sizes), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] + budget, side="right")) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def groups_of(keys: Ints) -> list[tuple[int, Ints | slice]]:
    """Each distinct key, ascending, with an index of where it occurs, in order."""
    if not len(keys):
        return []
    if (lowest := keys.min()) == keys.max():
        return [(int(lowest), slice(None))]
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    edges = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    return [(int(keys[where[0]]), where) for where in np.split(order, edges)]


def by_label(labels: Ints, values: Ints, count: int) -> tuple[Ints, Ints, Ints]:
    """Each label's offset, the stable order that sorts by label, and the values in that order."""
    offsets, (order, grouped) = np.zeros(count + 1, np.int64), np.empty((2, len(labels)), np.int64)
    partition(labels, values, order, grouped, offsets[1:])
    return offsets, order, grouped


def partitioned(labels: Ints, values: Ints, count: int) -> list[tuple[int, Ints, Ints]]:
    """Each label below `count` that occurs, with where it does and the values there, in order."""
    offsets, places, grouped = by_label(labels, values, count)
    spans = enumerate(pairwise(offsets.tolist()))
    return [(label, places[a:b], grouped[a:b]) for label, (a, b) in spans if a < b]


def sorted_runs(owners: Ints) -> tuple[Ints, list[slice]]:
    """The order that sorts `owners`, and the run of each distinct one within that order."""
    # NumPy sorts 16-bit keys by radix, many times faster.
    order = np.argsort(
        owners.astype(np.uint16) if owners.max() < 1 << 16 else owners, kind="stable"
    )
    cuts = [0, *(np.flatnonzero(np.diff(owners[order])) + 1).tolist(), len(owners)]
    return order, [slice(start, stop) for start, stop in pairwise(cuts)]


def by_block(rows: Ints, edges: Ints) -> tuple[Ints, list[tuple[int, Ints]]]:
    """The order that sorts `rows` by block; then each block, with the rows inside it."""
    owners = edges.searchsorted(rows, side="right") - 1
    order, runs = sorted_runs(owners)
    inside = (rows - edges[owners])[order]
    return order, [(owners.item(order[run.start]), inside[run]) for run in runs]
