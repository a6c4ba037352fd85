"""Vectorised arithmetic on many (start, length) ranges."""

import numpy as np

from tensorwell._core.dtypes import Array, Ints
from tensorwell._kernel import Table


def offsets_of(lengths: Array) -> Ints:
    """Where each range starts when they lie end to end, and then where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def expand_ranges(starts: Array, lengths: Array) -> Ints:
    """Every integer of every range, in order."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1], dtype=np.int64)


def take_ranges(values: Array, starts: Ints, lengths: Ints) -> Array:
    """The given ranges of the one-axis array `values`, end to end."""
    if values.dtype.hasobject or not values.flags.c_contiguous:
        return values[expand_ranges(starts, lengths)]
    taken = np.empty(int(lengths.sum()), dtype=values.dtype)
    table = Table(1)
    table.attach(0, values.view(np.uint8))
    parts = np.zeros(len(starts), dtype=np.int64)
    table.copy(parts, starts, lengths, values.itemsize, taken.view(np.uint8))
    return taken
