"""Arrays of NumPy and other libraries, known without importing those."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwell._util.extras import require

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` for classes of an optional package, without importing it."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in names)


def scipy_sparse() -> Any:
    return require("scipy.sparse", "sparse", "A sparse tensor")


def is_sparse(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def is_masked(value: object) -> bool:
    # numpy.ma is slow to import, and nothing can be masked until someone has.
    return type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)


def as_bytes(array: Array) -> Array:
    """The bytes in C order: a view where the array is contiguous, and otherwise a copy."""
    return array.ravel().view(np.uint8)
