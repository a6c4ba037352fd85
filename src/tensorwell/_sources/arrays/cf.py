"""The CF conventions of NetCDF and Zarr: packed numbers, fill values, times and characters."""

import base64
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.field import STRING, Field
from tensorwell._model.kinds.base import Rows
from tensorwell._sources.arrays.dense import DenseArray
from tensorwell._sources.arrays.derived import Derived, masked
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray
from tensorwell._sources.base import STREAM_BYTES
from tensorwell._util.arrays import Array, DType
from tensorwell._util.extras import require
from tensorwell.errors import TensorwellError

_FILLS = "_FillValue", "missing_value"
_PACKING = "scale_factor", "add_offset"
_VALID = "valid_range", "valid_min", "valid_max"
# What NetCDF leaves in floats that were never written.
UNWRITTEN = 9.969209968386869e36
_NANOSECONDS = {
    spelling: 10**power * factor
    for spellings, power, factor in (
        ("nanoseconds nanosecond ns", 0, 1),
        ("microseconds microsecond microsec us", 3, 1),
        ("milliseconds millisecond millisec msec msecs ms", 6, 1),
        ("seconds second secs sec s", 9, 1),
        ("minutes minute mins min", 9, 60),
        ("hours hour hrs hr h", 9, 3600),
        ("days day d", 9, 86400),
        ("weeks week", 9, 7 * 86400),
    )
    for spelling in spellings.split()
}
_SINCE = re.compile(r"\s*(\w+)\s+since\s+(\S.*)", re.IGNORECASE)
_REAL_CALENDARS = "standard", "gregorian", "proleptic_gregorian", "julian"
_JULIAN_DAY_OF_1970 = 2440588
_NAT = np.iinfo(np.int64).min


def decoded(entries: Mapping[str, ArrayEntry], *, netcdf: bool) -> dict[str, ArrayEntry]:
    """The arrays, by path, with the values that their attributes mean."""
    arrays = {path: entry for path, entry in entries.items() if isinstance(entry, StoredArray)}
    for path, array in arrays.items():  # The bounds of a time have its units.
        bounds = arrays.get(posixpath.join(posixpath.dirname(path), str(array.attrs.get("bounds"))))
        if bounds and _SINCE.match(str(array.attrs.get("units"))):
            own = {key: array.attrs[key] for key in ("units", "calendar") if key in array.attrs}
            bounds.attrs = own | bounds.attrs
    numbered = {
        dim for array in arrays.values() if not array.characters for dim in array.dims or ()
    }
    found = dict(entries)
    for path, array in arrays.items():
        try:
            if array.characters and array.dims and array.dims[-1] not in numbered:
                found[path] = _strings(array)
            elif array.field.dtype.kind in "iuf" and array.field.row_bytes is not None:
                found[path] = array if array.field.nullable else _numbers(array, netcdf)
        except TensorwellError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            found[path] = (
                f"The array {path!r} of {array.path!r} cannot be read as its attributes say "
                f"({error}); give decode=False for the raw numbers, or leave it out with fields=."
            )
    return found


def _strings(array: StoredArray) -> StoredArray:
    encoding = str(array.attrs.pop("_Encoding", "utf-8"))

    def joined(cells: Array) -> Array:
        letters = np.ascontiguousarray(cells.astype("S1"))
        words = letters.view(f"S{letters.shape[-1]}")[..., 0]
        return np.strings.decode(words, encoding).astype(STRING)

    assert array.dims is not None
    if len(array.dims) == 1:
        text = joined(array.slab()[None]).reshape(())
        strings: StoredArray = DenseArray(array.path, lambda: text, (), STRING)
    else:
        strings = Derived(Field(STRING, array.field.shape[:-1]), joined, array)
    strings.dims, strings.attrs = array.dims[:-1], array.attrs
    return strings


