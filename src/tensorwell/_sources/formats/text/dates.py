"""Dates and times. Cells of one shape have their fields in the same places, so NumPy reads them."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorwell._util.arrays import Array, Ints
from tensorwell._util.ranges import offsets_of

UNITS = ("D", "s", "ms", "us", "ns")
FIRST_SHORT_YEAR = 1969

_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
_MONTH_NUMBERS = {
    name[:length].encode(): number
    for names in _MONTHS
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, len(name))
    if name[:length] != "jui"
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_NAME = r"(?P<name>[a-z\x80-\xff]{3,10})\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:T|,? +| at )(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    "(?:(?: |\u202f)?(?P<half>[ap])[.]?m[.]?)?"
    r"(?P<zone> ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?))?"
)
_PATTERNS = [
    re.compile(f" *{date}{_TIME} *".encode(), re.IGNORECASE)
    for date in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        "(?P<year>\\d{4})(?:\u5e74|\ub144 ?)(?P<month>\\d\\d?)(?:\u6708|\uc6d4 ?)"
        "(?P<day>\\d\\d?)(?:\u65e5|\uc77c)",
        # Without the lookahead, the version 1.2.10 would be a date.
        rf"(?!(?:\d\.\d+|\d+\.\d)\.\d\d$)(?P<one>\d\d?)(?P<mark>[-/.])(?P<two>\d\d?)(?P=mark){_YEAR}",
        rf"{_WEEKDAY}{_DAY}\.?(?: de |[- /]?){_NAME},?(?: de |[- /]?){_YEAR}",
        rf"{_WEEKDAY}{_NAME}[- ]{_DAY},?[- ]{_YEAR}",
        rf"(?P<year>\d{{4}})[- /]{_NAME}[- /]{_DAY}",
    )
]
ISO_8601 = re.compile(rb"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d(:?\d\d)?)?)?")
_COMPACT = re.compile(rb"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)")
_SERIAL = re.compile(rb"\d{5}(?P<serial_time>[.,]\d+)?")
_SERIAL_OF_1970 = 25569
_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_DAY_SECONDS = 86_400


class DateForm(NamedTuple):
    """What the spelling of a date says, whatever its digits."""

    unit: str
    zoned: bool = False
    #: Day and month are both numbers, and the year is not plainly first.
    any_order: bool = False
    dotted: bool = False
    short_year: bool = False
    iso: bool = False


@lru_cache(maxsize=4096)
def _match(shape: bytes) -> re.Match[bytes] | None:
    for pattern in _PATTERNS:
        if found := pattern.fullmatch(shape):
            name = found.groupdict().get("name")
            return found if name is None or name.lower() in _MONTH_NUMBERS else None
    return _COMPACT.fullmatch(shape) or _SERIAL.fullmatch(shape)


def date_form(shape: bytes, *, bare: bool = False) -> DateForm | None:
    """With `bare`, 20240131 and a spreadsheet's serial number 45322 are dates too."""
    found = _match(shape)
    if found is None or (found.re in (_COMPACT, _SERIAL) and not bare):
        return None
    parts = {name: text for name, text in found.groupdict().items() if text}
    has_time = "hour" in parts or "serial_time" in parts
    return DateForm(
        unit=UNITS[has_time + (len(parts.get("fraction", b"")) + 2) // 3],
        zoned=bool(parts.get("zone", b"").strip()),
        any_order="one" in parts,
        dotted=parts.get("mark") == b".",
        short_year=len(parts.get("year", b"")) == 2,
        iso=ISO_8601.fullmatch(shape) is not None,
    )


def parse_dates(
    cells: list[bytes], order: str, unit: str, first_year: int = FIRST_SHORT_YEAR
) -> tuple[Array, Array]:
    """Cells that have a `date_form`, as UTC in `unit`; and which of them are real dates."""
    joined = b"\n".join(cells)
    digits = np.frombuffer(joined, np.uint8)
    starts = offsets_of(np.fromiter(map(len, cells), np.int64, len(cells)) + 1)[:-1]
    shapes = joined.translate(_NINES)
    first = shapes[: len(cells[0])] if cells else b""
    groups: dict[bytes, Array | slice]
    if shapes + b"\n" == (first + b"\n") * len(cells):
        groups = {first: slice(None)}
    else:
        each = shapes.split(b"\n") if cells else []
        ids = {shape: number for number, shape in enumerate(set(each))}
        owners = np.fromiter(map(ids.__getitem__, each), np.int64, len(each))
        groups = {shape: np.flatnonzero(owners == number) for shape, number in ids.items()}
    seconds, nanoseconds = np.zeros((2, len(cells)), np.int64)
    real = np.zeros(len(cells), bool)
    for shape, rows in groups.items():
        found = _match(shape)
        assert found is not None
        if found.re is _SERIAL:
            words = [cells[row].replace(b",", b".") for row in np.arange(len(cells))[rows]]
            days = np.array(words).astype(np.float64) - _SERIAL_OF_1970
            seconds[rows], real[rows] = np.rint(days * _DAY_SECONDS), True
        else:
            seconds[rows], nanoseconds[rows], real[rows] = _parse(
                found, digits, starts[rows], order, first_year
            )
    if unit == "D":
        return (seconds // _DAY_SECONDS).view("M8[D]"), real
    per_second = 1000 ** (UNITS.index(unit) - 1)
    real &= np.abs(seconds) < np.iinfo(np.int64).max // per_second
    return (seconds * per_second + nanoseconds // (10**9 // per_second)).view(f"M8[{unit}]"), real


def _parse(
    found: re.Match[bytes], digits: Array, starts: Ints, order: str, first_year: int
) -> tuple[Ints, Ints, Array]:
    parts = {name: text for name, text in found.groupdict().items() if text}

    def number(name: str) -> Ints:
        value = np.zeros(len(starts), np.int64)
        for place in range(*found.span(name)) if name in parts else ():
            value = value * 10 + (digits[place:][starts] - ord("0"))
        return value

    day_at, month_at, year_at = "day", "month", "year"
    if "one" in parts:
        day_at, month_at, year_at = {
            "day-first": ("one", "two", "year"),
            "month-first": ("two", "one", "year"),
            "year-first": ("year", "two", "one"),
        }[order]
    year, day = number(year_at), number(day_at)
    month = number(month_at) + _MONTH_NUMBERS.get(parts.get("name", b"").lower(), 0)
    if len(parts[year_at]) == 2:
        year = first_year + (year - first_year) % 100
    months = (year - 1970) * 12 + month - 1
    first_day, next_first = (
        count.view("M8[M]").astype("M8[D]").view(np.int64) for count in (months, months + 1)
    )
    hour, minute, second = number("hour"), number("minute"), number("second")
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_first - first_day)
    real &= (minute < 60) & (second < 60) & (len(parts[year_at]) > 1) & (len(parts[day_at]) < 3)
    if "half" in parts:
        real &= hour <= 12
        hour = hour % 12 + 12 * (parts["half"].lower() == b"p")
    real &= (hour < 24) | ((hour == 24) & (minute + second == 0))
    ahead = (number("hours") * 60 + number("minutes")) * (-1 if parts.get("sign") == b"-" else 1)
    seconds = (first_day + day - 1) * _DAY_SECONDS + (hour * 60 + minute - ahead) * 60 + second
    return seconds, number("fraction") * 10 ** (9 - len(parts.get("fraction", b""))), real
