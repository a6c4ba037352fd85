"""Stored values as JSON, and as short text."""

import base64
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

NULL = "null"
_MOST_ITEMS, _MOST_LETTERS = 6, 48


def rows_of(column: Any) -> list[Any]:
    """Each row of a column as a scalar or an array, or None if it is missing."""
    if hasattr(column, "toarray"):
        return list(column.toarray())
    if isinstance(column, np.ma.MaskedArray):
        masks = np.ma.getmaskarray(column)
        return [None if m.size and m.all() else r for r, m in zip(column, masks, strict=True)]
    return list(column)


def jsonable(value: Any) -> Any:
    """JSON has no NaN, bytes, times or complex numbers: they become text, base64 text and pairs."""
    if value is np.ma.masked:
        return None
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biu":
            return value.tolist()
        return [jsonable(item) for item in value] if value.ndim else jsonable(value[()])
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, complex):
        return jsonable([value.real, value.imag])
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime) else value


def brief(value: Any) -> str:
    """One row or attribute, in a few dozen characters."""
    if value is None or value is np.ma.masked:
        return NULL
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return brief(value[()])
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return f"<{' x '.join(map(str, value.shape))}>"
    if isinstance(value, np.ndarray | list | tuple):
        items = ", ".join(_item(item) for item in value[:_MOST_ITEMS])
        if len(value) <= _MOST_ITEMS and len(items) < _MOST_LETTERS:
            return f"[{items}]"
        start, comma, _ = f"{items}, "[: _MOST_LETTERS - 12].rpartition(", ")
        return f"[{start}{comma}... {len(value):,} in all]"
    text = repr(bytes(value[:_MOST_LETTERS])) if isinstance(value, bytes) else str(value)
    return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 3] + "..."


def _item(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else brief(value)
