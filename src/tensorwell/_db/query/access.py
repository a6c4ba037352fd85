"""`tensor[key]`, for every kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._db.query import access
from tensorwell._db.query.keys import IndexKey, rearranged
from tensorwell._db.query.read import read_block
from tensorwell._db.query.selection import Picks, narrow, select_ids
from tensorwell._db.state.snapshot import TensorNode
from tensorwell._model.cells import as_cells
from tensorwell._model.filters import Filter
from tensorwell._model.kinds.base import Rows
from tensorwell._model.positions import (
    ALL,
    BadIndexError,
    Positions,
    as_ints,
    is_all,
    positions_of,
)
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, Ints, scipy_sparse


def axis_label(reading: SnapshotReader, tensor: TensorNode, axis: int) -> str:
    return f"axis {axis} of tensor {reading.snapshot.path(tensor.uid)!r}"


def get(reading: SnapshotReader, tensor: TensorNode, picks: Picks, key: IndexKey) -> Any:
    ids = [
        select_ids(reading, axis, picks, selector, axis_label(reading, tensor, i), to_read=True)
        for i, (axis, selector) in enumerate(on_grid(tensor, key))
    ]
    block = read_block(reading, tensor, ids)
    if tensor.spec.sparse:
        return _shape_sparse(block, key)
    if tensor.spec.inner:
        inside = RowIndex(reading, tensor, picks, key.selectors)
        if isinstance(block, Ragged):
            return inside.shape_ragged(block, key)
        block = inside.take(block)
    return key.shape_result(block)


def on_grid(tensor: TensorNode, key: IndexKey) -> list[tuple[Any, Any]]:
    return list(zip(tensor.axes, key.selectors, strict=True))[: len(tensor.stored_order)]


def _shape_sparse(block: Rows, key: IndexKey) -> Any:
    require_flat(key)
    row, column = (isinstance(selector, int) for selector in key.selectors)
    if row and column:
        return block.toarray()[0, 0]
    return scipy_sparse().csr_array(block.reshape(-1)) if row or column else block


def require_flat(key: IndexKey) -> None:
    if not key.is_flat:
        raise BadIndexError(
            "An index of a ragged or sparse tensor cannot add axes; use ints, slices, flat lists, "
            "masks and filters."
        )


def take_within_rows(
    reading: SnapshotReader, tensor: TensorNode, picks: Picks, block: Rows
) -> Rows:
    """Apply a view's selections to the axes inside rows that are stored whole."""
    inside = RowIndex(reading, tensor, picks, [ALL] * len(tensor.axes))
    return inside.take_each(block) if isinstance(block, Ragged) else inside.take(block)


class RowIndex:
    """The part of a key that reaches inside rows which are stored whole."""

    def __init__(
        self, reading: SnapshotReader, tensor: TensorNode, picks: Picks, selectors: Sequence[Any]
    ) -> None:
        self._labels = [axis_label(reading, tensor, axis) for axis in range(1, len(tensor.axes))]
        self._dropped = [isinstance(selector, int) for selector in selectors[1:]]
        self._selectors: list[Any] = []
        for axis, selector, label in zip(tensor.axes[1:], selectors[1:], self._labels, strict=True):
            pick = picks.get(axis) if isinstance(axis, str) else None
            if pick is not None or isinstance(selector, Filter):
                selector = as_ints(narrow(reading, axis, pick, selector, label))
            self._selectors.append(selector)
        self.is_whole = all(map(is_all, self._selectors))

    def positions(self, shape: Sequence[int]) -> list[Ints]:
        found: list[Positions] = list(map(positions_of, self._selectors, shape, self._labels))
        return list(map(as_ints, found))

    def take(self, block: Array) -> Array:
        if self.is_whole:
            return block
        index = np.ix_(np.arange(len(block)), *self.positions(block.shape[1:]))
        return rearranged(block, lambda array: array[index])

    def take_each(self, block: Ragged) -> Rows:
        if self.is_whole:
            return block
        rows = [None if row is None else self._take_one(row) for row in block]
        if all(self._dropped):
            values = as_cells(rows, block.dtype)
            return values.astype(block.dtype)
        return Ragged.from_rows(rows, block.dtype, rank=self._dropped.count(False))

    def _take_one(self, row: Array) -> Any:
        taken = row[np.ix_(*self.positions(row.shape))]
        return taken[tuple(0 if dropped else ALL for dropped in self._dropped)]

    def shape_ragged(self, block: Ragged, key: IndexKey) -> Any:
        require_flat(key)
        taken = self.take_each(block)
        return taken[0] if isinstance(key.selectors[0], int) else taken


def is_grid_mask(key: object) -> bool:
    return isinstance(key, np.ndarray) and key.ndim > 1 and key.dtype.kind == "b"


def mask_box(tensor: TensorNode, mask: Array, label: str) -> tuple[IndexKey, Array]:
    """A key for the rows, columns and so on in which the mask holds, and the mask within those."""
    if tensor.spec.sparse or tensor.spec.inner:
        raise BadIndexError(
            f"{label} is sparse, ragged or kept as images, and takes no mask of {mask.ndim} axes; "
            "give one mask per axis to oindex."
        )
    mask, axes = np.ma.filled(mask, False), range(mask.ndim)
    lines = tuple(mask.any(axis=tuple(other for other in axes if other != axis)) for axis in axes)
    return IndexKey(lines, len(tensor.axes), orthogonal=True, label=label), mask[np.ix_(*lines)]


def get_masked(
    reading: SnapshotReader, tensor: TensorNode, picks: Picks, mask: Array, label: str
) -> Any:
    key, inside = mask_box(tensor, mask, label)
    return access.get(reading, tensor, picks, key)[inside]
