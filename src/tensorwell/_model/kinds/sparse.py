"""Matrices that are mostly zero, kept by rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.columns import Rows, null_rows
from tensorwell._model.convert import to_array
from tensorwell._model.kinds.base import VALUES, CellFormat, Cells, Kind, PackedCells
from tensorwell._util.arrays import Array, Ints, is_masked, is_sparse, scipy_sparse
from tensorwell.errors import SchemaError

_BYTES_PER_ENTRY = 32
_INT32_MAX = 2**31 - 1


class SparseKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        codec = "zstd" if self.spec.codec == "zstd" else "none"
        planes = np.dtype(self.spec.sparse), self.dtype
        return {VALUES: CellFormat(planes, "sparse", b"", codec)}

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Rows:
        if is_sparse(values) and values.ndim == 2:
            return scipy_sparse().csr_array(values)
        if isinstance(values, list | tuple) and values and all(map(is_sparse, values)):
            shapes = {row.shape for row in values}
            if len(shapes) == 1 and shapes.pop()[:-1] in ((), (1,)):
                rows = [row.reshape(1, -1) for row in values]
                return scipy_sparse().csr_array(scipy_sparse().vstack(rows))
        return to_array(values, row_shape)

    def row_sizes(self, values: Rows) -> int | Ints:
        if is_sparse(values):
            return np.asarray(np.diff(values.indptr).astype(np.int64) * _BYTES_PER_ENTRY + 8)
        return int(values.shape[1]) * _BYTES_PER_ENTRY + 8

    def _nulls(self, block: Rows) -> Array | None:
        return null_rows(block) if is_masked(block) else None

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
