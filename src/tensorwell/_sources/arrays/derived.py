"""Columns made from other stored arrays: ragged, nullable, categorical and joined."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorwell._model.columns import concat_rows, gathered, zero_rows
from tensorwell._model.field import STRING, Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.merging import merged
from tensorwell._model.ragged import Ragged
from tensorwell._sources.arrays.sparse import ENTRIES_AT_ONCE, checked_offsets
from tensorwell._sources.arrays.stored import StoredArray
from tensorwell._sources.base import as_merged
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.ranges import offsets_of
from tensorwell.errors import FormatError, SchemaError


class RaggedRows(StoredArray):
    def __init__(
        self,
        values: StoredArray,
        shapes: StoredArray,
        mask: StoredArray | None,
        shape: Sequence[int | None],
    ) -> None:
        field = Field(values.field.dtype, shape, nullable=mask is not None)
        super().__init__(values.path, field, shapes.length)
        self._values, self._shapes, self._mask = values, shapes, mask
        sizes = [slab.prod(axis=1) for slab in shapes.pieces(ENTRIES_AT_ONCE)]
        offsets = offsets_of(np.concatenate([np.empty(0, np.int64), *sizes]))
        self._offsets = checked_offsets(offsets, self.length, values)
        self.row_bytes = 16 + values.length * values.row_bytes // max(1, self.length)

    def _slab(self, start: int, stop: int) -> Rows:
        values = self._values.slab(self._offsets.item(start), self._offsets.item(stop))
        nulls = None if self._mask is None else self._mask.slab(start, stop)
        return Ragged(values, self._shapes.slab(start, stop), nulls=nulls)

    def weigh(self, rows: Ints) -> int:
        if self.field.dtype.kind == "O":
            return super().weigh(rows)
        cells = (self._offsets[rows + 1] - self._offsets[rows]).sum()
        return 16 * len(rows) + int(cells) * self._values.row_bytes


def masked(values: Array, missing: Array) -> Rows:
    """`values` with nulls where `missing`, which has one flag per row or per cell."""
    spread = missing.reshape(missing.shape + (1,) * (values.ndim - missing.ndim))
    mask = np.broadcast_to(spread, values.shape).astype(bool)
    if values.dtype.kind == "O":
        return np.where(mask, np.array(None), values)
    return np.ma.MaskedArray(values, mask=mask)


class Derived(StoredArray):
    """`function` of the same rows of some other columns."""

    def __init__(self, field: Field, function: Callable[..., Rows], *inputs: StoredArray) -> None:
        first = inputs[0]
        if any(other.length != first.length for other in inputs):
            raise FormatError("An array is damaged: its parts differ in length.")
        super().__init__(first.path, field, first.length)
        self._function, self._inputs = function, inputs
        self.costly, self.chunk_rows, self.scalar = first.costly, first.chunk_rows, first.scalar
        self.dims, self.attrs, self.axis = first.dims, first.attrs, first.axis
        if field.sparse:
            self.row_bytes = first.row_bytes

    def _slab(self, start: int, stop: int) -> Rows:
        return self._function(*(column.slab(start, stop) for column in self._inputs))

    def take(self, rows: Ints) -> Rows:
        if self.costly or self.field.sparse:
            return super().take(rows)
        return self._function(*(column.take(rows) for column in self._inputs))

    def weigh(self, rows: Ints) -> int:
        if self.field.row_bytes is not None:
            return super().weigh(rows)
        return sum(column.weigh(rows) for column in self._inputs)

    def along(self, axis: int) -> StoredArray:
        if not all(c.field.shape for c in self._inputs):
            return super().along(axis)
        inputs = [column.along(axis) for column in self._inputs]
        turned = Derived(replace(self.field, shape=inputs[0].field.shape), self._function, *inputs)
        return self._as(turned, axis)


def nullable(values: StoredArray, mask: StoredArray) -> StoredArray:
    return Derived(replace(values.field, nullable=True), masked, values, mask)


def categorical(codes: StoredArray, categories: Any, ordered: Any = False) -> StoredArray:
    """The codes' categories, as strings. A negative code is a null."""
    categories = np.atleast_1d(categories)
    labels = [c.decode() if isinstance(c, bytes) else str(c) for c in categories]
    lookup = np.array([*labels, None], dtype=object)
    has_nulls = False
    for slab in codes.pieces(ENTRIES_AT_ONCE):
        has_nulls |= bool((slab < 0).any())
        if slab.max() >= len(labels):
            raise FormatError(f"A column has the code {slab.max()} for {len(labels)} categories.")
    field = Field(STRING, codes.field.shape, nullable=has_nulls)
    column = Derived(
        field, lambda slab: lookup[np.where(slab < 0, len(labels), slab.astype(int))], codes
    )
    column.attrs = {"categories": labels, **({"ordered": True} if ordered else {})}
    if categories.dtype.kind in "biuf":
        column.attrs["category_dtype"] = categories.dtype.name
    return column


class OneRow(StoredArray):
    """A whole array as the only row of the dimension `dim`."""

    def __init__(self, array: StoredArray, dim: str) -> None:
        if array.field.ragged or array.field.sparse:
            raise SchemaError(
                f"along={dim!r} makes one row of each array of {array.path!r}, but one is "
                f"{array.field}; leave it out with fields=."
            )
        shape = array.field.shape if array.scalar else (array.length, *array.field.shape)
        super().__init__(array.path, replace(array.field, shape=shape), 1)
        self._array, self.attrs, self.costly = array, array.attrs, array.costly
        self.dims = dim, *(array.dims or [None] * len(shape))

    def _slab(self, start: int, stop: int) -> Rows:
        rows = self._array.slab()
        return (rows if self._array.scalar else rows[None])[start:stop]


class Joined(StoredArray):
    """The rows of several arrays, one after another."""

    def __init__(self, parts: Sequence[StoredArray]) -> None:
        first, field = parts[0], parts[0].field
        for part in parts:
            if part.scalar or not (both := merged(field, part.field, dtypes=True)):
                raise FormatError(
                    f"{first.path!r} holds rows of {first.field}, and {part.path!r} of "
                    f"{part.field}; only files whose rows are alike can be joined."
                )
            field = both
        self.parts = parts
        self.starts = offsets_of(np.array([part.length for part in parts]))
        super().__init__(first.path, field, int(self.starts[-1]))
        self.costly = first.costly

    def _slab(self, start: int, stop: int) -> Rows:
        pieces = [
            as_merged(part.slab(max(0, start - first), stop - first), self.field, part.path)
            for part, first in zip(self.parts, self.starts.tolist(), strict=False)
            if max(start, first) < min(stop, first + part.length)
        ]
        return concat_rows(pieces or [zero_rows(self.field, 0)])

    def take(self, rows: Ints) -> Rows:
        def read(index: int, inside: Ints) -> Batch:
            part = self.parts[index]
            return {"": as_merged(part.take(inside), self.field, part.path)}

        return gathered(self.starts, rows, read, {"": self.field})[""]
