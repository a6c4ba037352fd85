"""From what users write between brackets to positions along one axis."""

import operator
from typing import Any, TypeAlias

import numpy as np

from tensorwell._model.filters import Filter
from tensorwell._model.foreign import unwrap
from tensorwell._util.arrays import Array, Ints, is_masked
from tensorwell.errors import SchemaError

Positions: TypeAlias = range | Ints
"""A range always has the step 1."""
Selector: TypeAlias = int | slice | Array | Filter
ALL = slice(None)


class BadIndexError(SchemaError, IndexError, TypeError):
    """An index of the wrong form. NumPy and Python each raise another class for it."""


def as_selector(value: Any) -> Selector:
    if isinstance(value, slice | Filter) or type(value) is int:
        return value
    if isinstance(value, range) and min(value.start, value.stop) >= 0:
        return np.arange(value.start, value.stop, value.step)
    value = unwrap(value)
    try:
        array = np.asarray(value.filled(False) if _is_masked_mask(value) else value)
    except ValueError:
        array = np.array(None)
    if not array.size and not isinstance(value, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind in "iu" and not np.ma.is_masked(value):
        if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
            raise IndexError(f"Position {array.max()} is out of range.")
        return array.astype(np.int64, copy=False) if array.ndim else int(array)
    if array.dtype.kind == "b" and array.ndim == 1:
        return array
    if array.dtype.kind in "iu":
        raise BadIndexError("One of the positions is null; drop it with compressed().")
    raise BadIndexError(
        f"{value!r:.80} cannot select positions; use an int, a slice, a list of ints, "
        "a boolean mask of one axis, or a filter."
    )


def is_all(selector: Any) -> bool:
    return isinstance(selector, slice) and selector == ALL


def _is_masked_mask(value: Any) -> bool:
    return is_masked(value) and value.dtype.kind == "b"


def depends_on_length(selector: int | slice | Array, length: int) -> bool:
    """Whether the selector would mean other positions if the axis were longer."""
    if isinstance(selector, int):
        return not 0 <= selector < length
    if isinstance(selector, slice):
        backwards = (selector.step or 1) < 0
        near, far = (
            (selector.stop, selector.start) if backwards else (selector.start, selector.stop)
        )
        return far is None or not 0 <= far <= length - backwards or (near or 0) < 0
    if selector.dtype.kind == "b":
        return True
    return bool(selector.size) and not 0 <= selector.min() <= selector.max() < length


def positions_of(selector: int | slice | Array, length: int, axis: str) -> Positions:
    """`axis` names the axis in errors."""
    if isinstance(selector, slice):
        try:
            start, stop, step = selector.indices(length)
        except (TypeError, ValueError) as error:
            raise BadIndexError(f"{selector} cannot select from {axis}: {error}.") from None
        return range(start, max(start, stop)) if step == 1 else np.arange(start, stop, step)
    if isinstance(selector, int):
        _check_range(selector, length, axis)
        return range(selector % length, selector % length + 1)
    if selector.dtype.kind == "b":
        if len(selector) != length:
            raise BadIndexError(
                f"A mask of {len(selector)} values cannot select from {axis}, whose length is "
                f"{length}; give one value per position."
            )
        return np.flatnonzero(selector)
    positions = selector.flatten()
    if len(positions):
        lowest = operator.index(positions.min())
        _check_range(lowest, length, axis)
        _check_range(operator.index(positions.max()), length, axis)
        if lowest < 0:
            positions[positions < 0] += length
    return positions


def _check_range(position: int, length: int, axis: str) -> None:
    if not -length <= position < length:
        raise IndexError(
            f"Position {position} is out of range for {axis}, whose length is {length}."
        )


def as_ints(positions: Positions) -> Ints:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def compose(outer: Positions | None, inner: Positions) -> Positions:
    """`outer[inner]`, where None stands for every position."""
    if outer is None:
        return inner
    if isinstance(inner, range):
        return outer[inner.start : inner.stop]
    return inner + outer.start if isinstance(outer, range) else outer.take(inner)


def rows_selected(selector: Any, length: int) -> Ints:
    """For a dataset: a slice, a mask or a list of positions, as a new array of positions."""
    if isinstance(selector, Filter):
        raise BadIndexError("A tensor filter gives no positions; pass it to filter instead.")
    if type(selector) is np.ndarray and selector.shape == (0,) and selector.dtype.kind != "b":
        selector = []
    try:
        rows = as_selector(selector)
    except BadIndexError as error:
        raise BadIndexError(f"{error} To choose fields, use keep.") from None
    if not isinstance(rows, slice) and (not isinstance(rows, np.ndarray) or rows.ndim != 1):
        raise BadIndexError(
            f"Rows cannot be selected by {selector!r:.80}; give a slice, a list of positions or "
            "a mask."
        )
    return as_ints(positions_of(rows, length, "the dataset's rows"))


def row_selected(selector: Any, length: int) -> int:
    row = None if isinstance(selector, bool) else as_selector(selector)
    if not isinstance(row, int):
        raise BadIndexError(f"A row cannot be selected by {selector!r:.80}; give an int.")
    _check_range(row, length, "the dataset's rows")
    return row
