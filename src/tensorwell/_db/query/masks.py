"""`tensor[mask]`, where the mask spans several axes."""

from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Array
from tensorwell._db.commit.reading import Reading
from tensorwell._db.query import access
from tensorwell._db.query.keys import Key
from tensorwell._db.query.positions import BadIndexError
from tensorwell._db.query.selection import Picks
from tensorwell._db.state.snapshot import TensorNode


def is_grid_mask(key: object) -> bool:
    return isinstance(key, np.ndarray) and key.ndim > 1 and key.dtype.kind == "b"


def mask_box(tensor: TensorNode, mask: Array, label: str) -> tuple[Key, Array]:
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
    key, inside = mask_box(tensor, mask, label)
    return access.get(reading, tensor, picks, key)[inside]
