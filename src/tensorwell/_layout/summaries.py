"""What a rank-1 segment keeps to spare a filter from reading it: its bounds, and its index.

An index is the segment's keys in ascending order, then the row of each, then every 512th key.
"""

from functools import cache

import numpy as np

from tensorwell._kernel import hash_ranges
from tensorwell._layout.fetch.streams import Streams
from tensorwell._model.field import is_float
from tensorwell._model.kinds.base import Cells, PackedCells
from tensorwell._util.arrays import Array, DType
from tensorwell._util.ranges import expand_ranges

SMALLEST_INDEXED = 1024
"""Scanning fewer rows than this is quicker than a lookup."""

_FENCE = 512


@cache
def key_dtype(dtype: DType) -> DType | None:
    """The 8-byte type that holds every value of `dtype` in order, if there is one."""
    if dtype.itemsize > 8 or not (dtype.kind in "biumM" or is_float(dtype)):
        return None
    return np.dtype(np.float64 if is_float(dtype) else np.uint64 if dtype.kind == "u" else np.int64)


def keys_of(cells: Cells) -> Array:
    """Numbers as `key_dtype`, and strings and bytes as their hashes."""
    if isinstance(cells, PackedCells):
        hashes = np.empty(len(cells.offsets) - 1, dtype=np.int64)
        hash_ranges(cells.planes[0], cells.offsets, hashes)
        return hashes
    return cells.astype(key_dtype(cells.dtype), copy=False)


def bounds_of(values: Array) -> bytes:
    """The least and greatest value, as keys. NaN and NaT count only if there is nothing else."""
    dtype = key_dtype(values.dtype)
    if values.dtype.kind in "biu":
        return np.array([values.min(), values.max()]).astype(dtype).tobytes()
    values = values.astype(np.float32) if values.dtype.itemsize == 2 else values
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)]).astype(dtype).tobytes()


def build_index(cells: Cells) -> list[Array]:
    keys = keys_of(cells)
    rows = keys.argsort()
    ordered = keys[rows]
    parts = ordered, rows.astype(np.uint32), ordered[::_FENCE].copy()
    return [part.view(np.uint8) for part in parts]


class Indexes:
    """Lookups in the indexes of a column's segments."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._fences: dict[int, Array] = {}

    def rows(self, part: int, count: int, lows: Array, highs: Array, most: int) -> Array | None:
        """The rows whose keys lie in the ascending, inclusive ranges; None if over `most`.

        Do not write to the result.
        """
        view, dtype = self._streams.view, lows.dtype
        fences = self._fences.get(part)
        if fences is None:
            fences = view(part, 12 * count, 8 * -(-count // _FENCE)).copy().view(dtype)
            self._fences[part] = fences
        start = max(fences.searchsorted(lows[:1]).item() - 1, 0) * _FENCE
        stop = min(fences.searchsorted(highs[-1:], "right").item() * _FENCE, count)
        if stop <= start:
            return np.empty(0, dtype=np.int64)
        if len(lows) == 1 and stop - start > most + 2 * _FENCE:
            return None
        keys = view(part, 8 * start, 8 * (stop - start)).view(dtype)
        firsts, ends = keys.searchsorted(lows), keys.searchsorted(highs, "right")
        rows = view(part, 8 * count + 4 * start, 4 * (stop - start)).view(np.uint32)
        if len(lows) == 1:
            return rows[firsts.item() : ends.item()]
        if (ends - firsts).sum() > most:
            return None
        return rows[expand_ranges(firsts, ends - firsts)]
