"""`tensor[mask]`, where the mask spans several axes."""

from typing import Any

import numpy as np

from tensorwell._core.convert import cast
from tensorwell._core.dtypes import Array
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query import access
from tensorwell._db.query.keys import Key
from tensorwell._db.query.positions import BadIndexError
from tensorwell._db.query.read import read_block
from tensorwell._db.query.selection import Picks
from tensorwell._db.query.write import write_block, writing_to
from tensorwell._db.state.snapshot import TensorNode
from tensorwell.errors import SchemaError


def is_grid_mask(key: object) -> bool:
    return isinstance(key, np.ndarray) and key.ndim > 1 and key.dtype.kind == "b"


def _box(tensor: TensorNode, mask: Array, label: str) -> tuple[Key, Array]:
    """A key for the rows, columns and so on in which the mask holds, and the mask within those."""
    if tensor.spec.sparse or tensor.spec.inner:
        raise BadIndexError(
            f"{label} is sparse, ragged or kept as images, and takes no mask of {mask.ndim} axes; "
            "give one mask per axis to oindex."
        )
    mask, axes = np.ma.filled(mask, False), range(mask.ndim)
    lines = tuple(mask.any(axis=tuple(other for other in axes if other != axis)) for axis in axes)
    return Key(lines, len(tensor.axes), orthogonal=True, label=label), mask[np.ix_(*lines)]


def get_masked(reading: Reading, tensor: TensorNode, picks: Picks, mask: Array, label: str) -> Any:
    key, inside = _box(tensor, mask, label)
    return access.get(reading, tensor, picks, key)[inside]


def put_masked(
    transaction: Transaction, tensor: TensorNode, mask: Array, values: Any, label: str
) -> None:
    """A patch is a box, so this reads the box around the mask and writes it again."""
    key, inside = _box(tensor, mask, label)
    ids = access.ids_to_write(transaction, tensor, key)
    block = read_block(transaction, tensor, ids)
    with writing_to(transaction, tensor):
        given, shape = tensor.kind.accept(values), (int(inside.sum()), *block.shape[mask.ndim :])
        if np.ma.is_masked(given):
            raise SchemaError("part of a row cannot be null; write the null to the whole row")
        given = Key(..., len(shape), orthogonal=False, label=label).shape_values(given, shape)
        block[inside] = given if block.dtype.kind == "O" else cast(np.asarray(given), block.dtype)
        write_block(transaction, tensor, ids, block)
