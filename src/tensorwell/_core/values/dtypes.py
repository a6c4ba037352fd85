"""The element types that Tensorwell stores, and their names."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwell.errors import SchemaError

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]

# Both equal `object`. The metadata, which h5py also understands, tells them apart.
STRING: DType = np.dtype(object, metadata={"vlen": str})
BYTES: DType = np.dtype(object, metadata={"vlen": bytes})


def _element_type(dtype: DType) -> Any:
    return dtype.metadata.get("vlen") if dtype.metadata else None


def parse_dtype(spec: Any) -> DType:
    """The native-order dtype that `spec` names. Every form of text gives `STRING` or `BYTES`."""
    if isinstance(spec, str) and spec in ("string", "bytes"):
        return STRING if spec == "string" else BYTES
    if isinstance(spec, str) and spec == "bfloat16":
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    try:
        dtype: DType | None = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None:
        element = _element_type(dtype)
        if dtype.kind == "S" or element is bytes:
            return BYTES
        if dtype.kind in "UT" or element is str:
            return STRING
        if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
            raise SchemaError(f"The dtype {spec!r} has no unit; give one, as in '{dtype}[ns]'.")
        if dtype.name == "bfloat16":
            return dtype
        if dtype.kind in "biufcmM":
            return np.dtype(dtype.newbyteorder("=").str)
    raise SchemaError(
        f"The dtype {spec!r} is not supported; use bool, an int, uint, float or complex type, "
        "'bfloat16', datetime64 or timedelta64 with a unit, 'string' or 'bytes'."
    )


def dtype_name(dtype: DType) -> str:
    """The name that `parse_dtype` reads back. An object dtype of unknown contents is 'object'."""
    if dtype.kind != "O":
        return dtype.name
    return {str: "string", bytes: "bytes"}.get(_element_type(dtype), "object")


def check_portable(dtype: DType) -> None:
    """C's long double has 64, 80 or 128 bits by platform, and its bytes do not say which."""
    if dtype.itemsize > {"f": 8, "c": 16}.get(dtype.kind, dtype.itemsize):
        narrow = "float64" if dtype.kind == "f" else "complex128"
        raise SchemaError(
            f"{dtype} is a long double, which other kinds of machine would misread; use {narrow}"
        )


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
