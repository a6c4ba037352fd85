"""Matrices that are mostly zero, kept by rows."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.cells import as_cells, unified
from tensorwell._model.field import Field
from tensorwell._model.foreign import is_missing
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Column,
    Cuts,
    Kind,
    PackedCells,
    Rows,
    slices_of,
)
from tensorwell._model.kinds.dense import DenseColumn
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, DType, Ints, is_masked, is_sparse, scipy_sparse
from tensorwell.errors import SchemaError

_BYTES_PER_ENTRY = 32
_INT32_MAX = 2**31 - 1


class SparseColumn(Column):
    """A `scipy.sparse.csr_array`. It has no nulls."""

    __slots__ = ()

    @staticmethod
    def holds(rows: Rows) -> bool:
        return is_sparse(rows)

    @staticmethod
    def describes(field: Field) -> bool:
        return field.sparse

    @staticmethod
    def zeros(field: Field, count: int) -> Rows:
        return scipy_sparse().csr_array((count, *field.shape), dtype=field.dtype)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        return scipy_sparse().vstack(parts, format="csr")

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def field(self) -> Field:
        return Field(self.rows.dtype, self.rows.shape[1:], sparse=True)

    def arrays(self) -> list[Array]:
        rows = self.rows
        return [rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]

    def nbytes(self) -> int:
        return int(self.rows.data.nbytes + self.rows.indices.nbytes + self.rows.indptr.nbytes)

    def cut(self, cuts: Cuts) -> list[Rows]:
        matrix, parts = self.rows, slices_of(cuts, len(self))
        if len(parts) == 1:
            return [matrix]
        # SciPy's slices and its constructor both copy, with the GIL held.
        blank, pieces = None, []
        for part in parts:
            edges = matrix.indptr[part.start : part.stop + 1]
            if blank is None or blank.shape[0] != len(edges) - 1:
                blank = type(matrix)((len(edges) - 1, matrix.shape[1]), dtype=matrix.dtype)
            piece, span = copy.copy(blank), slice(edges[0], edges[-1])
            piece.data, piece.indices = matrix.data[span], matrix.indices[span]
            piece.indptr = edges - edges[0]
            pieces.append(piece)
        return pieces

    def each(self) -> list[Any]:
        return [self.rows[[row]].reshape(self.rows.shape[1:]) for row in range(len(self))]

    def as_ragged(self) -> Ragged:
        return DenseColumn(self.rows.toarray()).as_ragged()

    def cast(self, dtype: DType) -> Rows:
        rows = self.rows
        parts = cast(rows.data, dtype), rows.indices, rows.indptr
        return rows if rows.dtype == dtype else scipy_sparse().csr_array(parts, shape=rows.shape)

    def fits(self, field: Field) -> bool:
        return field.sparse and (self.rows.dtype, self.rows.shape[1:]) == (field.dtype, field.shape)

    def equals(self, other: "SparseColumn") -> bool:
        if self.rows.shape != other.rows.shape:
            return False
        places = (self.rows != other.rows).nonzero()
        return not len(places[0]) or DenseColumn(self.rows[places]).equals(
            DenseColumn(other.rows[places])
        )


def sparse_of(rows: Sequence[Any], target: DType | None) -> Rows:
    """A matrix from sparse rows of one width, not yet cast to `target`."""
    if any(map(is_missing, rows)):
        raise SchemaError("a sparse row is null (None), which it cannot be; give an empty row")
    shapes = {row.shape if is_sparse(row) else () for row in rows}
    if len({shape[-1:] for shape in shapes}) > 1 or any(s[:-1] not in ((), (1,)) for s in shapes):
        raise SchemaError(
            "its sparse rows differ in shape, or lie among others; give each row as a sparse "
            "array of one width"
        )
    parts = [scipy_sparse().csr_array(row.reshape((1, -1))) for row in rows]
    dtype = unified([part.data for part in parts], target)[0].dtype
    if dtype.kind == "O":
        raise SchemaError("its sparse rows differ in dtype, and none holds them all; convert them")
    return SparseColumn.join([SparseColumn(part).cast(dtype) for part in parts])


class SparseKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        planes = np.dtype(self.spec.sparse), self.dtype
        return {VALUES: CellFormat(planes, "sparse", b"", self.spec.codec)}

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Rows:
        if is_sparse(values) and values.ndim == 2:
            return scipy_sparse().csr_array(values)
        if isinstance(values, list | tuple) and any(map(is_sparse, values)):
            return sparse_of(values, self.dtype)
        return as_cells(values, self.dtype, row_shape)

    def row_sizes(self, values: Rows) -> int | Ints:
        if is_sparse(values):
            return np.asarray(np.diff(values.indptr).astype(np.int64) * _BYTES_PER_ENTRY + 8)
        return int(values.shape[1]) * _BYTES_PER_ENTRY + 8

    def _nulls(self, block: Rows) -> Array | None:
        return DenseColumn(block).whole_null_rows() if is_masked(block) else None

    def _lower(self, block: Rows, nulls: Array | None) -> dict[str, Cells]:
        if not is_sparse(block):
            block = scipy_sparse().csr_array(cast(np.asarray(block), self.dtype))
        try:
            block.check_format(full_check=True)
        except ValueError as error:
            raise SchemaError(f"the sparse matrix is malformed ({error}); rebuild it") from None
        if not block.has_canonical_format:
            block = block.copy()
            block.sum_duplicates()
        columns = block.indices.astype(self.formats[VALUES].planes[0], copy=False)
        planes = columns, cast(block.data, self.dtype)
        return {VALUES: PackedCells(block.shape, block.indptr.astype(np.int64), planes)}

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Rows:
        shape, offsets, (columns, values) = cells[VALUES]
        # SciPy wants one type for both, and would otherwise widen the much longer array.
        if max(offsets[-1], *shape) <= _INT32_MAX:
            offsets = offsets.astype(columns.dtype)
        return scipy_sparse().csr_array((values, columns, offsets), shape=shape)
