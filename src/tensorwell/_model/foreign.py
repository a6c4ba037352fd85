"""Other libraries' containers as arrays and lists, with no value changed."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tensorwell._model.casting import refuse_time_zone
from tensorwell._model.field import dtype_name, parse_dtype
from tensorwell._util.arrays import Array, is_instance, is_sparse
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

_IN_MEMORY_LIBRARIES = ("jax", "jaxlib", "pandas", "polars", "pyarrow", "tensorflow", "torch")
_PLAIN_TYPES = {bool, int, float, str, list, tuple, np.ndarray}
_ARRAY_MEMBERS = ("__array__", "__array_interface__", "__array_struct__", "dtype")

NULL_TYPES = ("NoneType", "NAType", "MaskedConstant")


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


def as_array(value: Any) -> Array:
    """`value` as NumPy sees it, without a copy where it is in memory."""
    if is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.dtype == torch.bfloat16:
            value = value.detach().view(torch.int16).numpy(force=True).view(parse_dtype("bfloat16"))
        else:
            value = value.numpy(force=True)
    return np.asarray(value)


def unwrap(value: Any) -> Any:
    """Other libraries' containers as arrays or lists, with their nulls and integers intact."""
    if type(value) in _PLAIN_TYPES:
        return value
    library = _library(value)
    if library == "torch" and hasattr(value, "detach"):
        return as_array(value.to_dense())
    if library == "pyarrow" and hasattr(value, "null_count"):
        return _from_arrow(value)
    is_table = library == "pyarrow" and hasattr(value, "columns") and len(value)
    if is_table and not _is_one_grid(value):
        return list(zip(*map(_from_arrow, value.columns), strict=True))
    if library == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "ndim"):
        return _from_pandas(value)
    if library == "polars" and hasattr(value, "to_list") and value.null_count():
        return value.to_list()
    if library == "h5py" and getattr(value, "shape", None) == ():
        with decoding_text():
            return (value.asstr("utf-8") if dtype_name(value.dtype) == "string" else value)[()]
    if is_sparse(value):
        return value.toarray()
    if is_lazy(value):
        return value[(slice(None),) * len(value.shape)]
    if isinstance(value, range) and max(map(abs, (value.start, value.stop, value.step))) < 2**52:
        return np.arange(value.start, value.stop, value.step, dtype=np.int64)
    if _is_untyped_sequence(value):
        with suppress(KeyError):  # It is indexed by name, and so is a single value.
            return list(value)
    return None if is_missing(value) else value


def _is_untyped_sequence(value: object) -> bool:
    """Whether NumPy would go through its items, and force them into a dtype of its own choice."""
    kind = type(value)
    return (
        hasattr(kind, "__len__")
        and hasattr(kind, "__getitem__")
        and not isinstance(value, list | tuple | str | Mapping)
        and not any(hasattr(value, member) for member in _ARRAY_MEMBERS)
        and not is_buffer(value)
    )


def is_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def is_missing(cell: object) -> bool:
    """Whether it is None, or what NumPy or pandas put in its place."""
    return type(cell).__name__ in NULL_TYPES


def _from_arrow(column: Any) -> Any:
    # An encoded array does not count the nulls among its distinct values.
    if is_instance(column.type, "pyarrow", "RunEndEncodedType"):
        compute = require("pyarrow.compute", "parquet", "Arrow data")
        return _from_arrow(compute.run_end_decode(column))
    if is_instance(column.type, "pyarrow", "DictionaryType"):
        chunks = [chunk.dictionary_decode() for chunk in getattr(column, "chunks", [column])]
        return _from_arrow(sys.modules["pyarrow"].chunked_array(chunks, column.type.value_type))
    if getattr(column.type, "tz", None):
        refuse_time_zone(column.type)
    if column.null_count and not hasattr(column.type, "unit"):
        return column.to_pylist()
    flat = column.to_numpy(zero_copy_only=False)
    if flat.dtype.kind == "O":
        return column.to_pylist()
    return np.ma.MaskedArray(flat, np.isnat(flat)) if column.null_count else flat


def _is_one_grid(table: Any) -> bool:
    """Whether NumPy's form of an Arrow table is exact: its columns are numbers of one type."""
    kinds = set(table.schema.types)
    is_plain = len(kinds) == 1 and sys.modules["pyarrow"].types.is_primitive(kinds.pop())
    return is_plain and not any(column.null_count for column in table.columns)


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
