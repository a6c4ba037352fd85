"""Numbers, flags and times, on a full grid."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.columns import null_rows
from tensorwell._model.convert import to_array
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Kind,
    mask_rows,
    require_whole_rows,
)
from tensorwell._util.arrays import Array, DType, is_masked


class DenseKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        spec = self.spec
        return {
            VALUES: CellFormat((self.dtype,), "fixed", self.fill_bytes, spec.codec, spec.chunks)
        }

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Array:
        array = to_array(values, row_shape)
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
        return null_rows(block) if is_masked(block) else None

    def _lower(self, block: Array, nulls: Array | None) -> dict[str, Cells]:
        return {VALUES: cast_present(block, nulls, self.dtype, self.fill)}

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Array:
        return mask_rows(cells[VALUES], nulls)


def cast_present(block: Array, nulls: Array | None, dtype: DType, fill: Any) -> Array:
    """Cast the rows that are there. What lies under a mask is no value, and is not kept."""
    data = np.asarray(block)
    if nulls is None:
        return cast(data, dtype)
    require_whole_rows(np.ma.getmaskarray(block)[nulls])
    result = np.zeros(block.shape, dtype) if fill is None else np.full(block.shape, fill, dtype)
    result[~nulls] = cast(data[~nulls], dtype)
    return result
