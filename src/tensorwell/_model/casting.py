"""The one cast, which changes no value."""

import datetime
import re
from typing import Any, NoReturn

import numpy as np

from tensorwell._model.field import is_float
from tensorwell._util.arrays import Array, DType, is_masked
from tensorwell.errors import SchemaError

# NumPy takes whatever follows this for a time zone, which it drops with no more than a warning.
_TIME_OF_DAY = re.compile(r"\d[T ]\d\d(:\d\d(:\d\d(\.\d{0,18})?)?)?", re.ASCII)
# Microseconds reach every year of four digits.
_NEAR_TIME = re.compile(r"\d{4}-[^.]*(\.\d{0,6})?", re.ASCII)
_LEADING_NUMBER = re.compile(r"\s*[-+]?\d+", re.ASCII)
_MICROSECONDS_IN = {"us": 1, "ms": 10**3, "s": 10**6}


def cast(array: Array, dtype: DType) -> Array:
    """`array` as `dtype`. Only rounding from one float type to another may change a value."""
    source = array.dtype
    if source == dtype:
        return array
    if is_masked(array):  # What lies under a mask is no value.
        missing, cells = np.ma.getmaskarray(array), np.zeros(array.shape, dtype)
        cells[~missing] = cast(np.asarray(array)[~missing], dtype)
        return np.ma.MaskedArray(cells, missing)
    if not array.size:
        return np.empty(array.shape, dtype=dtype)
    if dtype.kind in "mM":
        return _to_time(array, dtype)
    if source.kind == "O":
        return _from_objects(array, dtype)
    if source.kind not in "biuc" and not is_float(source):
        _refuse(array, np.ones(array.shape, bool), dtype, "convert it to a number first")
    if source.kind == "c" and dtype.kind != "c":
        _refuse_any(array, array.imag != 0, dtype, "take its real part, or use a complex dtype")
        return cast(array.real, dtype)
    if source.name == "bfloat16":
        return cast(array.astype(np.float32), dtype)
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            _refuse_any(array, _outside(array, dtype), dtype)
            result = array.astype(dtype)
            if source.kind == "f":
                _refuse_any(array, result != array, dtype, "round it first, or use a float dtype")
            return result
        result = array.astype(dtype)
        if source.kind in "iu":
            back = result.real.astype(np.longdouble if result.real.itemsize > 8 else np.float64)
            changed = _outside(back, source) | (back.astype(source) != array)
            _refuse_any(array, changed, dtype, "convert it to a float first to accept rounding")
        elif source.kind != "b" and not np.isfinite(result).all():
            _refuse_any(array, np.isfinite(array) & ~np.isfinite(result), dtype)
    return result


def cast_text(cells: Array, dtype: DType) -> Array:
    """Objects as objects, or as NumPy's own strings, which would cut them or spell out numbers."""
    if dtype.kind == "O":
        return cells.astype(dtype, copy=False)
    text = bytes if dtype.kind == "S" else str
    keeps_nulls = getattr(dtype, "na_object", "") is None
    fitting = [isinstance(cell, text) or (keeps_nulls and cell is None) for cell in cells.flat]
    _refuse_any(cells, ~np.array(fitting, bool), dtype, f"convert it to {text.__name__} first")
    result = cells.astype(dtype)
    _refuse_any(cells, result.astype(object) != cells, dtype, "give dtype=object")
    return result


def _outside(array: Array, dtype: DType) -> Any:
    if np.can_cast(array.dtype, dtype):
        return np.False_
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype.kind == "f":
        # One above the greatest is a power of two, which a float holds exactly.
        return ~((array >= np.float64(low)) & (array < np.float64(high + 1)))
    if low <= int(array.min()) and int(array.max()) <= high:
        return np.False_
    return (array < low) | (array > high)


def _from_objects(array: Array, dtype: DType) -> Array:
    result = np.empty(array.shape, dtype=dtype)
    for index, cell in np.ndenumerate(array):
        single = np.asarray(cell)
        if isinstance(cell, int) and single.dtype.kind == "O" and abs(cell) < 2**1023:
            single = np.asarray(float(cell)) if float(cell) == cell else single
        if single.dtype.kind == "O" or single.ndim:
            _refuse(
                np.array([repr(cell)[:80]], object), np.ones(1, bool), dtype, "convert it first"
            )
        result[index] = cast(single, dtype)
    return result


