"""`tensor[key]` and `tensor[key] = values`, for every kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._core.columns import Column, is_sparse, scipy_sparse
from tensorwell._core.convert import cast, is_missing, to_array, unwrap
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.filters import Filter
from tensorwell._core.kinds.text import text_array
from tensorwell._core.ragged import Ragged
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.keys import Key, rearranged
from tensorwell._db.query.positions import ALL, BadIndexError, Positions, as_ints, positions_of
from tensorwell._db.query.read import read_block
from tensorwell._db.query.selection import Picks, narrow, select_ids
from tensorwell._db.query.write import write_block, writing_to
from tensorwell._db.state.snapshot import TensorNode
from tensorwell._layout.ids import Selection, as_array
from tensorwell.errors import SchemaError


def _axis_label(reading: Reading, tensor: TensorNode, axis: int) -> str:
    return f"axis {axis} of tensor {reading.snapshot.path(tensor.uid)!r}"


def _is_all(selector: Any) -> bool:
    return isinstance(selector, slice) and selector == ALL


def get(reading: Reading, tensor: TensorNode, picks: Picks, key: Key) -> Any:
    ids = [
        select_ids(reading, axis, picks, selector, _axis_label(reading, tensor, i), to_read=True)
        for i, (axis, selector) in enumerate(_on_grid(tensor, key))
    ]
    block = read_block(reading, tensor, ids)
    if tensor.spec.sparse:
        return _shape_sparse(block, key)
    if tensor.spec.inner:
        inside = _RowIndex(reading, tensor, picks, key.selectors)
        if isinstance(block, Ragged):
            return inside.shape_ragged(block, key)
        block = inside.take(block)
    return key.shape_result(block)


def _on_grid(tensor: TensorNode, key: Key) -> list[tuple[Any, Any]]:
    return list(zip(tensor.axes, key.selectors, strict=True))[: len(tensor.stored_order)]


def _shape_sparse(block: Column, key: Key) -> Any:
    _require_flat(key)
    row, column = (isinstance(selector, int) for selector in key.selectors)
    if row and column:
        return block.toarray()[0, 0]
    return scipy_sparse().csr_array(block.reshape(-1)) if row or column else block


def _require_flat(key: Key) -> None:
    if not key.is_flat:
        raise BadIndexError(
            "An index of a ragged or sparse tensor cannot add axes; use ints, slices, flat lists, "
            "masks and filters."
        )


def take_within_rows(reading: Reading, tensor: TensorNode, picks: Picks, block: Column) -> Column:
    """Apply a view's selections to the axes inside rows that are stored whole."""
    inside = _RowIndex(reading, tensor, picks, [ALL] * len(tensor.axes))
    return inside.take_each(block) if isinstance(block, Ragged) else inside.take(block)


class _RowIndex:
    """The part of a key that reaches inside rows which are stored whole."""

    def __init__(
        self, reading: Reading, tensor: TensorNode, picks: Picks, selectors: Sequence[Any]
    ) -> None:
        self._labels = [_axis_label(reading, tensor, axis) for axis in range(1, len(tensor.axes))]
        self._dropped = [isinstance(selector, int) for selector in selectors[1:]]
        self._selectors: list[Any] = []
        for axis, selector, label in zip(tensor.axes[1:], selectors[1:], self._labels, strict=True):
            pick = picks.get(axis) if isinstance(axis, str) else None
            if pick is not None or isinstance(selector, Filter):
                selector = as_ints(narrow(reading, axis, pick, selector, label))
            self._selectors.append(selector)
        self.is_whole = all(map(_is_all, self._selectors))

    def positions(self, shape: Sequence[int]) -> list[Ints]:
        found: list[Positions] = list(map(positions_of, self._selectors, shape, self._labels))
        return list(map(as_ints, found))

    def take(self, block: Array) -> Array:
        if self.is_whole:
            return block
        index = np.ix_(np.arange(len(block)), *self.positions(block.shape[1:]))
        return rearranged(block, lambda array: array[index])

    def take_each(self, block: Ragged) -> Column:
        if self.is_whole:
            return block
        rows = [None if row is None else self._take_one(row) for row in block]
        if all(self._dropped):
            values = text_array(rows) if block.dtype.kind == "O" else to_array(rows)
            return values.astype(block.dtype)
        return Ragged.from_rows(rows, block.dtype, rank=self._dropped.count(False))

    def _take_one(self, row: Array) -> Any:
        taken = row[np.ix_(*self.positions(row.shape))]
        return taken[tuple(0 if dropped else ALL for dropped in self._dropped)]

    def shape_ragged(self, block: Ragged, key: Key) -> Any:
        _require_flat(key)
        taken = self.take_each(block)
        return taken[0] if isinstance(key.selectors[0], int) else taken


def put(transaction: Transaction, tensor: TensorNode, key: Key, values: Any) -> None:
    put_at(transaction, tensor, key, ids_to_write(transaction, tensor, key), values)


def ids_to_write(transaction: Transaction, tensor: TensorNode, key: Key) -> list[Selection]:
    ids = []
    for index, (axis, selector) in enumerate(_on_grid(tensor, key)):
        reading = transaction if isinstance(selector, Filter) else transaction.origin
        label = _axis_label(transaction, tensor, index)
        ids.append(select_ids(reading, axis, {}, selector, label, to_read=False))
    return ids


def put_at(
    transaction: Transaction, tensor: TensorNode, key: Key, ids: list[Selection], values: Any
) -> None:
    """Write to `ids`, which `key` selected. Rows that have been deleted since are left out."""
    with writing_to(transaction, tensor):
        if not tensor.spec.inner:
            block = _grid_values(tensor, key, [len(axis) for axis in ids], values)
        elif (inside := _RowIndex(transaction, tensor, {}, key.selectors)).is_whole:
            block = _row_values(tensor, key, len(ids[0]), values)
        else:
            block = _edited_rows(transaction, tensor, key, inside, ids[0], values)
        write_block(transaction, tensor, ids, block)


def _grid_values(tensor: TensorNode, key: Key, shape: list[int], values: Any) -> Column:
    if tensor.spec.sparse:
        _require_flat(key)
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
    _require_flat(key)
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
    inside: _RowIndex,
    ids: Selection,
    values: Any,
) -> Column:
    """Part of a row that is stored whole is changed by reading the row and writing it again."""
    if tensor.spec.codec == "jpeg":
        raise SchemaError("changing part of a JPEG would alter the rest too; write whole images")
    kind = tensor.kind
    given = text_array(values) if kind.dtype.kind == "O" else to_array(values)
    if np.ma.is_masked(given):
        raise SchemaError("part of a row cannot be null; write the null to the whole row")
    given = given.astype(object) if kind.dtype.kind == "O" else cast(np.asarray(given), kind.dtype)
    edited = []
    for index, row in enumerate(read_block(transaction, tensor, [as_array(ids)])):
        if row is None or np.ma.is_masked(row):
            raise SchemaError("a selected row is null, so it has no part to change; write it whole")
        positions = inside.positions(row.shape)
        row[np.ix_(*positions)] = key.shape_values(given, [len(ids), *map(len, positions)])[index]
        edited.append(row)
    return kind.accept(edited)
