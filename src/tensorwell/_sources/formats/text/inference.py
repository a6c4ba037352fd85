"""From what was seen in a column to how it is read."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from tensorwell._model.field import STRING
from tensorwell._sources.formats.text.content import note, shown
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.dates import FIRST_SHORT_YEAR, UNITS
from tensorwell._sources.formats.text.options import ORDERS, TextOptions
from tensorwell._sources.formats.text.survey import ColumnSurvey, Sighting
from tensorwell.errors import FormatError

_INT64, _UINT64, _FLOAT64 = map(np.dtype, ("int64", "uint64", "float64"))
_BOOL = np.dtype(bool)
_DATE_NAME = re.compile(r"date|(?<![a-z])(day|when)(?![a-z])", re.IGNORECASE)
_SERIAL = re.compile(rb"(\d{5})([.,]\d+)?")
_SERIALS_OF_RECENT_DATES = range(32_874, 54_789)


@dataclass(frozen=True)
class TableConventions:
    """What the columns that leave no doubt say about a table's other columns."""

    decimals: frozenset[str]
    orders: frozenset[str]
    semicolons: bool
    #: Commas divide the cells, and nothing shows that those in quotes are not in lists.
    may_list: bool

    @classmethod
    def of(
        cls, surveys: Iterable[ColumnSurvey], delimiters: Container[bytes]
    ) -> "TableConventions":
        may_list = b"," in delimiters and b";" not in delimiters
        decimals: set[str] = set()
        orders: set[str] = set()
        for survey in surveys:
            if "text" in survey.forms or survey.is_text:
                continue
            sure = not any(form.code or form.doubtful for form in survey.numbers)
            if sure and len(marks := _marks(survey)) == 1:
                decimals |= marks
                may_list &= all(form.pair or form.marks != "," for form in survey.numbers)
            slashed = any(form.any_order and not form.dotted for form in survey.dates)
            if slashed and len(possible := _orders(survey)) == 1:
                orders.update(possible)
        return cls(frozenset(decimals), frozenset(orders), b";" in delimiters, may_list)


class _Misfit(Exception):
    """Why a column cannot have the type that most of it has, and what the user can do."""


def choose_rule(
    name: str, survey: ColumnSurvey, options: TextOptions, conventions: TableConventions
) -> Conversion:
    """A column that fits no type is text, which loses nothing. An ambiguous one is refused."""
    try:
        rule = _typed_rule(name, survey, options, conventions)
    except _Misfit as misfit:
        if survey.wanted is not None:
            raise FormatError(f"The column {name!r} cannot be {survey.wanted}: {misfit}") from None
        note(f"The column {name!r} is read as text: {misfit}")
        rule = None
    return rule or Conversion(name, STRING, _nulls(survey))


def _typed_rule(
    name: str, survey: ColumnSurvey, options: TextOptions, conventions: TableConventions
) -> Conversion | None:
    if survey.is_text or any(form.code for form in survey.numbers if survey.wanted is None):
        return None
    families: dict[str, list[Sighting]] = {
        "number": list(survey.numbers.values()),
        "date": list(survey.dates.values()),
        "boolean": [survey.forms["bool"]] if "bool" in survey.forms else [],
        "text": [survey.forms["text"]] if "text" in survey.forms else [],
    }
    counts = {family: sum(seen.count for seen in families[family]) for family in families}
    if survey.wanted is not None:
        family = {"b": "boolean", "M": "date"}.get(survey.wanted.kind, "number")
    elif any(counts.values()):
        family = max(counts, key=counts.__getitem__)
    else:
        family = "number" if "nan" in survey.forms else "text"
    if family == "text":
        return None
    strays = [seen for other in families if other != family for seen in families[other]]
    if strays and not (family == "boolean" and survey.wanted is not None):
        stray = min(strays, key=lambda seen: seen.line)
        raise _Misfit(
            f"{stray} is not a {family}. If it stands for no value, give "
            f"missing=[{shown(stray.cell)}]; if the column is text, {_as_type(name, 'string')}."
        )
    if family == "boolean":
        return Conversion(name, _BOOL, _nulls(survey, "gap", "nan"))
    if family == "date":
        return _date_rule(name, survey, options, conventions)
    return _number_rule(name, survey, options, conventions)