def _to_time(array: Array, dtype: DType) -> Array:
    everything = np.ones(array.shape, dtype=bool)
    remedy = "give datetime64 or timedelta64 values that fit the unit"
    if array.dtype.kind in "OU":
        result = np.empty(array.shape, dtype=dtype)
        for index, cell in np.ndenumerate(array):
            result[index] = cast(np.asarray(time_scalar(cell, dtype)), dtype)
        return result
    if array.dtype.kind != dtype.kind:
        _refuse(array, everything, dtype, remedy)
    try:
        result = array.astype(dtype, casting="same_kind")
        changed = result.astype(array.dtype).astype(np.int64) != array.astype(np.int64)
    except (TypeError, OverflowError):
        _refuse(array, everything, dtype, remedy)
    _refuse_any(array, changed, dtype, "round it first, or use a unit that holds it")
    return result


def time_scalar(value: Any, dtype: DType) -> Any:
    """A Python, pandas or ISO 8601 time as a NumPy scalar, in a unit that loses nothing."""
    if getattr(value, "tzinfo", None) is not None:
        refuse_time_zone(value)
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    clock = _TIME_OF_DAY.search(value) if isinstance(value, str) else None
    if rest := value[clock.end() :] if clock else "":
        if rest.lstrip().startswith(("Z", "+", "-", "UTC", "GMT")):
            refuse_time_zone(value)
    elif isinstance(value, str | datetime.date | datetime.timedelta):
        try:
            return _exact_time(value, dtype)
        except OverflowError:
            problem = f"{dtype} cannot hold the value {value!s:.80}"
            raise SchemaError(
                f"{problem}; round it first, as no unit is that fine and reaches that far"
            )._about(problem=problem) from None
        except ValueError:
            pass
    raise SchemaError(f"{value!r:.80} is not a {dtype} value; give a time, or ISO 8601 text")


def _exact_time(value: str | datetime.date | datetime.timedelta, dtype: DType) -> Any:
    """Raises OverflowError where NumPy, which picks a unit by precision alone, would wrap round."""
    if isinstance(value, datetime.timedelta) and dtype.kind == "m":
        microseconds = value // datetime.timedelta.resolution
        for unit, size in _MICROSECONDS_IN.items():
            if not microseconds % size and abs(count := microseconds // size) < 2**63:
                return np.int64(count).view(f"m8[{unit}]")
        raise OverflowError
    if not isinstance(value, str) or _NEAR_TIME.fullmatch(value):
        return dtype.type(value)
    if not (leading := _LEADING_NUMBER.match(value)):
        return dtype.type(value)
    dtype.type(value)  # It refuses what is no time, before that is taken apart.
    whole, _, fraction = value.partition(".")
    coarse = dtype.type(whole)
    found = coarse if dtype.kind == "m" else coarse.astype("M8[Y]")
    if int(found.astype(np.int64)) + (1970 if dtype.kind == "M" else 0) != int(leading[0]):
        raise OverflowError
    if not (fraction := fraction.rstrip("0")):
        return coarse
    moment, per_second = dtype.type(f"{whole}.{fraction}"), 1000 ** -(-len(fraction) // 3)
    if np.isnat(moment) or int(moment.astype(np.int64)) // per_second != coarse.astype(np.int64):
        raise OverflowError
    return moment


def refuse_time_zone(value: object) -> NoReturn:
    raise SchemaError(
        f"{value!s:.80} has a time zone, which datetime64 cannot keep; convert to UTC and drop the "
        "zone, as pandas does with tz_convert(None)"
    )


def _refuse_any(
    array: Array, wrong: Any, dtype: DType, remedy: str = "correct it, or use a wider dtype"
) -> None:
    if wrong.any():
        _refuse(array, wrong, dtype, remedy)


def _refuse(array: Array, wrong: Array, dtype: DType, remedy: str) -> NoReturn:
    value = array.flat[int(np.argmax(wrong))]
    shown = repr(str(value)) if isinstance(value, str) and array.dtype.kind != "O" else str(value)
    problem = f"{dtype} cannot hold the value {shown:.80} ({array.dtype})"
    raise SchemaError(f"{problem}; {remedy}")._about(problem=problem)
