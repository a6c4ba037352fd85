"""A short fingerprint of a column's values, alike in every process."""

import numpy as np
from xxhash import xxh3_64

from tensorwell._core.values.columns import Column, is_masked, is_sparse
from tensorwell._core.values.ragged import Ragged


def cell_bytes(cell: object) -> bytes:
    """What stands for one cell of an object array."""
    if isinstance(cell, bytes):
        return cell
    text = str(cell)
    # A default repr holds an address, which differs from process to process.
    stable = isinstance(cell, str) or " at 0x" not in text
    return (text if stable else type(cell).__name__).encode("utf-8", "surrogatepass")


def digest(column: Column) -> str:
    if isinstance(column, Ragged):
        parts = [column.values, column.shapes]
    elif is_sparse(column):
        parts = [column.data, column.indices.astype(np.int64), column.indptr.astype(np.int64)]
    elif is_masked(column):
        parts = [np.ma.getmaskarray(column), column.compressed()]
    else:
        parts = [column]
    hasher = xxh3_64()
    for part in parts:
        if part.dtype.kind == "O":
            hasher.update(b"\0".join(map(cell_bytes, part.flat)))
        else:
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