def _number_rule(
    name: str, survey: ColumnSurvey, options: TextOptions, conventions: TableConventions
) -> Conversion | None:
    forms, wanted = survey.numbers, survey.wanted
    units = {form.unit: seen for form, seen in forms.items() if form.unit}
    if len(units) > 1 and wanted is None:
        return None
    if len(units) > 1:
        raise _Misfit(f"{' and '.join(map(str, [*units.values()][:2]))} differ in their unit.")
    doubtful = forms and all(form.doubtful for form in forms) and not options.decimal
    if wanted is None and (units or doubtful):
        example = next(iter((units or forms).values()))
        raise _Misfit(
            f"{example} {'has a unit' if units else 'may be a label'}. "
            f"To read the numbers, {_as_type(name, 'float64')}."
        )
    decimal = _decimal(name, survey, options, conventions)
    written = _FLOAT64
    if forms and all(decimal in form.whole_under for form in forms):
        least, most = survey.extremes
        if least >= -(1 << 63) and most < 1 << 63:
            written = _INT64
        elif not any(form.negative for form in forms) and most < 1 << 64:
            written = _UINT64
        elif wanted is None or wanted.kind in "iu":
            raise _Misfit(
                f"its numbers exceed 64 bits. To round them, {_as_type(name, 'float64')}."
            )
    if wanted is None and written == _FLOAT64 and survey.rounds:
        raise _Misfit(
            "among its fractions are whole numbers too long for a float. To round them, "
            f"{_as_type(name, 'float64')}."
        )
    if wanted is None and forms:
        _note_serial_dates(name, next(iter(forms.values())))
    dtype = written if wanted is None else wanted
    if dtype.kind not in "iu":
        written = _FLOAT64
    unit = next(iter(units), "")
    return Conversion(
        name,
        dtype,
        _nulls(survey, "gap", "nan") if dtype.kind in "iu" else _nulls(survey, "gap"),
        written,
        decimal="" if decimal == "." and all(form.plain for form in forms) else decimal,
        unit=unit,
        attrs={"unit": unit} if unit else {},
    )


def _decimal(
    name: str, survey: ColumnSurvey, options: TextOptions, conventions: TableConventions
) -> str:
    forms, marks = survey.numbers, _marks(survey)
    if options.decimal:
        for form, seen in forms.items():
            if options.decimal not in form.marks:
                raise _Misfit(f"{seen} is not a number when decimal={options.decimal!r}.")
        return options.decimal
    sure = {form.marks: seen for form, seen in forms.items() if len(form.marks) == 1}
    if not marks:
        raise _Misfit(f"{sure['.']} and {sure[',']} differ in their decimal mark; make them alike.")
    if (
        marks == {","}
        and "." in conventions.decimals
        and not conventions.semicolons
        and not survey.wanted
    ):
        raise _Misfit(
            f"{sure[',']} may be a list, since other columns have decimal points. "
            f"To read it as a number, {_as_type(name, 'float64')}."
        )
    spelled = [form for form in forms if not (form.plain and form.whole_under)]
    are_triples = marks == {"."} and all(form.triples for form in spelled)
    are_pairs = marks == {","} and conventions.may_list and all(form.pair for form in spelled)
    if (are_triples or are_pairs) and survey.wanted is None:
        raise FormatError(
            f"In the column {name!r}, {sure[min(marks)]} may be a list or one number; for numbers "
            f"give decimal={min(marks)!r}, and for lists {_as_type(name, 'string')}."
        )
    if len(marks) == 1:
        return marks.pop()
    # A separator before three digits marks either thousands or decimals.
    unsure = {form.whole_under: seen for form, seen in forms.items() if len(form.whole_under) == 1}
    only_points = "." not in unsure and not conventions.semicolons
    if not unsure or (only_points and conventions.decimals != {","}):
        return "."
    if len(conventions.decimals) == 1 and not only_points:
        return min(conventions.decimals)
    raise FormatError(
        f"In the column {name!r}, {next(iter(unsure.values()))} may have decimals or a thousands "
        "separator; give the file's decimal mark as decimal='.' or decimal=','."
    )


