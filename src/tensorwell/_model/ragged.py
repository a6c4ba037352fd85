"""Rows of differing shapes over one flat buffer."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._util.arrays import Array, DType, Ints
from tensorwell._util.ranges import offsets_of, take_ranges
from tensorwell.errors import SchemaError


class Ragged(Sequence[Any]):
    """A sequence of arrays of one dtype and rank, whose shapes differ, over one flat buffer.

    The arguments are kept as attributes of the same names, without a copy.

    Args:
        values: Every row's elements end to end, each row in C order.
        shapes: An array of one shape per row. Rows of one axis can be given by their lengths.
        nulls: A flag for each row that is missing and reads as `None`; or `None` if no row is.

    Raises:
        SchemaError: The shapes do not add up to the number of values.
    """

    __slots__ = ("_offsets", "nulls", "shapes", "values")

    def __init__(self, values: Any, shapes: Any, *, nulls: Any = None) -> None:
        self.values: Array = _whole(values).reshape(-1)
        sizes = np.asarray(shapes, dtype=np.int64)
        self.shapes: Ints = sizes[:, None] if sizes.ndim == 1 else sizes
        self.nulls: Array | None = None if nulls is None else np.asarray(nulls, dtype=bool)
        if self.shapes.ndim != 2 or (self.shapes < 0).any():
            raise SchemaError("A Ragged needs one shape per row, with no negative size.")
        if self.nulls is not None and self.nulls.shape != (len(self.shapes),):
            raise SchemaError(f"A Ragged of {len(self.shapes)} rows needs as many null flags.")
        self._offsets = offsets_of(self.shapes.prod(axis=1))
        if self._offsets[-1] != len(self.values):
            raise SchemaError(
                f"The shapes of a Ragged cover {self._offsets[-1]} elements, but it has "
                f"{len(self.values)} values; give one shape per row."
            )

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: Any = None, *, rank: int = 1) -> "Ragged":
        """Join arrays, with None for a missing row. `rank` matters only if no row is present."""
        arrays = [None if row is None else _whole(row, dtype) for row in rows]
        present = [array for array in arrays if array is not None]
        ranks = {array.ndim for array in present} or {rank}
        if len(ranks) > 1 or 0 in ranks:
            raise SchemaError(
                f"Ragged rows have {' and '.join(map(str, sorted(ranks)))} axes; "
                "give every row the same number, at least one."
            )
        absent = (0,) * ranks.pop()
        shapes = np.array([absent if a is None else a.shape for a in arrays], dtype=np.int64)
        # An empty Python list is float64, and must not decide the dtype.
        flat = [array.reshape(-1) for array in present if array.size] or [
            present[0].reshape(-1) if present else np.empty(0, dtype)
        ]
        nulls = [array is None for array in arrays] if len(present) < len(arrays) else None
        return cls(_joined(flat), shapes.reshape(len(arrays), len(absent)), nulls=nulls)

    @classmethod
    def _trusted(cls, values: Array, shapes: Ints, offsets: Ints, nulls: Array | None) -> "Ragged":
        """Skip the checks. `offsets` may start anywhere, so that a slice costs no arithmetic."""
        self = cls.__new__(cls)
        self.values, self.shapes, self._offsets, self.nulls = values, shapes, offsets, nulls
        return self

    @property
    def offsets(self) -> Ints:
        """Row `i` is `values[offsets[i]:offsets[i + 1]]`."""
        first = self._offsets[0]
        return self._offsets - first if first else self._offsets

    @property
    def dtype(self) -> DType:
        """The dtype of every row."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The memory that its arrays take."""
        return self.values.nbytes + self.shapes.nbytes + self._offsets.nbytes

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Any]:
        return (self._row(index) for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """One row for an int, and a `Ragged` for a slice, a list of positions or a mask.

        A row, and a slice without a step, share this one's memory.
        """
        if isinstance(key, slice):
            start, stop, step = key.indices(len(self.shapes))
            if step == 1 and start <= stop:
                offsets = self._offsets[start : stop + 1]
                base = self._offsets.item(0)
                values = self.values[offsets.item(0) - base : offsets.item(-1) - base]
                nulls = None if self.nulls is None else self.nulls[key]
                return Ragged._trusted(values, self.shapes[key], offsets, nulls)
        elif isinstance(key, tuple):
            raise IndexError(f"A Ragged takes one index, not {len(key)}; write rows[i][j].")
        elif np.ndim(key) == 0:
            return self._row(range(len(self))[operator.index(key)])
        elif not len(key):
            return self[:0]
        starts, stops = self._offsets[:-1][key], self._offsets[1:][key]
        lengths = stops - starts
        values = take_ranges(self.values, starts - self._offsets[0], lengths)
        nulls = None if self.nulls is None else self.nulls[key]
        return Ragged._trusted(values, self.shapes[key], offsets_of(lengths), nulls)

    def _row(self, index: int) -> Array | None:
        if self.nulls is not None and self.nulls[index]:
            return None
        start, stop = self._offsets[index : index + 2] - self._offsets[0]
        return self.values[start:stop].reshape(self.shapes[index])

    def pad(self, value: Any = 0, *, shape: Sequence[int] | None = None) -> Array:
        """One dense array, with each row filled out at the end of each axis.

        Args:
            value: What to fill with. The dtype must be able to hold it.
            shape: The shape of a row of the result; by default the smallest that holds them all.

        Raises:
            SchemaError: A row is larger than `shape`. None is ever cut.
        """
        largest = tuple(self.shapes.max(axis=0, initial=0).tolist())
        target = largest if shape is None else tuple(shape)
        if len(target) != len(largest) or any(np.greater(largest, target)):
            raise SchemaError(f"Rows reach the shape {largest}; pad to that or more, not {target}.")
        padded = np.full((len(self), *target), self._padding(value), dtype=self.dtype)
        inside = np.ones((len(self), *target), dtype=bool)
        for axis, size in enumerate(target):
            reach = np.arange(size) < self.shapes[:, axis, None]
            inside &= np.expand_dims(reach, [a + 1 for a in range(len(target)) if a != axis])
        padded[inside] = self.values
        return padded

    def _padding(self, value: Any) -> Any:
        if self.dtype.kind in "OSUT" or (type(value) is int and not value):
            return value
        try:
            return cast(np.asarray(value), self.dtype)
        except SchemaError as error:
            raise SchemaError(f"Cannot pad with {value!r:.80}: {error}.") from None

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists, with `None` for a missing one."""
        return [None if row is None else row.tolist() for row in self]

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows, {len(self.values)} {self.dtype} values>"


def _whole(values: Any, dtype: Any = None) -> Array:
    """An array with all that `values` holds."""
    if type(values) is np.ndarray:
        return np.asarray(values, dtype=dtype)
    if np.ma.is_masked(values):
        raise SchemaError("Only whole rows of a Ragged can be null; fill in the masked values.")
    array = np.asarray(values, dtype=dtype)
    if dtype is None and array.dtype.kind in "SU":
        # NumPy's fixed-width text drops trailing NULs.
        cells = np.array(values, dtype=object)
        return array if array.tolist() == cells.tolist() else cells
    return array


def _joined(rows: list[Array]) -> Array:
    values = np.concatenate(rows)
    if values.dtype.kind in "fcmM":
        for row in (row for row in rows if row.dtype != values.dtype):
            try:
                cast(row, values.dtype)
            except SchemaError as error:
                raise SchemaError(f"The rows of a Ragged differ in dtype: {error}.") from None
    return values
