"""Sparse matrices that a file holds as several arrays, by rows, by columns or in no order."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Rows
from tensorwell._sources.arrays.stored import StoredArray
from tensorwell._storage import mapping
from tensorwell._util.arrays import Array, DType, Ints, scipy_sparse
from tensorwell._util.locks import Once
from tensorwell._util.ranges import offsets_of
from tensorwell._util.scratch import writing_scratch
from tensorwell.errors import FormatError

ENTRIES_AT_ONCE = 1 << 20

#: Runs of (rows, columns, values), in any order.
Triples = Callable[[], Iterator[tuple[Array, Array, Array]]]


def checked_offsets(offsets: Array, count: int, *arrays: StoredArray) -> Ints:
    sizes = {array.length for array in arrays}
    if (
        len(offsets) != count + 1
        or offsets[0]
        or (offsets[1:] < offsets[:-1]).any()
        or (min(sizes) < offsets[-1])
    ):
        raise FormatError("An array is damaged: its row offsets do not fit its values.")
    return offsets.astype(np.int64)


def _check_inside(positions: Array, size: int) -> None:
    if len(positions) and not 0 <= positions.min() <= positions.max() < size:
        raise FormatError(f"A sparse matrix is damaged: a position lies outside 0 to {size - 1}.")


def _csr(values: Array, columns: Array, offsets: Ints, width: int) -> Rows:
    _check_inside(columns, width)
    parts = np.array(values), np.array(columns), offsets - offsets[0]
    matrix = scipy_sparse().csr_array(parts, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    return matrix


class Csr(StoredArray):
    def __init__(
        self, shape: Sequence[int], values: StoredArray, columns: StoredArray, offsets: StoredArray
    ):
        super().__init__(values.path, Field(values.field.dtype, shape[1:], sparse=True), shape[0])
        self._values, self._columns, self._width = values, columns, shape[1]
        self._turn = partial(csc, shape[::-1], values, columns, offsets)
        self._offsets = checked_offsets(offsets.slab(), shape[0], values, columns)
        self.row_bytes = 8 + values.length * (values.row_bytes + 4) // max(1, shape[0])
        self.chunk_rows = max(1, values.chunk_rows * shape[0] // max(1, values.length))

    def _slab(self, start: int, stop: int) -> Rows:
        offsets = self._offsets[start : stop + 1]
        span = offsets.item(0), offsets.item(-1)
        return _csr(self._values.slab(*span), self._columns.slab(*span), offsets, self._width)

    def weigh(self, rows: Ints) -> int:
        entries = (self._offsets[rows + 1] - self._offsets[rows]).sum()
        return 8 * len(rows) + int(entries) * (self._values.row_bytes + 4)

    def along(self, axis: int) -> StoredArray:
        return self if axis == self.axis else self._as(self._turn(), axis)


class Scattered(StoredArray):
    """A sparse matrix whose entries are not in row order. They are sorted once, on disk."""

    def __init__(self, path: str, shape: Sequence[int], dtype: DType, count: int, triples: Triples):
        super().__init__(path, Field(dtype, shape[1:], sparse=True), shape[0])
        self._width = shape[1]
        self.turn: Callable[[], StoredArray] = lambda: Scattered(
            path, shape[::-1], dtype, count, lambda: ((b, a, values) for a, b, values in triples())
        )
        self._sorted = Once(lambda: _sort_by_row(shape, dtype, triples))
        self.row_bytes = 8 + count * (dtype.itemsize + 4) // max(1, shape[0])

    def _slab(self, start: int, stop: int) -> Rows:
        entries, all_offsets = self._sorted()
        offsets = all_offsets[start : stop + 1]
        run = entries[offsets[0] : offsets[-1]]
        return _csr(run["value"], run["column"], offsets, self._width)

    def along(self, axis: int) -> StoredArray:
        return self if axis == self.axis else self._as(self.turn(), axis)


def csc(
    shape: Sequence[int], values: StoredArray, rows: StoredArray, offsets: StoredArray
) -> Scattered:
    edges = checked_offsets(offsets.slab(), shape[1], values, rows)

    def triples() -> Iterator[tuple[Array, Array, Array]]:
        for start in range(0, edges[-1], ENTRIES_AT_ONCE):
            stop = min(start + ENTRIES_AT_ONCE, edges[-1])
            columns = np.repeat(np.arange(shape[1]), np.diff(edges.clip(start, stop)))
            yield rows.slab(start, stop), columns, values.slab(start, stop)

    matrix = Scattered(values.path, shape, values.field.dtype, values.length, triples)
    matrix.turn = partial(Csr, shape[::-1], values, rows, offsets)
    return matrix


def _sort_by_row(shape: Sequence[int], dtype: DType, triples: Triples) -> tuple[Array, Ints]:
    counts = np.zeros(shape[0], np.int64)
    for rows, columns, _ in triples():
        _check_inside(rows, shape[0])
        _check_inside(columns, shape[1])
        counts += np.bincount(rows.astype(np.int64), minlength=shape[0])
    offsets = offsets_of(counts)
    record = np.dtype([("column", np.int32 if shape[1] < 2**31 else np.int64), ("value", dtype)])
    with writing_scratch(), tempfile.TemporaryFile(prefix="tensorwell-") as file:
        # Writing first finds a full disk as an error; through the map it would be a signal.
        for _start in range(0, int(offsets[-1]) * record.itemsize + 1, 1 << 20):
            file.write(bytes(1 << 20))
        file.flush()
        entries = mapping.map_for_writing(file.fileno())
        entries = entries[: int(offsets[-1]) * record.itemsize].view(record)
    filled = offsets[:-1].copy()
    for rows, columns, values in triples():
        order = np.argsort(rows, kind="stable")
        rows = rows[order].astype(np.int64)
        added = np.bincount(rows, minlength=shape[0])
        places = (filled - offsets_of(added)[:-1])[rows] + np.arange(len(rows))
        entries["column"][places], entries["value"][places] = columns[order], values[order]
        filled += added
    return entries, offsets