def _date_rule(
    name: str, survey: ColumnSurvey, options: TextOptions, conventions: TableConventions
) -> Conversion:
    forms, orders = survey.dates, _orders(survey)
    if not orders:
        latest = max(survey.misdated.values(), key=lambda seen: seen.line)
        raise _Misfit(
            f"{latest} is not a real date, or is in another order than the rest. "
            f"If it stands for no value, give missing=[{shown(latest.cell)}]."
        )
    zones = {form.zoned: seen for form, seen in forms.items()}
    if len(zones) > 1:
        raise _Misfit(f"{zones[True]} has a time zone, but {zones[False]} has none; add one.")
    unordered = {form: seen for form, seen in forms.items() if form.any_order}
    if options.dates and options.dates not in orders:
        raise FormatError(
            f"In the column {name!r}, {survey.misdated[options.dates]} is not a {options.dates} "
            f"date; give dates={orders[0]!r}."
        )
    if options.dates:
        orders = [options.dates]
    elif ORDERS[0] in orders and all(form.dotted for form in unordered):
        orders = [ORDERS[0]]
    elif len(conventions.orders) == 1:
        orders = [order for order in orders if order in conventions.orders] or orders
    if len(orders) > 1:
        listed = " or ".join(f"dates={order!r}" for order in orders)
        raise FormatError(
            f"In the column {name!r}, the date {next(iter(unordered.values()))} can be read in "
            f"more than one order, and no other date settles it; give {listed}, or, "
            f"to keep the text, {_as_type(name, 'string')}."
        )
    short = [seen for form, seen in forms.items() if form.short_year]
    if short and not (options.first_year or options.dates or survey.wanted):
        raise FormatError(
            f"In the column {name!r}, {short[0]} has a two-digit year; give the earliest that it "
            f"can mean, such as first_year={FIRST_SHORT_YEAR}, or, to keep the text, "
            f"{_as_type(name, 'string')}."
        )
    written = np.dtype(f"M8[{max((form.unit for form in forms), key=UNITS.index, default='D')}]")
    return Conversion(
        name,
        written if survey.wanted is None else survey.wanted,
        _nulls(survey, "gap", "nan"),
        written,
        order=orders[0],
        first_year=options.first_year or FIRST_SHORT_YEAR,
        attrs={"timezone": "UTC"} if True in zones else {},
    )


def note_quoted_numbers(name: str, survey: ColumnSurvey) -> None:
    """For JSON strings, which stay strings even if all of them spell numbers."""
    forms = survey.numbers
    if forms and len(forms) == len(survey.forms) and all(f.plain and not f.code for f in forms):
        dtype = "int64" if all("." in form.whole_under for form in forms) else "float64"
        note(
            f"The key {name!r} is read as text: {next(iter(forms.values()))} is in quotes. "
            f"To read the numbers, {_as_type(name, dtype)}."
        )


def _note_serial_dates(name: str, first: Sighting) -> None:
    serial = _SERIAL.fullmatch(first.cell)
    if serial and int(serial[1]) in _SERIALS_OF_RECENT_DATES and _DATE_NAME.search(name):
        dtype = "datetime64[s]" if serial[2] else "datetime64[D]"
        note(
            f"The column {name!r} is read as numbers, but {first} may be a spreadsheet's serial "
            f"number for a date. If so, {_as_type(name, dtype)}."
        )


def _marks(survey: ColumnSurvey) -> set[str]:
    return set(".,").intersection(*(form.marks for form in survey.numbers))


def _orders(survey: ColumnSurvey) -> list[str]:
    return [order for order in ORDERS if order not in survey.misdated]


def _nulls(survey: ColumnSurvey, *forms: str) -> frozenset[bytes]:
    spellings = (survey.blanks[form] for form in forms)
    return frozenset(survey.missing if survey.has_nulls else ()).union(*spellings)


def _as_type(name: str, dtype: str) -> str:
    return f"give types={{{name!r}: {dtype!r}}}"
