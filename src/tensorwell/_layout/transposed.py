"""A matrix's index: a copy of each of its larger segments, stored by columns."""

import numpy as np

from tensorwell._model.kinds.base import Cells, PackedCells
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.ranges import by_label

TRANSPOSED = "transposed"
_SMALLEST_COPIED_BYTES = 64 << 10
_FEWEST_COPIED_ROWS = 16
# A sparse copy has an offset for every column, which must not outweigh the entries.
_MOST_OFFSETS_SHARE = 8


def has_a_copy(rows: int | Ints, columns: int, size: int | Ints, *, sparse: bool) -> bool | Array:
    """For segments whose content has `size` bytes. The others are as quick to read by rows."""
    is_filled = columns <= _MOST_OFFSETS_SHARE * size // 8 if sparse else True
    return (rows >= _FEWEST_COPIED_ROWS) & (size >= _SMALLEST_COPIED_BYTES) & is_filled


def is_worth_a_copy(cells: Cells) -> bool:
    is_sparse = isinstance(cells, PackedCells)
    parts = (cells.offsets, *cells.planes) if isinstance(cells, PackedCells) else (cells,)
    size = sum(part.nbytes for part in parts)
    return bool(has_a_copy(cells.shape[0], cells.shape[1], size, sparse=is_sparse))


def transposed(cells: Cells) -> Cells:
    if not isinstance(cells, PackedCells):
        return np.ascontiguousarray(cells.T)
    (rows, columns), offsets, (ranks, values) = cells
    owners = np.arange(rows).repeat(np.diff(offsets))
    offsets, order, owners = by_label(ranks.astype(np.int64), owners, columns)
    return PackedCells((columns, rows), offsets, (owners.astype(ranks.dtype), values.take(order)))
