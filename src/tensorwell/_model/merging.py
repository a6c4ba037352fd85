"""The one rule for the type that holds two others."""

import numpy as np

from tensorwell._model.field import Field, dtype_name
from tensorwell._util.arrays import DType


def wider_dtype(a: DType, b: DType) -> DType | None:
    """The dtype for the values of both, if there is one. `cast` refuses any that it would change.

    Integers stay integers: beside a signed type, uint64 gives int64, where NumPy would give floats.
    """
    if dtype_name(a) == dtype_name(b):
        return a
    a, b = (np.dtype(np.float32) if dtype.name == "bfloat16" else dtype for dtype in (a, b))
    kinds = {a.kind, b.kind}
    if not (kinds <= set("biufc") or kinds in ({"M"}, {"m"})):
        return None
    try:
        dtype = np.result_type(a, b)
    except (TypeError, OverflowError):  # Months and days, or years and attoseconds.
        return None
    return np.dtype(np.int64) if kinds <= set("biu") and dtype.kind == "f" else dtype


def merged(a: Field, b: Field, *, dtypes: bool = False, shapes: bool = False) -> Field | None:
    """The field for the rows of both, which is nullable or ragged if either is; or None.

    With `dtypes`, the dtypes may differ and are widened. With `shapes`, an axis of two fixed
    lengths becomes ragged.
    """
    dtype = wider_dtype(a.dtype, b.dtype) if dtypes or a.type_name == b.type_name else None
    if dtype is None or a.sparse != b.sparse or len(a.shape) != len(b.shape):
        return None
    pairs = list(zip(a.shape, b.shape, strict=True))
    if (a.sparse or not shapes) and any(x != y and None not in (x, y) for x, y in pairs):
        return None
    shape = [x if x == y else None for x, y in pairs]
    return Field(dtype, shape, sparse=a.sparse, nullable=a.nullable or b.nullable)
