"""A field's rows as a typed `Column`, and the one way from what users give to such rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np
from xxhash import xxh3_64

from tensorwell._model.cells import UnevenRowsError, as_cells, plain_cells
from tensorwell._model.field import Field, Schema
from tensorwell._model.foreign import is_missing, unwrap
from tensorwell._model.kinds.base import Batch, Column, Rows
from tensorwell._model.kinds.dense import DenseColumn
from tensorwell._model.kinds.ragged import RaggedColumn
from tensorwell._model.kinds.sparse import SparseColumn, sparse_of
from tensorwell._model.kinds.text import TextColumn
from tensorwell._model.ragged import Ragged, ragged_of
from tensorwell._util.arrays import DType, Ints, is_masked, is_sparse, scipy_sparse
from tensorwell._util.ranges import by_block
from tensorwell.errors import SchemaError

KINDS: tuple[type[Column], ...] = (RaggedColumn, SparseColumn, TextColumn, DenseColumn)
"""The first that holds some rows, or describes a field, is theirs."""
_PYTHON_VALUES = {bool, int, float, complex, list, tuple, NoneType}


def column_of(rows: Rows) -> Column:
    if type(rows) is np.ndarray:
        return TextColumn(rows) if rows.dtype.hasobject else DenseColumn(rows)
    for kind in KINDS:
        if kind.holds(rows):
            break
    return kind(rows)


def zero_rows(field: Field, count: int) -> Rows:
    return next(kind for kind in KINDS if kind.describes(field)).zeros(field, count)


def build(value: Any, field: Field | None = None) -> Rows:
    """Rows from an array of any library, or from a list of rows, where None is a null.

    No value changes. `field` settles what the rows leave open. A scalar gives an array of no axes.
    """
    if type(value) is np.ndarray:
        return plain_cells(value)
    if isinstance(value, Ragged):
        return value
    if is_sparse(value):
        return value if type(value).__name__ == "csr_array" else scipy_sparse().csr_array(value)
    if isinstance(value, np.ndarray):
        return plain_cells(value if is_masked(value) else np.asarray(value))
    value = unwrap(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim:
        value = list(value)
    if not isinstance(value, list | tuple):
        return plain_cells(as_cells(value))
    types, dtype = set(map(type, value)), field.dtype if field else None
    shape = field.shape if field else (None,)
    if any(t.__module__.startswith("scipy.sparse") for t in types):
        return sparse_of(value, dtype)
    rows: Rows = None
    if not (field and field.ragged):
        with suppress(UnevenRowsError):
            known = tuple(size or 0 for size in shape) if field else ()
            rows = plain_cells(as_cells(value, dtype, known))
    if rows is None:
        rows = _ragged(value, dtype, shape)
    # Python's numbers have no dtype of their own, so they take the field's, if they fit.
    if dtype is not None and dtype.kind not in "OmM" and types <= _PYTHON_VALUES:
        with suppress(SchemaError):
            return column_of(rows).cast(dtype)
    return rows


def build_whole(value: Any) -> Rows:
    """As `build`, for all the rows that a field has.

    Among rows of one shape, a row of nulls is a null row. So rows that spell one out stay ragged.
    """
    rows = build(value)
    if isinstance(rows, np.ndarray) and rows.ndim > 1 and _lists_rows(value := unwrap(value)):
        nulls = np.flatnonzero(column_of(rows).null_rows())
        if not all(is_missing(value[row]) for row in nulls):
            return _ragged(list(value), None, (None,))
    return rows


def _lists_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1


def _ragged(rows: Sequence[Any], dtype: DType | None, shape: tuple[int | None, ...]) -> Ragged:
    built = ragged_of(rows, dtype, shape)
    return Ragged(plain_cells(built.values), built.shapes, nulls=built.nulls)


def misfit(rows: Rows, field: Field) -> str | None:
    """How the rows differ from `field`, if they do."""
    column = column_of(rows)
    return None if column.fits(field) else f"{column.field()}, not {field}"


def fitted(rows: Rows, field: Field) -> Rows:
    """Rows of a field that has been merged into `field`, in the form and dtype of that."""
    column = column_of(rows)
    if rows.dtype != field.dtype:
        column = column_of(column.cast(field.dtype))
    return column.as_ragged() if field.ragged else column.conformed(field)


def concat_rows(parts: Sequence[Rows]) -> Rows:
    """Join one or more runs of rows of one field. If any is ragged, all are."""
    if len(parts) == 1:
        return parts[0]
    return next(kind for kind in KINDS if any(map(kind.holds, parts))).join(parts)


def scatter_rows(pieces: Sequence[tuple[Ints, Rows]], count: int) -> Rows:
    """`count` rows, from pieces that each come with the places of their rows."""
    first = pieces[0][1]
    if any(type(piece) is not np.ndarray for _, piece in pieces) or first.dtype.hasobject:
        origins = np.empty(count, dtype=np.int64)
        origins[np.concatenate([places for places, _ in pieces])] = np.arange(count)
        return column_of(concat_rows([piece for _, piece in pieces])).take(origins)
    rows = np.empty((count, *first.shape[1:]), first.dtype)
    for places, piece in pieces:
        rows[places] = piece
    return rows


def same_values(first: Rows, second: Rows) -> bool:
    ours, theirs = column_of(first), column_of(second)
    is_dense = isinstance(ours, DenseColumn) and isinstance(theirs, DenseColumn)
    return (is_dense or type(ours) is type(theirs)) and ours.equals(theirs)


def digest(rows: Rows) -> str:
    """A short fingerprint of the values, alike in every process."""
    hasher = xxh3_64()
    for part in column_of(rows).arrays():
        if part.dtype.kind == "O":
            hasher.update(b"\0".join(map(cell_bytes, part.flat)))
        else:
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def cell_bytes(cell: object) -> bytes:
    """What stands for one cell of an object array."""
    if isinstance(cell, bytes):
        return cell
    text = str(cell)
    # A default repr holds an address, which differs from process to process.
    stable = isinstance(cell, str) or " at 0x" not in text
    return (text if stable else type(cell).__name__).encode("utf-8", "surrogatepass")


def restore_order(pieces: Sequence[Rows], order: Ints) -> Rows:
    """Undo `by_block` for the pieces of one field."""
    if len(pieces) == 1:
        return pieces[0]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return concat_rows(pieces)[back]


def gathered(edges: Ints, rows: Ints, read: Callable[[int, Ints], Batch], schema: Schema) -> Batch:
    """Rows of parts that lie end to end. `read` gets a part's number, and the rows within it."""
    if not len(rows):
        return {name: zero_rows(field, 0) for name, field in schema.items()}
    order, visits = by_block(rows, edges)
    batches = [read(index, inside) for index, inside in visits]
    return {name: restore_order([batch[name] for batch in batches], order) for name in schema}
