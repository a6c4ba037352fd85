"""Operations on a column of a batch, whichever kind it is.

A column is an ndarray (of objects, for strings and bytes), a masked array (nullable numbers), a
`Ragged` or a `scipy.sparse.csr_array`. Rows lie along its first axis.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64

from tensorwell._model.field import Field
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Ints, is_masked, is_sparse, scipy_sparse

Rows: TypeAlias = Any
Batch: TypeAlias = dict[str, Rows]


def row_count(column: Rows) -> int:
    return int(column.shape[0]) if is_sparse(column) else len(column)


def concat_rows(columns: Sequence[Rows]) -> Rows:
    """Join one or more columns of one field."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if isinstance(first, Ragged):
        nulls = None
        if any(column.nulls is not None for column in columns):
            nulls = np.concatenate([null_rows(column) for column in columns])
        values = np.concatenate([column.values for column in columns])
        return Ragged(values, np.concatenate([column.shapes for column in columns]), nulls=nulls)
    if is_sparse(first):
        return scipy_sparse().vstack(columns, format="csr")
    if any(map(is_masked, columns)):
        return np.ma.concatenate(columns)  # type: ignore[no-untyped-call]
    return np.concatenate(columns)


def zero_rows(field: Field, count: int) -> Rows:
    """`count` rows of zeros, empty strings or empty ragged rows. None of them is null."""
    shape = [size or 0 for size in field.shape]
    if field.sparse:
        return scipy_sparse().csr_array((count, *shape), dtype=field.dtype)
    if field.ragged:
        return Ragged(np.empty(0, field.dtype), np.tile(shape, (count, 1)))
    if field.dtype.kind == "O":
        return np.full((count, *shape), b"" if field.type_name == "bytes" else "", dtype=object)
    zeros = np.zeros((count, *shape), field.dtype)
    return np.ma.MaskedArray(zeros, mask=False) if field.nullable else zeros


def null_rows(column: Rows) -> np.typing.NDArray[np.bool_]:
    """Which rows are missing, wholly or in part."""
    if isinstance(column, Ragged) and column.nulls is not None:
        return column.nulls
    if is_masked(column):
        missing = np.ma.getmaskarray(column)
    elif isinstance(column, np.ndarray) and column.dtype.kind == "O":
        missing = np.array([cell is None for cell in column.flat], bool).reshape(column.shape)
    else:
        return np.zeros(row_count(column), dtype=bool)
    return np.asarray(missing.any(axis=tuple(range(1, missing.ndim))))


def column_bytes(column: Rows) -> int:
    """About how much memory the column takes."""
    if is_sparse(column):
        return int(column.data.nbytes + column.indices.nbytes + column.indptr.nbytes)
    cells = column.values if isinstance(column, Ragged) else column
    extra = sum(map(sys.getsizeof, cells.flat)) if cells.dtype.kind == "O" else 0
    return int(column.nbytes) + extra


def take_rows(column: Rows, rows: Ints) -> Rows:
    """A copy of the given rows."""
    # `take` is faster than indexing, but first copies the whole of a strided array.
    if type(column) is np.ndarray and column.flags.c_contiguous and column.flags.aligned:
        return column.take(rows, axis=0)
    return column[rows]


def cut_rows(column: Rows, size: int) -> list[Rows]:
    """Views of `size` rows each, the last perhaps shorter."""
    count = row_count(column)
    if count <= size:
        return [column]
    if type(column) is np.ndarray and not count % size:
        return list(column.reshape(count // size, size, *column.shape[1:]))
    if is_sparse(column):
        return _cut_sparse(column, size)
    return [column[start : start + size] for start in range(0, count, size)]


def _cut_sparse(matrix: Rows, size: int) -> list[Rows]:
    # SciPy's slices and its constructor both copy, with the GIL held.
    blank, pieces = None, []
    for start in range(0, matrix.shape[0], size):
        edges = matrix.indptr[start : start + size + 1]
        if blank is None or len(edges) <= size:
            blank = type(matrix)((len(edges) - 1, matrix.shape[1]), dtype=matrix.dtype)
        piece, span = copy.copy(blank), slice(edges[0], edges[-1])
        piece.data, piece.indices = matrix.data[span], matrix.indices[span]
        piece.indptr = edges - edges[0]
        pieces.append(piece)
    return pieces


def each_row(column: Rows) -> list[Any]:
    """The rows one by one. Those of a sparse column are sparse arrays of one axis."""
    if is_sparse(column):
        return [column[[row]].reshape(column.shape[1:]) for row in range(column.shape[0])]
    return list(column)


def scatter_rows(pieces: Sequence[tuple[Ints, Rows]], count: int) -> Rows:
    """A column of `count` rows, from pieces that each come with the places of their rows."""
    first = pieces[0][1]
    if any(type(piece) is not np.ndarray for _, piece in pieces) or first.dtype.hasobject:
        origins = np.empty(count, dtype=np.int64)
        origins[np.concatenate([places for places, _ in pieces])] = np.arange(count)
        return take_rows(concat_rows([piece for _, piece in pieces]), origins)
    column = np.empty((count, *first.shape[1:]), first.dtype)
    for places, piece in pieces:
        column[places] = piece
    return column


def same_values(first: Rows, second: Rows) -> bool:
    """NaN equals NaN, NaT equals NaT, and a null equals a null. Dtypes may differ."""
    if isinstance(first, Ragged) or isinstance(second, Ragged):
        return (
            type(first) is type(second)
            and same_values(null_rows(first), null_rows(second))
            and same_values(first.shapes, second.shapes)
            and same_values(first.values, second.values)
        )
    if np.shape(first) != np.shape(second) or is_sparse(first) != is_sparse(second):
        return False
    if is_sparse(first):
        places = (first != second).nonzero()
        return not len(places[0]) or same_values(first[places], second[places])
    missing = np.ma.getmaskarray(first)
    ours, theirs = np.asarray(first), np.asarray(second)
    equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return bool((missing == np.ma.getmaskarray(second)).all() and (equal | missing).all())


def cell_bytes(cell: object) -> bytes:
    """What stands for one cell of an object array."""
    if isinstance(cell, bytes):
        return cell
    text = str(cell)
    # A default repr holds an address, which differs from process to process.
    stable = isinstance(cell, str) or " at 0x" not in text
    return (text if stable else type(cell).__name__).encode("utf-8", "surrogatepass")


def digest(column: Rows) -> str:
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


def restore_order(pieces: Sequence[Rows], order: Ints) -> Rows:
    """Undo `by_block` for the pieces of one field."""
    if len(pieces) == 1:
        return pieces[0]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return concat_rows(pieces)[back]
