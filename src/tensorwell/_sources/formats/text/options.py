"""The options of the text formats, checked, and the names of their fields."""

import codecs
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorwell._model.field import dtype_name, parse_dtype
from tensorwell._util.arrays import DType
from tensorwell.errors import SchemaError

ORDERS = ("day-first", "month-first", "year-first")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class TextOptions:
    """None stands for "work it out from the file"."""

    encoding: str | None
    delimiter: str | None
    quote: str | None
    decimal: str | None
    dates: str | None
    skip_rows: int | None
    header_rows: int | None
    skip_footer: int | None
    pad_rows: bool
    first_year: int | None
    repeated_header: str | None
    row_names: bool | None
    records: str | None
    json_text: frozenset[str]
    missing: frozenset[bytes]
    types: Mapping[str, DType]

    @property
    def names_columns(self) -> bool:
        return bool(self.types or self.repeated_header or self.row_names)

    @property
    def describe_a_table(self) -> bool:
        layout = self.delimiter, self.quote, self.skip_rows, self.header_rows, self.skip_footer
        cells = self.decimal, self.dates, self.first_year, self.repeated_header, self.row_names
        return bool(self.types or self.missing or self.pad_rows or {*layout, *cells} != {None})


def checked_options(
    *, delimiter: Any, missing: Any, types: Any, json_text: Any, **given: Any
) -> TextOptions:
    if given["encoding"] is not None:
        try:
            "".encode(codecs.lookup(given["encoding"]).name)
        except (LookupError, TypeError):
            raise SchemaError(
                f"There is no text encoding {given['encoding']!r}; give one that Python knows, "
                "such as encoding='cp1252'."
            ) from None
    for name, choices in (
        ("quote", ('"', "'", "none")),
        ("decimal", (".", ",")),
        ("dates", ORDERS),
        ("repeated_header", ("skip", "keep")),
    ):
        if given[name] not in (None, *choices):
            listed = " or ".join(f"{name}={choice!r}" for choice in choices)
            raise SchemaError(f"The option {name} is {given[name]!r}; give {listed}.")
    for name in ("skip_rows", "header_rows", "skip_footer", "first_year"):
        if given[name] is not None and not (isinstance(given[name], int) and given[name] >= 0):
            raise SchemaError(f"The option {name} is {given[name]!r}; give a count, 0 or more.")
    spellings = [missing] if isinstance(missing, str | int | float) else missing or ()
    return TextOptions(
        delimiter=_delimiter(delimiter),
        missing=frozenset(str(spelling).encode() for spelling in spellings),
        json_text=frozenset([json_text] if isinstance(json_text, str) else json_text),
        types=_types({} if types is None else types),
        **given,
    )


def _delimiter(given: Any) -> str | None:
    if given is None:
        return None
    mark = _DELIMITER_NAMES.get(given, given) if isinstance(given, str) else ""
    if len(mark) != 1 or not mark.isascii() or mark in "\"'\r\n":
        raise SchemaError(
            f"The delimiter {given!r} is not one ASCII character other than a quote or a line "
            "end; give one such as delimiter=';' or delimiter='tab'."
        )
    return mark


def _types(given: Any) -> dict[str, DType]:
    if not isinstance(given, Mapping):
        raise SchemaError(f"The option types is {given!r}; give types={{'zip': 'string'}}.")
    types = {name: parse_dtype(spec) for name, spec in given.items()}
    for name, dtype in types.items():
        if dtype.kind not in "biufM" and dtype_name(dtype) not in ("string", "bfloat16"):
            raise SchemaError(
                f"The column {name!r} cannot be read from text as {dtype_name(dtype)}; "
                "choose bool, an int or float type, datetime64 with a unit, or 'string'."
            )
    return types


def column_names(header: Sequence[str]) -> list[str]:
    """Distinct names that tensors can have."""
    cleaned = [re.sub(r"[\s\x00-\x1f\x7f-\x9f\ufeff]+", " ", cell).strip() for cell in header]
    names = [
        name.replace("/", "_") if name.strip(".") else f"column_{number}"
        for number, name in enumerate(cleaned, 1)
    ]
    taken, repeats = set(names), Counter[str]()
    for index, name in enumerate(names):
        repeats[name] += 1
        if repeats[name] > 1:
            while f"{name}_{repeats[name]}" in taken:
                repeats[name] += 1
            names[index] = f"{name}_{repeats[name]}"
            taken.add(names[index])
    return names
