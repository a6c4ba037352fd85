"""From values, nested lists and rows of one shape to one array, with no value changed.

Where no dtype holds them all, the array holds the values as objects, and a cast judges each.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.field import BYTES, STRING, is_float
from tensorwell._model.foreign import is_buffer, unwrap
from tensorwell._model.merging import wider_dtype
from tensorwell._util.arrays import Array, DType, is_masked
from tensorwell.errors import SchemaError

_EXACT_IN_FLOAT64 = 2**53
_BFLOAT16_DIGITS = 8
_MOST_AXES = 64
_BUFFERS = bytearray, memoryview


class UnevenRowsError(SchemaError):
    def __init__(
        self,
        message: str = "its rows differ in shape; give rows of one shape, or use a tensor with a "
        "ragged axis",
    ) -> None:
        super().__init__(message)


def as_cells(value: Any, dtype: DType | None = None, row_shape: tuple[int, ...] = ()) -> Array:
    """`value` as an array, not yet cast. A null is masked, or None among text and objects.

    `dtype` is what it is meant to become, and `row_shape` the shape of a row. They settle only what
    the value leaves open.
    """
    if type(value) is np.ndarray and value.dtype.kind not in "OT":
        return value
    return _cells(unwrap(value), dtype, row_shape, 0)


def _is_text(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind == "O"


def _cells(value: Any, dtype: DType | None, row_shape: tuple[int, ...], depth: int) -> Array:
    if isinstance(value, list | tuple):
        return _stacked(value, dtype, row_shape, depth)
    if not isinstance(value, np.ndarray):
        if (
            value is None
            or isinstance(value, str | bytes)
            or (_is_text(dtype) and isinstance(value, _BUFFERS))
        ):
            return _stacked([value], dtype, (), depth).reshape(())
        if isinstance(value, Sequence) and not is_buffer(value):  # A `Ragged`.
            return _stacked(list(value), dtype, row_shape, depth)
        try:
            value = np.asarray(value)
        except ValueError:
            raise UnevenRowsError from None
    if value.dtype.kind not in "OT" and not (_is_text(dtype) and is_masked(value)):
        return value if is_masked(value) else np.asarray(value)
    cells = plain_cells(value if value.dtype.kind in "OTSU" else value.astype(object))
    types = set(map(type, cells.flat))
    if types <= {str, bytes, NoneType} and (dtype is None or _is_text(dtype)):
        return cells
    flat = _stacked(list(cells.flat), dtype, row_shape[max(cells.ndim - 1, 0) :], depth)
    return flat.reshape((*cells.shape, *flat.shape[1:]))


def plain_cells(array: Array) -> Array:
    """The array in native byte order, with text as objects, and None where those are masked."""
    if array.dtype.kind in "SUT":
        array = array.astype(BYTES if array.dtype.kind == "S" else STRING)
    if array.dtype.kind == "O" and is_masked(array):
        return np.where(np.ma.getmaskarray(array), np.array(None), np.ma.getdata(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _stacked(
    rows: Sequence[Any], dtype: DType | None, row_shape: tuple[int, ...], depth: int
) -> Array:
    if depth > _MOST_AXES:
        raise SchemaError(f"its lists nest more than {_MOST_AXES} deep; flatten them")
    if not rows:
        return np.empty((0, *row_shape), dtype)
    types = set(map(type, rows))
    if not all(
        issubclass(t, int | float | complex | str | bytes | list | tuple | NoneType | np.generic)
        or t is np.ndarray
        for t in types
    ):
        rows = [
            bytes(r) if _is_text(dtype) and isinstance(r, _BUFFERS) else unwrap(r) for r in rows
        ]
        types = set(map(type, rows))
    if NoneType in types:
        present = [row for row in rows if row is not None]
        hint = np.dtype(object) if dtype is None and not present else dtype
        missing = np.fromiter((row is None for row in rows), bool, len(rows))
        others = _stacked(present, hint, row_shape, depth)
        if 0 in others.shape[1:]:
            raise UnevenRowsError(
                "a row is None, but rows of no cells cannot be null; give an empty row, or use a "
                "tensor with a ragged axis"
            )
        return with_nulls(others, missing, dtype)
    if any(issubclass(t, str | bytes) for t in types):
        # NumPy's own strings would drop trailing NULs, and turn numbers among them into text.
        cells = (
            [r[()] if type(r) is np.ndarray else r for r in rows] if np.ndarray in types else rows
        )
        return np.fromiter(cells, object, len(rows))
    if all(issubclass(t, int | float | complex | np.generic) for t in types):
        return _numbers(rows, types, dtype)
    if types <= {list, tuple}:
        if len(lengths := set(map(len, rows))) > 1:
            raise UnevenRowsError
        flat = _stacked(list(chain.from_iterable(rows)), dtype, row_shape[1:], depth + 1)
        return flat.reshape(len(rows), lengths.pop(), *flat.shape[1:])
    if (
        types == {np.ndarray}
        and len({row.dtype for row in rows}) == 1
        and rows[0].dtype.kind not in "OT"
    ):
        arrays = list(rows)
    else:
        arrays = unified([_row(row, dtype, row_shape[1:], depth + 1) for row in rows], dtype)
    if len({array.shape for array in arrays}) > 1:
        raise UnevenRowsError
    if any(map(is_masked, arrays)):
        stacked: Array = np.ma.stack(arrays)
        return plain_cells(stacked) if dtype is None or _is_text(dtype) else stacked
    return np.stack(arrays) if arrays[0].dtype.kind == "O" else np.array(arrays)


def _row(row: Any, dtype: DType | None, row_shape: tuple[int, ...], depth: int) -> Array:
    if isinstance(row, Sequence | np.ndarray):
        return _cells(row, dtype, row_shape, depth)
    try:
        return np.asarray(row)
    except ValueError:
        raise UnevenRowsError from None


def with_nulls(present: Array, missing: Array, dtype: DType | None = None) -> Array:
    """`present` in the rows that are not `missing`, and nulls in the others."""
    shape = (len(missing), *present.shape[1:])
    column: Array
    if present.dtype.kind in "OSUT" and (dtype is None or _is_text(dtype)):
        column, present = np.full(shape, None), plain_cells(present)
    else:
        column = np.ma.MaskedArray(np.zeros(shape, present.dtype), mask=True)
    column[~missing] = present
    return column


def _numbers(values: Sequence[Any], types: set[type], target: DType | None) -> Array:
    if len(types) == 1 and not types & {np.datetime64, np.timedelta64}:
        array = np.array(values)
        # NumPy makes floats of integers above 2**63 that stand beside smaller ones.
        if not (isinstance(values[0], int) and array.dtype.kind == "f"):
            return array
    elif types <= {bool, int, float}:
        array = np.array(values)
        if array.dtype.kind in "iu":
            return array
        if array.dtype.kind == "f":
            large = np.flatnonzero(np.abs(array) >= _first_inexact(target)).tolist()
            if not any(type(values[place]) is int for place in large):
                return array
    groups: dict[object, list[int]] = {}
    for place, value in enumerate(values):
        kind = value.dtype if isinstance(value, np.generic) else type(value)
        groups.setdefault((kind, isinstance(value, int) and value >= 2**63), []).append(place)
    parts = [np.array([values[place] for place in places]) for places in groups.values()]
    parts = unified(parts, target)
    array = np.empty(len(values), parts[0].dtype)
    for places, part in zip(groups.values(), parts, strict=True):
        array[places] = part
    return array


def _rounds(target: DType) -> bool:
    return target.kind == "c" or is_float(target)


def _first_inexact(target: DType | None) -> int:
    """Integers below this stay as they are in float64, and then in `target`."""
    if target is None or not _rounds(target):
        return _EXACT_IN_FLOAT64
    digits = _BFLOAT16_DIGITS if target.name == "bfloat16" else np.finfo(target).nmant + 1
    return min(1 << digits, _EXACT_IN_FLOAT64)


def unified(arrays: list[Array], target: DType | None = None) -> list[Array]:
    """The arrays in one dtype. One that is empty or all null has no say in it.

    A cast may round a float, so integers that `target` cannot hold are refused before they are one.
    """
    if len({array.dtype for array in arrays}) == 1:
        return arrays
    if target is not None and _rounds(target):
        for integers in (array for array in arrays if array.dtype.kind in "iu"):
            cast(integers, target)
    blank = list(map(_is_blank, arrays))
    telling = list(dict.fromkeys(a.dtype for a, b in zip(arrays, blank, strict=True) if not b))
    dtype: DType | None = telling[0] if telling else arrays[0].dtype
    for other in telling[1:]:
        dtype = None if dtype is None else wider_dtype(dtype, other)
    candidates = [] if dtype is None or dtype.kind in "OSUT" else [dtype]
    if np.dtype(np.uint64) in telling and all(each.kind in "biu" for each in telling):
        candidates.append(np.dtype(np.uint64))
    for candidate in candidates:
        with suppress(SchemaError):
            return [
                _blank_like(array, candidate) if is_blank else cast(array, candidate)
                for array, is_blank in zip(arrays, blank, strict=True)
            ]
    return list(map(_as_objects, arrays))


def _is_blank(array: Array) -> bool:
    if is_masked(array):
        return bool(np.ma.getmaskarray(array).all())
    return not array.size or (array.dtype.kind == "O" and all(c is None for c in array.flat))


def _blank_like(array: Array, dtype: DType) -> Array:
    zeros = np.zeros(array.shape, dtype)
    return np.ma.MaskedArray(zeros, mask=True) if array.size else zeros


def _as_objects(array: Array) -> Array:
    data = np.asarray(array)
    # A time would become a count of its unit.
    is_time = data.dtype.kind in "mM"
    cells = np.fromiter(data.flat, object).reshape(data.shape) if is_time else data.astype(object)
    return np.ma.MaskedArray(cells, np.ma.getmaskarray(array)) if is_masked(array) else cells
