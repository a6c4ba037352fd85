"""A name for a view's selections. Saved loader states hold it, so it must never change."""

import operator
from hashlib import blake2b
from numbers import Complex, Real
from typing import Any

import numpy as np

from tensorwell._core.filters import Condition, Filter, Join, Not
from tensorwell._db.query.operand import Operand


def fingerprint_of(selectors: list[Any]) -> str:
    """Equal for equal selectors, in every process and with every NumPy."""
    return blake2b(_text(selectors).encode(), digest_size=8).hexdigest()


def _text(value: Any) -> str:
    match value:
        case list() | tuple():
            return f"({','.join(map(_text, value))})"
        case Filter():
            return _text(value._expression)
        case Condition():
            return _text([value.tensor, value.symbol, value.operand])
        case Join():
            return _text([value.symbol, value.terms])
        case Not():
            return _text(["~", value.term])
        case Operand():
            return value.uid
        case slice():
            return _text([value.start, value.stop, value.step])
        case np.ndarray() if value.dtype.kind == "O":
            return _text(value.tolist())
        case np.ndarray():
            return blake2b(value.tobytes()).hexdigest()
    return ascii(_plain(value))


def _plain(value: Any) -> object:
    """How NumPy's scalars print depends on its release and its print options."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(np.int64))  # It is in its tensor's unit by now.
    if isinstance(value, np.bool_):
        return int(value)
    if hasattr(value, "__index__"):
        return int(operator.index(value))
    if isinstance(value, Complex):
        return float(value) if isinstance(value, Real) else complex(value)
    return bytes(value) if isinstance(value, bytes) else str(value)
