"""Rows of differing shapes over one flat buffer."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from tensorwell._model.casting import cast, cast_text
from tensorwell._model.cells import UnevenRowsError, as_cells, plain_cells, unified
from tensorwell._model.foreign import is_missing
from tensorwell._util.arrays import Array, DType, Ints, is_masked
from tensorwell._util.ranges import offsets_of, take_ranges
from tensorwell.errors import SchemaError


class Ragged(Sequence[Any]):
    """A sequence of arrays of one dtype and rank, whose shapes differ, over one flat buffer.

    The arguments are kept as attributes of the same names, without a copy.

    Args:
        values: Every row's elements end to end, each row in C order. A null among them is masked,
            or `None` among text.
        shapes: An array of one shape per row. Rows of one axis can be given by their lengths.
        nulls: A flag for each row that is missing and reads as `None`; or `None` if no row is.

    Raises:
        SchemaError: The shapes do not add up to the number of values.
    """

    __slots__ = ("_offsets", "nulls", "shapes", "values")

    def __init__(self, values: Any, shapes: Any, *, nulls: Any = None) -> None:
        self.values: Array = _masked_if_need_be(values).reshape(-1)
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
        """Join arrays, with None for a missing row. `rank` matters only if no row is present.

        Raises:
            SchemaError: `dtype`, or any one dtype, would change a value.
        """
        wanted = None if dtype is None else np.dtype(dtype)
        is_text = wanted is not None and wanted.kind in "OSUT"
        built = ragged_of(list(rows), np.dtype(object) if is_text else wanted, (None,) * rank)
        values = built.values
        if wanted is not None:
            values = cast_text(values, wanted) if is_text else cast(values, wanted)
        elif values.dtype.kind == "O" and any(
            isinstance(cell, Number | np.generic) and not isinstance(cell, str | bytes)
            for cell in values
        ):
            raise SchemaError(
                "The rows of a Ragged differ in dtype, and none holds them all; convert them."
            )
        return cls(values, built.shapes, nulls=built.nulls)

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
        if is_masked(self.values):
            padded = np.ma.MaskedArray(padded, mask=False)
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


def _masked_if_need_be(values: Any) -> Array:
    array = as_cells(values)
    return array if is_masked(array) and np.ma.is_masked(array) else np.asarray(array)


def ragged_of(rows: Sequence[Any], dtype: DType | None, shape: tuple[int | None, ...]) -> Ragged:
    """Rows of any shapes, not yet cast. `dtype` and `shape` settle what they leave open."""
    is_ragged = None in shape
    is_null = [is_missing(r) or (is_masked(r) and _masks_a_row(r, is_ragged)) for r in rows]
    present = [row for row, null in zip(rows, is_null, strict=True) if not null]
    values, sizes = _flattened(present, dtype, shape)
    if len(present) == len(rows):
        return Ragged(values, sizes)
    shapes = np.zeros((len(rows), sizes.shape[1]), np.int64)
    shapes[~np.array(is_null)] = sizes
    return Ragged(values, shapes, nulls=is_null)


def _masks_a_row(row: Array, is_ragged: bool) -> bool:
    """A full mask is how a row of one shape is null. A ragged row has a length besides."""
    return not (is_ragged and row.ndim) and row.size > 0 and bool(np.ma.getmaskarray(row).all())


def _flattened(
    rows: list[Any], dtype: DType | None, shape: tuple[int | None, ...]
) -> tuple[Array, Ints]:
    """The rows' cells end to end, and each row's shape."""
    tail = tuple(size or 0 for size in shape[1:])
    if set(map(type, rows)) <= {list, tuple}:
        with suppress(UnevenRowsError):
            cells = as_cells(list(chain.from_iterable(rows)), dtype, tail)
            shapes = np.tile(np.array(cells.shape, np.int64), (len(rows), 1))
            shapes[:, 0] = list(map(len, rows))
            if len(shape) == cells.ndim:
                shapes[shapes[:, 0] == 0, 1:] = tail
            return cells.reshape(-1), shapes
    try:
        arrays = [as_cells(row, dtype) for row in rows]
    except UnevenRowsError:
        raise SchemaError(
            "a row holds lists of differing lengths; make each row one array"
        ) from None
    ranks = {array.ndim for array in arrays if array.shape != (0,)} or {len(shape) or 1}
    if len(ranks) > 1 or 0 in ranks:
        raise UnevenRowsError(
            f"Ragged rows have {' and '.join(map(str, sorted(ranks)))} axes; "
            "give every row the same number, at least one."
        )
    rank = ranks.pop()
    empty = (0, *tail) if len(shape) == rank else (0,) * rank
    shapes = np.array([empty if a.shape == (0,) else a.shape for a in arrays], np.int64)
    flat = unified([array.reshape(-1) for array in arrays], dtype)
    cells = np.ma.concatenate(flat) if any(map(is_masked, flat)) else np.concatenate(flat)  # type: ignore[no-untyped-call]
    return plain_cells(cells) if cells.dtype.kind == "O" and is_masked(cells) and (
        dtype is None or dtype.kind == "O"
    ) else cells, shapes