def _numbers(array: StoredArray, netcdf: bool) -> StoredArray:
    attrs, stored = dict(array.attrs), array.field.dtype
    sign = {"true": "u", "false": "i"}.get(str(attrs.pop("_Unsigned", "")).lower(), stored.kind)
    plain = np.dtype(f"{sign}{stored.itemsize}") if stored.kind != "f" else stored
    fills = _fills(attrs, stored, netcdf)
    scale, offset = (np.ravel(attrs.pop(key))[0] if key in attrs else None for key in _PACKING)
    since = _SINCE.match(str(attrs.get("units")))
    declared = str(attrs.get("dtype"))
    is_packed = scale is not None or offset is not None

    def missing(cells: Array) -> Array:
        return np.isin(cells, fills)

    def unpacked(cells: Array, dtype: DType) -> Array:
        gaps = missing(cells)
        values = (
            cast(np.where(gaps, stored.type(0), cells).view(plain), dtype)
            if plain.itemsize == 8
            else cells.view(plain).astype(dtype)
        )
        if scale is not None:
            values *= scale
        if offset is not None:
            values += offset
        values[gaps] = np.nan
        return values

    def counts(cells: Array) -> tuple[Array, Array]:
        values = unpacked(cells, np.dtype("f8")) if is_packed else cells.view(plain)
        gaps = missing(cells) | ~np.isfinite(values) | (values == np.int64(_NAT))
        return np.where(gaps, values.dtype.type(0), values), gaps

    function: Callable[[Array], Rows]
    field, fill = array.field, attrs.get("_FillValue")
    if since or (declared.startswith("timedelta64") and attrs.get("units") in _NANOSECONDS):
        dtype, function = _times(array, counts, attrs, since)
        field = replace(field, dtype=dtype)
    elif declared == "bool":
        field, function = replace(field, dtype=np.dtype(bool)), lambda cells: cells != 0
    elif not is_packed and not len(fills):
        field, function = replace(field, dtype=plain), lambda cells: cells.view(plain)
    elif not is_packed and plain.kind != "f" and not field.shape:
        field = Field(plain, nullable=True)
        function = lambda cells: masked(cells.view(plain), missing(cells))  # noqa: E731
    else:
        field = replace(field, dtype=_float_for(plain, scale, offset))
        function = partial(unpacked, dtype=field.dtype)
    used = (*_FILLS, *(_VALID if is_packed else ()), *["dtype"] * (field.dtype.kind in "bm"))
    attrs = {key: value for key, value in attrs.items() if key not in used}
    if field.nullable and fill is not None and plain == stored:
        attrs["_FillValue"] = int(fills[0])  # An export gives the nulls this value again.
    is_as_stored = field == array.field and not is_packed and not len(fills)
    result = array if is_as_stored else Derived(field, function, array)
    result.attrs = attrs
    return result


