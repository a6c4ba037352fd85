"""Columns as torch tensors that share their memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwell._dataset.plain import canonical, plain_array, plain_ragged
from tensorwell._dataset.structure import FieldKey
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Rows
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, is_sparse
from tensorwell._util.extras import require

torch = require("torch", "torch", "tensorwell.torch")

NAME = "PyTorch"

# One batch's offsets, by their bytes. Jagged tensors combine only if they hold the very same ones.
Offsets = dict[bytes, Any]


def converter(
    chunk: Rows, key: FieldKey, field: Field, single: bool, shared: Offsets
) -> Callable[[Rows], Any]:
    """A function that converts the batches, or the single rows, that are cut from `chunk`."""
    if field.dtype.kind == "O":
        return lambda text: text
    ordinary = type(chunk) is np.ndarray and chunk.dtype.kind in "biufc" and chunk.flags.carray
    if ordinary and not single and min(chunk.strides) >= 0:
        return torch.from_numpy  # type: ignore[no-any-return]
    return lambda column: _converted(column, key, field, shared)


def _converted(column: Rows, key: FieldKey, field: Field, shared: Offsets) -> Any:
    if isinstance(column, Ragged):
        return _nested(plain_ragged(column, key, NAME), field, shared)
    if is_sparse(column):
        return _sparse(canonical(column))
    return _dense(plain_array(column, key, NAME))


def _dense(array: Array) -> Any:
    # A map may return flipped or broadcast views, which torch cannot share.
    if not array.flags.behaved or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _nested(column: Ragged, field: Field, shared: Offsets) -> Any:
    if field.shape.count(None) > 1:  # The jagged layout has only one axis that varies.
        return [_dense(row) for row in column]
    axis = field.shape.index(None)
    lengths = column.shapes[:, axis]
    offsets = np.concatenate([[0], lengths.cumsum()])
    if axis == 0:
        values = column.values.reshape(offsets[-1], *field.shape[1:])
    else:
        values = np.concatenate(list(column), axis=axis)
    return torch.nested.nested_tensor_from_jagged(
        _dense(values),
        shared.setdefault(offsets.tobytes(), _dense(offsets)),
        jagged_dim=axis + 1,
        min_seqlen=int(lengths.min()),
        max_seqlen=int(lengths.max()),
    )


def _sparse(matrix: Any) -> Any:
    if matrix.ndim == 1:  # The compressed layouts need two axes.
        row = matrix.tocoo()
        places, values = _dense(np.array(row.coords, np.int64)), _dense(row.data)
        return torch.sparse_coo_tensor(
            places, values, row.shape, is_coalesced=True, check_invariants=False
        )
    starts, columns = (part.astype(np.int64) for part in (matrix.indptr, matrix.indices))
    return torch.sparse_csr_tensor(
        _dense(starts), _dense(columns), _dense(matrix.data), matrix.shape, check_invariants=False
    )
