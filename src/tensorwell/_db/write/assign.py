"""`tensor[key] = values`, for every kind."""

from typing import Any

import numpy as np

from tensorwell._core.filters import Filter
from tensorwell._core.kinds.text import text_array
from tensorwell._core.values.casting import cast
from tensorwell._core.values.columns import Column, is_sparse, scipy_sparse
from tensorwell._core.values.convert import is_missing, to_array, unwrap
from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._db.commit.connection import Ref
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.access import RowIndex, axis_label, on_grid, require_flat
from tensorwell._db.query.keys import Key
from tensorwell._db.query.masks import mask_box
from tensorwell._db.query.read import read_block
from tensorwell._db.query.selection import select_ids
from tensorwell._db.state.footprint import About
from tensorwell._db.state.snapshot import TensorNode
from tensorwell._db.write.blocks import write_block, writing_to
from tensorwell._layout.grid.ids import Selection, as_array
from tensorwell.errors import SchemaError


def put(transaction: Transaction, tensor: TensorNode, key: Key, values: Any) -> None:
    _put_at(transaction, tensor, key, _ids_to_write(transaction, tensor, key), values)


def _ids_to_write(transaction: Transaction, tensor: TensorNode, key: Key) -> list[Selection]:
    ids = []
    for index, (axis, selector) in enumerate(on_grid(tensor, key)):
        reading = transaction if isinstance(selector, Filter) else transaction.origin
        label = axis_label(transaction, tensor, index)
        ids.append(select_ids(reading, axis, {}, selector, label, to_read=False))
    return ids


def put_as_of(
    transaction: Transaction, tensor: TensorNode, key: Key, values: Any, as_of: Ref
) -> None:
    """Write to the rows that `key` selects at an earlier version."""
    if isinstance(as_of, str):
        transaction.note(About.TAGS, as_of)
    connection = transaction.connection
    then, ids = Reading(connection, connection.snapshot(as_of, transaction.base)), []
    for index, (axis, selector) in enumerate(on_grid(tensor, key)):
        label = f"{axis_label(transaction, tensor, index)} at version {then.snapshot.version}"
        if isinstance(axis, str):
            then.node(axis, f"The dimension on {label}")
        ids.append(select_ids(then, axis, {}, selector, label, to_read=False))
    _put_at(transaction, tensor, key, ids, values)


def _put_at(
    transaction: Transaction, tensor: TensorNode, key: Key, ids: list[Selection], values: Any
) -> None:
    """Write to `ids`, which `key` selected. Rows that have been deleted since are left out."""
    with writing_to(transaction, tensor):
        if not tensor.spec.inner:
            block = _grid_values(tensor, key, [len(axis) for axis in ids], values)
        elif (inside := RowIndex(transaction, tensor, {}, key.selectors)).is_whole:
            block = _row_values(tensor, key, len(ids[0]), values)
        else:
            rows, block = _edited_rows(transaction, tensor, key, inside, as_array(ids[0]), values)
            ids = [rows]
        write_block(transaction, tensor, ids, block)


def _grid_values(tensor: TensorNode, key: Key, shape: list[int], values: Any) -> Column:
    if tensor.spec.sparse:
        require_flat(key)
        if is_sparse(values):
            if tuple(shape) == values.shape:
                return tensor.kind.accept(values)
            one_line = any(isinstance(selector, int) for selector in key.selectors)
            if one_line and values.shape in ((max(shape),), (1, max(shape))):
                return tensor.kind.accept(values.reshape(shape))
        elif isinstance(values, int | float | np.number) and values == 0:
            return scipy_sparse().csr_array(tuple(shape), dtype=tensor.kind.dtype)
    return key.shape_values(tensor.kind.accept(unwrap(values), tuple(shape[1:])), shape)


def _row_values(tensor: TensorNode, key: Key, count: int, values: Any) -> Column:
    require_flat(key)
    values = unwrap(values)
    one_row = (
        isinstance(key.selectors[0], int)
        or is_missing(values)
        or isinstance(values, bytes)
        or (
            isinstance(values, np.ndarray)
            and values.dtype.kind != "O"
            and values.ndim == len(tensor.spec.inner)
        )
    )
    rows = tensor.kind.accept([values] if one_row else values)
    if len(rows) == 1:
        return rows[np.zeros(count, dtype=np.int64)]
    if len(rows) != count:
        raise SchemaError(f"{len(rows)} rows were given for {count} positions; give one for each")
    return rows


def _edited_rows(
    transaction: Transaction,
    tensor: TensorNode,
    key: Key,
    inside: RowIndex,
    ids: Ints,
    values: Any,
) -> tuple[Ints, Column]:
    """Part of a row that is stored whole is changed by reading the row and writing it again.

    Returns those of `ids` that have not been deleted, and their new rows.
    """
    if tensor.spec.codec == "jpeg":
        raise SchemaError("changing part of a JPEG would alter the rest too; write whole images")
    kind = tensor.kind
    given = text_array(values) if kind.dtype.kind == "O" else to_array(values)
    if np.ma.is_masked(given):
        raise SchemaError("part of a row cannot be null; write the null to the whole row")
    given = given.astype(object) if kind.dtype.kind == "O" else cast(np.asarray(given), kind.dtype)
    edited = []
    live = np.flatnonzero(transaction.snapshot.ids(tensor.axes[0]).holds(ids))
    for index, row in zip(live, read_block(transaction, tensor, [ids[live]]), strict=True):
        if row is None or np.ma.is_masked(row):
            raise SchemaError("a selected row is null, so it has no part to change; write it whole")
        positions = inside.positions(row.shape)
        row[np.ix_(*positions)] = key.shape_values(given, [len(ids), *map(len, positions)])[index]
        edited.append(row)
    return ids[live], kind.accept(edited)


def put_masked(
    transaction: Transaction, tensor: TensorNode, mask: Array, values: Any, label: str
) -> None:
    """A patch is a box, so this reads the box around the mask and writes it again."""
    key, inside = mask_box(tensor, mask, label)
    ids = _ids_to_write(transaction, tensor, key)
    block = read_block(transaction, tensor, ids)
    with writing_to(transaction, tensor):
        given, shape = tensor.kind.accept(values), (int(inside.sum()), *block.shape[mask.ndim :])
        if np.ma.is_masked(given):
            raise SchemaError("part of a row cannot be null; write the null to the whole row")
        given = Key(..., len(shape), orthogonal=False, label=label).shape_values(given, shape)
        block[inside] = given if block.dtype.kind == "O" else cast(np.asarray(given), block.dtype)
        write_block(transaction, tensor, ids, block)
