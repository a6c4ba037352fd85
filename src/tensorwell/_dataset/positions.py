"""Rows, as users select them."""

import operator
from typing import Any

import numpy as np

from tensorwell._model.coerce import as_array
from tensorwell._model.filters import Filter
from tensorwell._util.arrays import Ints, is_masked
from tensorwell.errors import SchemaError


class _NotPositionsError(SchemaError, IndexError, TypeError):
    """NumPy raises IndexError for such a key, and lists TypeError."""


def as_position(selector: Any, length: int) -> int:
    try:
        row = None if isinstance(selector, bool) else operator.index(selector)
    except TypeError:
        row = None
    if row is None:
        raise _NotPositionsError(f"A row cannot be selected by {selector!r}; give an int.")
    if not -length <= row < length:
        raise _out_of_range(row, length)
    return row


def as_positions(selector: Any, length: int) -> Ints:
    """A slice, a mask, or positions that may count from the end, as a new array of positions."""
    if isinstance(selector, slice):
        return np.arange(*selector.indices(length), dtype=np.int64)
    if isinstance(selector, Filter):
        raise _NotPositionsError("A tensor filter gives no positions; pass it to filter instead.")
    rows = as_array(selector)
    if rows.ndim != 1 or (rows.dtype.kind not in "biu" and len(rows)):
        shown = repr(selector) if not rows.ndim else f"{rows.dtype} of the shape {rows.shape}"
        raise _NotPositionsError(
            f"Rows cannot be selected by {shown}; give a slice, a list of positions or a mask. "
            "To choose fields, use keep."
        )
    if rows.dtype.kind == "b":
        if len(rows) != length:
            raise _NotPositionsError(f"The mask has {len(rows)} entries, for {length} rows.")
        return np.flatnonzero(np.ma.filled(selector, False) if np.ma.isMA(selector) else rows)
    if is_masked(selector) and selector.mask.any():
        raise _NotPositionsError("One of the positions is null; drop it with compressed().")
    lowest, highest = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
    if lowest < -length or highest >= length:
        raise _out_of_range(highest if highest >= length else lowest, length)
    positions = rows.astype(np.int64)
    if lowest < 0:
        positions[positions < 0] += length
    return positions


def _out_of_range(position: int, length: int) -> IndexError:
    return IndexError(f"Row {position} is out of range for a dataset of {length} rows.")
