"""What a column's cells look like, gathered over the whole file in bounded memory.

A cell's shape is its text with each digit as 9, but for a leading zero. A column has few shapes,
so the patterns that recognise numbers and dates run on those, and not on every cell.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import eq
from typing import Literal, TypeAlias

from tensorwell._sources.formats.text.content import CELL, shown
from tensorwell._sources.formats.text.dates import DateForm, date_form, parse_dates
from tensorwell._sources.formats.text.numbers import (
    NumberForm,
    number_form,
    plain_numbers,
)
from tensorwell._sources.formats.text.options import ORDERS
from tensorwell._util.arrays import DType

Form: TypeAlias = NumberForm | DateForm | Literal["text", "bool", "gap", "nan"]
#: The file and the line of a cell, given its index.
Locator: TypeAlias = Callable[[int], tuple[str, int]]

# Shapes, in lower case, that stand for "no value" among numbers, dates or booleans.
_GAPS = frozenset(
    b"na n/a n.a. <na> nat null none nil \\n - -- . ? #n/a #div/9! #value! #ref! #name? #num! "
    b"#null! \xe2\x80\x93 \xe2\x80\x94".split()
)
_NANS = frozenset([b"nan", b"-nan", b"+nan"])
_ZERO = b"\xfc"
_SHAPE = bytes.maketrans(b"012345678" + _ZERO, b"9" * 9 + b"0")
_LONGEST_VALUE = 400
_MOST_FORMS = 64
_TEXTS_THAT_SETTLE = 64


@dataclass
class Sighting:
    """The first cell of some form."""

    cell: bytes
    path: str
    line: int
    #: About how many cells have the form.
    count: int = 0

    def __str__(self) -> str:
        return f"{shown(self.cell)} on line {self.line} of {self.path!r}"


def shape_text(joined: bytes) -> bytes:
    """Cells, each after a `CELL`, as their shapes."""
    joined = joined.replace(CELL + b"0", CELL + _ZERO).replace(CELL + b"-0", CELL + b"-" + _ZERO)
    return joined.translate(_SHAPE)


def shapes_of(cells: Collection[bytes]) -> list[bytes]:
    return shape_text(CELL + CELL.join(cells)).split(CELL)[1:] if cells else []


def form_of(shape: bytes, bare_dates: bool = False) -> Form:
    return "text" if len(shape) > _LONGEST_VALUE else _form_of(shape, bare_dates)


@lru_cache(maxsize=16384)
def _form_of(shape: bytes, bare_dates: bool) -> Form:
    word = shape.strip().lower()
    if not word or word in _GAPS:
        return "gap"
    if word in _NANS:
        return "nan"
    if word in (b"true", b"false"):
        return "bool"
    return date_form(shape, bare=bare_dates) or number_form(shape.strip(b" ").decode()) or "text"


class ColumnSurvey:
    """The forms in one column. `missing` cells are null in a column of any type."""

    def __init__(self, missing: frozenset[bytes], wanted: DType | None) -> None:
        self.missing, self.wanted = missing, wanted
        self.forms: dict[Form, Sighting] = {}
        self.has_nulls = False
        #: The spellings of the forms "gap" and "nan".
        self.blanks: dict[str, set[bytes]] = {"gap": set(), "nan": set()}
        #: For each order of day, month and year, the first cell that is no date in that order.
        self.misdated: dict[str, Sighting] = {}
        #: The range of the whole numbers that are long enough to overflow, with 0.
        self.extremes = (0, 0)
        #: Whether a float would change one of those.
        self.rounds = False
        self.is_text = wanted is not None and wanted.kind == "O"

    def observe(self, cells: list[bytes], locate: Locator) -> None:
        if self.is_text:
            self.has_nulls = self.has_nulls or any(null in cells for null in self.missing)
            return
        distinct = set(cells)
        if not self.missing.isdisjoint(distinct):
            self.has_nulls = True
            distinct -= self.missing
        bare_dates = self.wanted is not None and self.wanted.kind == "M"
        shapes = shapes_of(distinct)
        counts, repeats = Counter(shapes), len(cells) // max(1, len(distinct))
        forms = {shape: form_of(shape, bare_dates) for shape in counts}

        def cells_where(test: Callable[[Form], bool]) -> list[bytes]:
            chosen = {shape for shape, form in forms.items() if test(form)}
            if len(chosen) == len(forms):
                return list(distinct)
            return [cell for cell, shape in zip(distinct, shapes, strict=True) if shape in chosen]

        def first_of(chosen: Collection[bytes]) -> Sighting:
            index = next(index for index, cell in enumerate(cells) if cell in chosen)
            return Sighting(cells[index], *locate(index))

        for shape, form in forms.items():
            # Units are the one part of a form that can vary without end.
            if form not in self.forms and len(self.forms) > _MOST_FORMS:
                form = forms[shape] = "text"
            if form not in self.forms:
                self.forms[form] = first_of(set(cells_where(partial(eq, form))))
            self.forms[form].count += counts[shape] * repeats
        seen = set(forms.values())
        for blank, spellings in self.blanks.items():
            if blank in seen:
                spellings.update(cells_where(partial(eq, blank)))
        if any(isinstance(form, NumberForm) and form.long for form in seen):
            self._widen(cells_where(lambda form: isinstance(form, NumberForm) and form.long))
        if dated := [form for form in seen if isinstance(form, DateForm)]:
            dates = cells_where(lambda form: isinstance(form, DateForm))
            self._check_dates(dates, dated, first_of)
        self.settle()

    def settle(self) -> None:
        """A column that is mostly text needs no further look."""
        if self.wanted is None and (text := self.forms.get("text")):
            total = sum(sighting.count for sighting in self.forms.values())
            self.is_text = text.count >= max(_TEXTS_THAT_SETTLE, total * 0.75)

    def _widen(self, cells: list[bytes]) -> None:
        words = [word.replace(b".", b"") for word in plain_numbers(cells, ".")]
        numbers = [int(word) if word.lstrip(b"+-").isdigit() else 1 << 64 for word in words]
        self.extremes = min(*self.extremes, *numbers), max(*self.extremes, *numbers)
        self.note_whole(numbers)

    def note_whole(self, numbers: Iterable[int]) -> None:
        self.rounds = self.rounds or any(abs(n) >> 1023 or float(n) != n for n in numbers)

    def _check_dates(
        self, cells: list[bytes], forms: list[DateForm], first_of: Callable[[set[bytes]], Sighting]
    ) -> None:
        unit = "ns" if any(form.unit == "ns" for form in self.dates) else "s"
        any_order = any(form.any_order for form in forms)
        for orders in [[order] for order in ORDERS] if any_order else [list(ORDERS)]:
            if fresh := [order for order in orders if order not in self.misdated]:
                real = parse_dates(cells, fresh[0], unit)[1]
                if not real.all():
                    unreal = first_of({cells[index] for index in (~real).nonzero()[0]})
                    self.misdated |= dict.fromkeys(fresh, unreal)

    @property
    def numbers(self) -> dict[NumberForm, Sighting]:
        return {form: seen for form, seen in self.forms.items() if isinstance(form, NumberForm)}

    @property
    def dates(self) -> dict[DateForm, Sighting]:
        return {form: seen for form, seen in self.forms.items() if isinstance(form, DateForm)}
