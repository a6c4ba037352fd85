"""Numbers, flags and times, on a full grid."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.cells import as_cells
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Column,
    Cuts,
    Kind,
    Rows,
    mask_rows,
    partly_missing,
)
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, DType, Ints, is_masked


class DenseColumn(Column):
    __slots__ = ()

    @staticmethod
    def holds(rows: Rows) -> bool:
        return True

    @staticmethod
    def describes(field: Field) -> bool:
        return True

    @staticmethod
    def zeros(field: Field, count: int) -> Rows:
        zeros = np.zeros((count, *(size or 0 for size in field.shape)), field.dtype)
        return np.ma.MaskedArray(zeros, mask=False) if field.nullable else zeros

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        if any(map(is_masked, parts)):
            return np.ma.concatenate(parts)  # type: ignore[no-untyped-call]
        return np.concatenate(parts)

    def field(self) -> Field:
        return Field(self.rows.dtype, self.rows.shape[1:], nullable=is_masked(self.rows))

    def arrays(self) -> list[Array]:
        return [self.null_cells(), self.rows.compressed()] if is_masked(self.rows) else [self.rows]

    def nbytes(self) -> int:
        return int(self.rows.nbytes)

    def null_cells(self) -> Array:
        return (
            np.ma.getmaskarray(self.rows)
            if is_masked(self.rows)
            else np.zeros(self.rows.shape, bool)
        )

    def has_null(self) -> bool:
        return is_masked(self.rows) and bool(np.ma.is_masked(self.rows))

    def null_rows(self) -> Array:
        if not self.has_null():
            return super().null_rows()
        return np.asarray(self.null_cells().reshape(len(self), -1).all(axis=1))

    def whole_null_rows(self) -> Array:
        if not self.has_null():
            return super().null_rows()
        missing = self.null_cells().reshape(len(self), -1)
        if (missing != missing[:, :1]).any():
            raise partly_missing()
        return missing[:, 0]

    def take(self, positions: Ints) -> Rows:
        rows = self.rows
        # `take` is faster than indexing, but first copies the whole of a strided array.
        if type(rows) is np.ndarray and rows.flags.c_contiguous and rows.flags.aligned:
            return rows.take(positions, axis=0)
        return rows[positions]

    def cut(self, cuts: Cuts) -> list[Rows]:
        rows = self.rows
        if (
            type(rows) is np.ndarray
            and type(cuts) is int
            and len(rows) > cuts
            and not len(rows) % cuts
        ):
            return list(rows.reshape(len(rows) // cuts, cuts, *rows.shape[1:]))
        return super().cut(cuts)

    def padded(self, field: Field, count: int) -> Rows:
        # A map may have made this batch of a ragged field dense.
        dense = Field(field.dtype, self.rows.shape[1:], nullable=is_masked(self.rows))
        return super().padded(dense, count)

    def filled(self, value: Array) -> Rows:
        return np.where(self.null_cells(), value, np.asarray(self.rows))

    def as_ragged(self) -> Ragged:
        shapes = np.tile(self.rows.shape[1:], (len(self), 1))
        if not (is_masked(self.rows) or self.has_null()):
            return Ragged(np.asarray(self.rows), shapes)
        missing = self.null_rows()
        return Ragged(self.rows[~missing], shapes * ~missing[:, None], nulls=missing)

    def cast(self, dtype: DType) -> Rows:
        return cast(self.rows, dtype)

    def fits(self, field: Field) -> bool:
        shape = self.rows.shape[1:]
        if shape != field.shape and not (
            len(shape) == len(field.shape)
            and all(a in (None, b) for a, b in zip(field.shape, shape, strict=True))
        ):
            return False
        return not field.sparse and self.cells_fit(field)

    def cells_fit(self, field: Field) -> bool:
        """Whether they have the field's dtype, and no null unless it allows them."""
        return self.rows.dtype == field.dtype and (field.nullable or not self.has_null())

    def conformed(self, field: Field) -> Rows:
        if is_masked(self.rows):
            return self.rows if field.nullable else self.rows.data
        return np.ma.MaskedArray(self.rows, mask=False) if field.nullable else self.rows

    def equals(self, other: "DenseColumn") -> bool:
        if self.rows.shape != other.rows.shape:
            return False
        missing, ours, theirs = self.null_cells(), np.asarray(self.rows), np.asarray(other.rows)
        equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        return bool((missing == other.null_cells()).all() and (equal | missing).all())


class DenseKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        spec = self.spec
        return {
            VALUES: CellFormat((self.dtype,), "fixed", self.fill_bytes, spec.codec, spec.chunks)
        }

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Array:
        array = as_cells(values, self.dtype, row_shape)
        if is_masked(array) and array.dtype.kind in "mM" and not self.spec.nullable:
            # Arrow's missing times come with NaT under the mask, which is then the nearest value.
            times = np.asarray(array)
            return times if np.isnat(times[np.ma.getmaskarray(array)]).all() else array
        return array

    def row_sizes(self, values: Array) -> int:
        # Checking a cast takes a few arrays of the wider type.
        width = self.dtype.itemsize
        if values.dtype != self.dtype:
            width = 2 * max(width, values.itemsize, 4)
        return prod(values.shape[1:]) * width

    def _nulls(self, block: Array) -> Array | None:
        return DenseColumn(block).whole_null_rows() if is_masked(block) else None

    def _lower(self, block: Array, nulls: Array | None) -> dict[str, Cells]:
        return {VALUES: cast_present(block, nulls, self.dtype, self.fill)}

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Array:
        return mask_rows(cells[VALUES], nulls)


def cast_present(block: Array, nulls: Array | None, dtype: DType, fill: Any) -> Array:
    """Cast the rows that are there. What lies under a mask is no value, and is not kept."""
    data = np.asarray(block)
    if nulls is None:
        return cast(data, dtype)
    result = np.zeros(block.shape, dtype) if fill is None else np.full(block.shape, fill, dtype)
    result[~nulls] = cast(data[~nulls], dtype)
    return result
