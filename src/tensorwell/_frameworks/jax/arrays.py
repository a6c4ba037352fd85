"""Columns as host arrays that JAX takes without changing a value."""

from typing import Any

import numpy as np

from tensorwell._dataset.plain import canonical, plain_array
from tensorwell._dataset.structure import FieldKey, label
from tensorwell._util.arrays import Array
from tensorwell.errors import SchemaError

NAME = "JAX"
_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
NARROWER = {np.dtype(wide): np.dtype(narrow) for wide, narrow in _NARROWER.items()}


def ragged_error(key: FieldKey) -> SchemaError:
    return SchemaError(
        f"The field {label(key)} is ragged, which {NAME} cannot hold; give its rows one shape with "
        "pad(length=...) or pack, or leave it out with keep."
    )


def held(cells: Any, key: FieldKey, x64: bool) -> Array:
    """The cells in the dtype that JAX would give them, if that keeps every value."""
    array = plain_array(cells, key, NAME)
    if x64 or array.dtype not in NARROWER:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(NARROWER[array.dtype])
    changed = narrow != array
    if changed.any() and (changed := changed & (array == array)).any():
        raise SchemaError(
            f"The field {label(key)} holds {np.asarray(cells)[changed][0]}, which {NAME} would "
            f"change in narrowing {array.dtype} to {narrow.dtype}; call "
            'jax.config.update("jax_enable_x64", True), or cast the field in a map.'
        )
    return narrow


def _room(count: int) -> int:
    """A power of two, since jit compiles again for each new number of entries."""
    return 1 << max(count - 1, 0).bit_length()


def sparse_entries(matrix: Any) -> tuple[Array, Array]:
    """BCOO's data and indices. Spare entries lie out of bounds, as BCOO's own padding does."""
    entries = canonical(matrix).tocoo()
    data = np.zeros(_room(entries.nnz), matrix.dtype)
    places = np.tile(np.array(matrix.shape, np.int64), (len(data), 1))
    data[: entries.nnz], places[: entries.nnz] = entries.data, np.stack(entries.coords, axis=1)
    return data, places


def sparse_entries_by_row(matrix: Any) -> tuple[Array, Array]:
    """As `sparse_entries`, with the rows as a batch axis, which devices can share."""
    matrix = canonical(matrix)
    counts = np.diff(matrix.indptr)
    used = np.arange(_room(int(counts.max()))) < counts[:, None]
    data, places = np.zeros(used.shape, matrix.dtype), np.full(used.shape, matrix.shape[1])
    data[used], places[used] = matrix.data, matrix.indices
    return data, places[..., None]
