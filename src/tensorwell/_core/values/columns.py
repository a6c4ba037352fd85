"""Operations on a column of a batch, whichever kind it is.

A column is an ndarray (of objects, for strings and bytes), a masked array (nullable numbers), a
`Ragged` or a `scipy.sparse.csr_array`. Rows lie along its first axis.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwell._core.support.extras import require
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged

Column: TypeAlias = Any
Batch: TypeAlias = dict[str, Column]


def scipy_sparse() -> Any:
    return require("scipy.sparse", "sparse", "A sparse tensor")


def is_sparse(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def is_masked(value: object) -> bool:
    # numpy.ma is slow to import, and nothing can be masked until someone has.
    return type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)


def row_count(column: Column) -> int:
    return int(column.shape[0]) if is_sparse(column) else len(column)


def concat_rows(columns: Sequence[Column]) -> Column:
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


def zero_rows(field: Field, count: int) -> Column:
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


def null_rows(column: Column) -> np.typing.NDArray[np.bool_]:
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


def column_bytes(column: Column) -> int:
    """About how much memory the column takes."""
    if is_sparse(column):
        return int(column.data.nbytes + column.indices.nbytes + column.indptr.nbytes)
    cells = column.values if isinstance(column, Ragged) else column
    extra = sum(map(sys.getsizeof, cells.flat)) if cells.dtype.kind == "O" else 0
    return int(column.nbytes) + extra


def take_rows(column: Column, rows: Ints) -> Column:
    """A copy of the given rows."""
    # `take` is faster than indexing, but first copies the whole of a strided array.
    if type(column) is np.ndarray and column.flags.c_contiguous and column.flags.aligned:
        return column.take(rows, axis=0)
    return column[rows]


def cut_rows(column: Column, size: int) -> list[Column]:
    """Views of `size` rows each, the last perhaps shorter."""
    count = row_count(column)
    if count <= size:
        return [column]
    if type(column) is np.ndarray and not count % size:
        return list(column.reshape(count // size, size, *column.shape[1:]))
    if is_sparse(column):
        return _cut_sparse(column, size)
    return [column[start : start + size] for start in range(0, count, size)]


def _cut_sparse(matrix: Column, size: int) -> list[Column]:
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


def each_row(column: Column) -> list[Any]:
    """The rows one by one. Those of a sparse column are sparse arrays of one axis."""
    if is_sparse(column):
        return [column[[row]].reshape(column.shape[1:]) for row in range(column.shape[0])]
    return list(column)


def scatter_rows(pieces: Sequence[tuple[Ints, Column]], count: int) -> Column:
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
