"""Regular blocks of text, which pyarrow reads many times quicker than Python does.

pyarrow never decides a type, nor where a block ends. It shows that a block holds only spellings
that the survey has met, and converts those that it reads as we do. All else takes the slow way.
"""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.cells import with_nulls
from tensorwell._model.field import STRING
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.dates import UNITS, DateForm
from tensorwell._sources.formats.text.numbers import EXACT_IN_FLOAT, NumberForm
from tensorwell._sources.formats.text.survey import ColumnSurvey, Form, form_of, shapes_of
from tensorwell._util.arrays import Array

FEWEST_BYTES = 32 << 10


@cache
def arrow() -> Any:
    """pyarrow with its readers of text, or None where it is not installed."""
    try:
        for part in ("csv", "json", "compute"):
            import_module(f"pyarrow.{part}")
    except ImportError:
        return None
    return sys.modules["pyarrow"]


def shaped(data: Any) -> Array:
    """Text with every digit as 9, but for a zero that no digit precedes."""
    codes = np.frombuffer(data, np.uint8)
    values = codes - np.uint8(ord("0"))
    digits = values < 10
    changed = values != 0
    changed[1:] |= digits[:-1]
    changed &= digits
    shifts: Array = np.subtract(np.uint8(9), values, out=values)
    shifts *= changed
    shifts += codes
    return shifts


def counted(coded: Any) -> tuple[list[bytes], list[int]]:
    """The shapes in a dictionary array of `shaped` cells, and how often each comes."""
    counts = np.bincount(coded.indices.to_numpy(), minlength=len(coded.dictionary))
    return shapes_of(coded.dictionary.to_pylist()), counts.tolist()


def arrow_type(survey: ColumnSurvey) -> Any:
    """The type in which Arrow reads the column's cells as we do, if there is one."""
    pa, forms = arrow(), survey.forms.keys() - {"gap"}
    if survey.is_text or not forms:
        return None
    if forms == {"bool"}:
        return pa.bool_()
    numbers, dates = survey.numbers, survey.dates
    if forms - {"nan"} == numbers.keys() and all(f.plain and not f.code for f in numbers):
        if not all("." in form.whole_under for form in numbers) or not numbers:
            return pa.float64()
        return None if "nan" in forms else pa.int64()
    zones = {form.zoned for form in dates}
    if forms == dates.keys() and len(zones) == 1 and all(form.iso for form in dates):
        unit = max((form.unit for form in dates), key=UNITS.index)
        return pa.timestamp(
            unit if unit in ("ms", "us", "ns") else "s", "UTC" if True in zones else None
        )
    return None


def needs_values(form: Form) -> bool:
    """Whether the survey looks at more than the shape of such cells."""
    return isinstance(form, DateForm) or (isinstance(form, NumberForm) and form.long)


def known_forms(
    survey: ColumnSurvey, shapes: list[bytes], counts: list[int]
) -> dict[Form | None, int] | None:
    """How often each form comes, with None for a null; or None if any is new to the survey."""
    bare_dates = survey.wanted is not None and survey.wanted.kind == "M"
    found: dict[Form | None, int] = {}
    for shape, count in zip(shapes, counts, strict=True):
        form = None if shape in survey.missing else form_of(shape, bare_dates)
        if form is not None and (
            form not in survey.forms
            or (form in survey.blanks and shape not in survey.blanks[str(form)])
        ):
            return None
        found[form] = found.get(form, 0) + count
    return found


def take_in(survey: ColumnSurvey, forms: Mapping[Form | None, int], values: Any) -> None:
    """Add what `known_forms` found. `values` are the cells in `arrow_type`, if needed."""
    for form, count in forms.items():
        if form is None:
            survey.has_nulls = True
        else:
            survey.forms[form].count += count
    if values is not None and arrow().types.is_integer(values.type):
        ends = [end.as_py() or 0 for end in arrow().compute.min_max(values).values()]
        survey.extremes = min(*survey.extremes, *ends), max(*survey.extremes, *ends)
        if not survey.rounds and max(map(abs, ends)) > EXACT_IN_FLOAT:
            survey.note_whole(values.drop_null().to_pylist())
    survey.settle()


def converted(values: Any, conversion: Conversion) -> Array:
    """Cells that Arrow has typed, as `conversion` would give them."""
    pa = arrow()
    if conversion.dtype.kind == "O":
        cells: Array = values.to_numpy(zero_copy_only=False).astype(STRING, copy=False)
        for null in conversion.nulls:
            cells[np.asarray(pa.compute.equal(values, null.decode()))] = None
        return cells
    present = values.drop_null() if values.null_count else values
    cells = present.to_numpy(zero_copy_only=False)
    if conversion.written.kind in "iufM":
        # As when its digits are parsed, a whole number among fractions becomes the nearest float.
        is_float = conversion.written.kind == "f"
        cells = (
            cells.astype(np.float64, copy=False) if is_float else cast(cells, conversion.written)
        )
    cells = conversion.cast(cells)
    if values.null_count:
        return with_nulls(cells, values.is_null().to_numpy(zero_copy_only=False))
    return cells if cells.flags.writeable else cells.copy()


def suits(kind: Any, conversion: Conversion) -> bool:
    """Whether cells of that `arrow_type` can go through `converted`."""
    if kind is None or conversion.decimal or conversion.unit:
        return False
    types, written = arrow().types, conversion.written.kind
    if types.is_boolean(kind) or types.is_timestamp(kind):
        return conversion.dtype.kind == ("b" if types.is_boolean(kind) else "M")
    return conversion.dtype.kind not in "OM" and written in (
        "f" if types.is_floating(kind) else "if"
    )
