"""Turns what users pass to a write into arrays, with no value changed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from tensorwell._model.casting import cast, refuse_time_zone
from tensorwell._model.coerce import as_array
from tensorwell._model.field import dtype_name
from tensorwell._model.limits import MAX_RANK
from tensorwell._util.arrays import Array, is_masked, is_sparse
from tensorwell.errors import SchemaError

_IN_MEMORY_LIBRARIES = ("jax", "jaxlib", "pandas", "polars", "pyarrow", "tensorflow", "torch")
_EXACT_IN_FLOAT64 = 2**53
_NULL_TYPES = ("NoneType", "NAType", "MaskedConstant")


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_lazy(value: object) -> bool:
    """Whether `value` is an array-like to read by slices, as it may not fit in memory."""
    return (
        not isinstance(value, np.ndarray | np.generic)
        and bool(getattr(value, "shape", None))
        and hasattr(value, "__getitem__")
        and not isinstance(value, memoryview)
        and not is_sparse(value)
        and _library(value) not in _IN_MEMORY_LIBRARIES
    )


def repeatable(value: Any) -> Any:
    """`value` in a form that a write can read again when it is retried."""
    return list(value) if isinstance(value, Iterator) else value


@contextmanager
def decoding_text() -> Iterator[None]:
    """Around a read from h5py, which decodes text as it goes."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise SchemaError(
            f"{error.object!r:.80} is not UTF-8; decode it first, or store it as bytes"
        ) from None


def unwrap(value: Any) -> Any:
    """Other libraries' containers as arrays or lists, with their nulls and integers intact."""
    library = _library(value)
    if library == "torch" and hasattr(value, "detach"):
        return as_array(value.to_dense())
    if library == "pyarrow" and hasattr(value, "null_count"):
        return _from_arrow(value)
    if library == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "ndim"):
        return _from_pandas(value)
    if library == "h5py" and getattr(value, "shape", None) == ():
        with decoding_text():
            return (value.asstr("utf-8") if dtype_name(value.dtype) == "string" else value)[()]
    if is_sparse(value):
        return value.toarray()
    if is_lazy(value):
        return value[(slice(None),) * len(value.shape)]
    return None if is_missing(value) else value


def is_missing(cell: object) -> bool:
    """Whether it is None, or what NumPy or pandas put in its place."""
    return type(cell).__name__ in _NULL_TYPES


def _from_arrow(column: Any) -> Any:
    if getattr(column.type, "tz", None):
        refuse_time_zone(column.type)
    if column.null_count and not hasattr(column.type, "unit"):
        return column.to_pylist()
    flat = column.to_numpy(zero_copy_only=False)
    if flat.dtype.kind == "O":
        return column.to_pylist()
    return np.ma.MaskedArray(flat, np.isnat(flat)) if column.null_count else flat


def _from_pandas(values: Any) -> Any:
    if not hasattr(values, "iloc"):
        values = sys.modules["pandas"].Series(values)
    dtypes = {values.dtype} if values.ndim == 1 else set(values.dtypes)
    if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype):
        array = values.to_numpy()
        # Among text, pandas marks what is missing with NaN.
        if array.dtype.kind != "O" or not any(isinstance(c, str | bytes) for c in array.flat):
            return array
    elif values.ndim > 1 and all(map(_is_plain, values.dtypes)):
        return values.astype(object).to_numpy()
    return values.astype(object).to_numpy(dtype=object, na_value=None)


def _is_plain(dtype: object) -> bool:
    """Whether a pandas column of that type has no nulls, so that a NaN in it is a value."""
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def to_array(value: Any, row_shape: tuple[int, ...] = ()) -> Array:
    """An array of numbers or times, masked where `value` has None. Not yet cast.

    `row_shape` is needed only when no row is there to show it.
    """
    value = unwrap(value)
    if value is None:
        return np.ma.MaskedArray(False, mask=True)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value if is_masked(value) else np.asarray(value)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        rows = value.tolist() if isinstance(value, np.ndarray) else value
        if not len(rows):
            return np.empty((0, *row_shape), dtype=bool)
        types = set(map(type, rows))
        if any(t.__module__.startswith("torch") for t in types) or _nests_masks(rows, types):
            rows = [row if row is None else to_array(row) for row in rows]
            types = set(map(type, rows))
        if any(t.__name__ in _NULL_TYPES or issubclass(t, np.ma.MaskedArray) for t in types):
            return _with_nulls(rows, row_shape)
        value = rows
    try:
        array = np.asarray(value)
    except ValueError:
        raise SchemaError(
            "its rows differ in shape; give rows of one shape, or use a tensor with a ragged axis"
        ) from None
    if array.dtype.kind == "O" and array.ndim > 1 and any(map(is_missing, array.flat)):
        return _with_nulls(array.reshape(-1).tolist(), ()).reshape(array.shape)
    return _unrounded(array, value) if isinstance(value, list | tuple) and array.size else array


def _nests_masks(rows: Any, types: set[type]) -> bool:
    """Whether lists within `rows` hold masked values, whose masks NumPy would drop."""
    for _ in range(MAX_RANK):
        if not types or not types <= {list, tuple}:
            break
        rows = list(chain.from_iterable(rows))
        types = set(map(type, rows))
        if any(issubclass(t, np.ma.MaskedArray) for t in types):
            return True
    return False


def _unrounded(array: Array, rows: Any) -> Array:
    """`array`, which NumPy made of `rows`; or another, if finding one dtype changed a value."""
    if array.dtype.kind in "mM" and any(getattr(r, "dtype", None) != array.dtype for r in rows):
        # Times take the finest unit among them, even where that overflows.
        return np.stack([cast(to_array(row), array.dtype) for row in rows])
    if array.dtype not in (np.float64, np.complex128):
        return array
    # Large integers become floats beside floats, and beside integers of the other sign or size.
    large = np.abs(array) >= _EXACT_IN_FLOAT64
    if not large.any():
        return array
    cells = np.array(rows, dtype=object)
    if all(isinstance(cell, float | complex) for cell in cells[large]):
        return array
    if all(type(cell) is int and 0 <= cell < 2**64 for cell in cells.flat):
        return cells.astype(np.uint64)
    return cells


def _with_nulls(rows: Any, row_shape: tuple[int, ...]) -> Array:
    present = [i for i, row in enumerate(rows) if not is_missing(row)]
    found = to_array([rows[i].data if is_masked(rows[i]) else rows[i] for i in present], row_shape)
    array = np.ma.MaskedArray(np.zeros((len(rows), *found.shape[1:]), found.dtype), mask=True)
    array[present] = found
    for i in present:
        if is_masked(rows[i]):
            array[i] = rows[i]
    return array