def _fills(attrs: Mapping[str, Any], dtype: DType, netcdf: bool) -> Array:
    given = [attrs[key] for key in _FILLS if attrs.get(key) is not None]
    if netcdf and "_FillValue" not in attrs and dtype.kind == "f":
        given.append(UNWRITTEN)
    values = [
        value for each in given for value in np.ravel(_number(each)).tolist() if value == value
    ]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(values, np.float64).astype(dtype)
    # An unsigned fill may be spelled with a sign, and the other way round.
    span = 256**dtype.itemsize
    whole = [int(value) % span for value in values if -span // 2 <= value < span and not value % 1]
    return np.array(whole, f"u{dtype.itemsize}").view(dtype)


def _number(value: Any) -> Any:
    """xarray spells a float in Zarr 3 as base64."""
    if not isinstance(value, str):
        return value
    return np.frombuffer(base64.b64decode(value), "<f8") if value.endswith("=") else float(value)


def _float_for(plain: DType, scale: Any, offset: Any) -> DType:
    """As CF has it, the type of the packing; but never one that would round the stored numbers."""
    packing = [np.asarray(value).dtype for value in (scale, offset) if value is not None]
    return np.result_type(np.float32, plain, *packing)


def _times(
    array: StoredArray,
    counts: Callable[[Array], tuple[Array, Array]],
    attrs: dict[str, Any],
    since: re.Match[str] | None,
) -> tuple[DType, Callable[[Array], Array]]:
    """The dtype, which has nanoseconds if those reach, and the way to it."""
    units, calendar = str(attrs.pop("units")), str(attrs.pop("calendar", "standard")).lower()
    if since and calendar not in _REAL_CALENDARS:
        attrs["source_calendar"] = calendar
        dates = partial(_model_dates, counts, units, calendar)
        years = [
            dates(slab).astype("M8[Y]").astype(int) for slab in array.pieces(_rows_at_once(array))
        ]
        fits = all(((abs(each) < 290) | (each == _NAT)).all() for each in years)
        dtype = np.dtype("M8[ns]" if fits else "M8[us]")
        return dtype, lambda cells: dates(cells).astype(dtype)
    if (step := _NANOSECONDS.get(since[1].lower() if since else units)) is None:
        raise ValueError(f"the unit of {units!r} has no fixed length")
    origin = _origin(since[2], calendar) if since else 0
    ends = [
        int(end) * step + origin
        for values, gaps in map(counts, array.pieces(_rows_at_once(array)))
        if not gaps.all()
        for end in (values[~gaps].min() - np.float64(1), values[~gaps].max() + np.float64(1))
    ]
    reach = max(map(abs, ends), default=0)
    tick = 1 if reach < 2**63 else 1000
    if reach >= tick * 2**63 or step % tick or origin % tick:
        raise ValueError(f"its times in {units!r} lie beyond what datetime64 holds")
    dtype = np.dtype(f"{'M' if since else 'm'}8[{'ns' if tick == 1 else 'us'}]")

    def times(cells: Array) -> Array:
        values, gaps = counts(cells)
        whole = np.floor(values.astype(np.float64)) if values.dtype.kind == "f" else values
        # The terms may wrap round where the origin is far away. Their sum is in range.
        ticks = whole.astype(np.int64) * (step // tick) + np.int64(
            (origin // tick + 2**63) % 2**64 - 2**63
        )
        if values.dtype.kind == "f":  # To the digits that a float64 of that size has.
            grain = 10.0 ** np.ceil(
                np.log10(np.maximum(np.spacing(abs(whole) + 1) * step / tick, 1))
            )
            ticks += (np.rint((values - whole) * (step // tick) / grain) * grain).astype(np.int64)
        return np.where(gaps, _NAT, ticks).view(dtype)

    return dtype, times


def _rows_at_once(array: StoredArray) -> int:
    return max(1, STREAM_BYTES // 8 // array.row_bytes)


def _cftime() -> Any:
    return require("cftime", "netcdf", "A time in CF's units")


def _origin(text: str, calendar: str) -> int:
    """In nanoseconds from 1970, UTC."""
    fraction = re.search(r"(?<=:\d\d)\.(\d+)", text)
    whole = text.replace(fraction[0], "") if fraction else text
    whole += "-01" * (2 - whole.count("-")) if re.fullmatch(r"\d+(-\d+)?", whole) else ""
    date = _cftime().num2date(0, f"seconds since {whole}", calendar)
    seconds = (date.toordinal() - _JULIAN_DAY_OF_1970) * 86400
    seconds += date.hour * 3600 + date.minute * 60 + date.second
    return int(seconds) * 10**9 + int((fraction[1] if fraction else "").ljust(9, "0")[:9])


def _model_dates(
    counts: Callable[[Array], tuple[Array, Array]], units: str, calendar: str, cells: Array
) -> Array:
    """The real dates that are written as a climate model's are."""
    values, gaps = counts(cells)
    dates = _cftime().num2date(values[~gaps], units, calendar)
    times = np.full(values.shape, "NaT", "M8[us]")
    try:
        times[~gaps] = np.array([date.isoformat() for date in dates], "M8[us]")
    except ValueError:
        raise ValueError(f"its calendar, {calendar}, has dates that the real one lacks") from None
    return times
