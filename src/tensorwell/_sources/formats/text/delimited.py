"""Reads blocks of a delimited table."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import cache
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch
from tensorwell._sources.formats.text.content import CELL, Content, count_lines, shown
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.dialect import SplitText
from tensorwell._sources.formats.text.layout import TableLayout, open_quote
from tensorwell._sources.formats.text.numbers import NumberForm
from tensorwell._sources.formats.text.options import TextOptions, column_names
from tensorwell._sources.formats.text.regular import (
    FEWEST_BYTES,
    arrow,
    arrow_type,
    converted,
    counted,
    known_forms,
    needs_values,
    shaped,
    suits,
    take_in,
)
from tensorwell._sources.formats.text.source import BLOCK_BYTES, TextReader
from tensorwell._sources.formats.text.survey import (
    ColumnSurvey,
    Form,
    Locator,
    Sighting,
    form_of,
    shape_text,
)
from tensorwell._util.arrays import Array, DType, Ints
from tensorwell._util.cache import active_cache
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import take_ranges
from tensorwell.errors import FormatError

_WORD = 8
_LONGEST_SHAPE = 4 * _WORD
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Work is done per column and block, so a wide table needs larger blocks.
_BYTES_PER_COLUMN = 1 << 10
_LARGEST_BLOCK = 8 << 20
# Beyond this, the work that Arrow does for each column costs more than it saves.
_MOST_ARROW_COLUMNS = 500
_MOST_NOVEL_COLUMNS = 32
_MOST_PLAIN = 2**53


class Grid:
    """`rows` each have `width` cells."""

    def __init__(self, rows: list[bytes], width: int) -> None:
        self.rows, self.width = rows, width

    @cached_property
    def _text(self) -> bytes:
        """Every cell between two `CELL`s, with room to read whole words past the last."""
        return CELL.join([b"", *self.rows, bytes(_LONGEST_SHAPE)])

    @cached_property
    def _spans(self) -> tuple[Ints, Ints]:
        """Each cell's start, and its length with the `CELL` after it, as (rows, width)."""
        edges = np.flatnonzero(np.frombuffer(self._text, np.uint8) == CELL[0]) + 1
        return edges[:-1].reshape(-1, self.width), np.diff(edges).reshape(-1, self.width)

    def cell(self, row: int, place: int) -> bytes:
        start, length = (span.item(row, place) for span in self._spans)
        return self._text[start : start + length - 1]

    def column(self, place: int) -> list[bytes]:
        starts, lengths = (np.ascontiguousarray(span[:, place]) for span in self._spans)
        cells = take_ranges(np.frombuffer(self._text, np.uint8), starts, lengths)
        return cells.tobytes().split(CELL)[:-1]

    def shapes(self, places: Sequence[int]) -> tuple[list[bytes], Ints]:
        """The distinct shapes in some columns, and each cell's, as (rows, places) indices.

        Cells longer than any ordinary number are told apart only by their start.
        """
        text = shape_text(self._text)
        starts, lengths = (span.take(places, axis=1).ravel() for span in self._spans)
        words: Array = np.ndarray(len(text) - _WORD + 1, "<u8", text, strides=1)
        keys = words[starts] & _LOW_BYTES.take(lengths, mode="clip")
        for at in range(_WORD, min(lengths.max(), _LONGEST_SHAPE), _WORD):
            keys *= _MIXER
            keys ^= keys >> np.uint64(32)
            keys += words[at:][starts] & _LOW_BYTES.take(lengths - at, mode="clip")
        ordered = np.sort(keys)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        indices = distinct.searchsorted(keys)
        examples = np.empty(len(distinct), np.int64)
        examples[indices] = np.arange(len(indices))
        spans = zip(starts[examples].tolist(), lengths[examples].tolist(), strict=True)
        shapes = [text[start : start + length - 1] for start, length in spans]
        return shapes, indices.reshape(len(self.rows), -1)

    def plain_numbers(self, dtypes: Mapping[int, DType]) -> dict[int, Array]:
        """Columns in which each cell is a number in Python's spelling. No row has a line end."""
        groups: dict[DType, list[int]] = {}
        for place, dtype in dtypes.items():
            groups.setdefault(dtype, []).append(place)
        records = np.loadtxt(
            self.rows,
            [(dtype.name, dtype, (len(places),)) for dtype, places in groups.items()],
            comments=None,
            delimiter=CELL.decode("latin-1"),
            usecols=[place for places in groups.values() for place in places],
            ndmin=1,
            encoding="latin-1",
        )
        return {
            place: column
            for dtype, places in groups.items()
            for place, column in zip(places, records[dtype.name].T.copy(), strict=True)
        }


def is_told_apart(shape: bytes) -> bool:
    """Whether `Grid.shapes` gives this shape only for cells that have it."""
    return len(shape) < _LONGEST_SHAPE


class _Table(NamedTuple):
    grid: Grid
    consumed: int
    multiline: bool
    lines: Callable[[], list[int]]


class _Glance(NamedTuple):
    data: bytes
    rows: int
    shapes: dict[int, tuple[list[bytes], list[int]]]
    numbers: dict[int, Any] | None = None


def _has_codes(data: bytes) -> bool:
    """Whether a cell may start with a plus, or with a zero and more than a fraction."""
    if b"x" in data or b"X" in data or b"+" in data:
        return True
    codes = np.frombuffer(b"\n" + data, np.uint8)
    digits = codes - np.uint8(ord("0")) < 10
    first = ~digits[:-2] & (codes[:-2] != ord("."))
    places = np.flatnonzero(first & (codes[1:-1] == ord("0")) & digits[2:])
    return bool(
        ((codes[places] != ord("-")) | (codes[places - 1] != ord("e"))).any()
    )  # Not the zero of 1e-05.


def _has_empty_row(data: bytes, delimiter: bytes, width: int) -> bool:
    row = delimiter * (width - 1)
    lines = b"\n%b\n" % data.replace(b"\r", b"\n") if row in data else b""
    return b"\n%b\n" % row in lines


class DelimitedReader(TextReader):
    """`surveys` is shared by all the files of a source."""

    def __init__(
        self,
        content: Content,
        layout: TableLayout,
        options: TextOptions,
        surveys: dict[str, ColumnSurvey],
    ) -> None:
        self.content, self.dialect, self._options = content, layout.dialect, options
        self.start, self.line, self.stop = layout.start, layout.line, layout.stop
        self.headers = [cell.decode() for cell in layout.header]
        self.names = column_names(self.headers)
        self._places = {name: place for place, name in enumerate(self.names)}
        self._header_row = CELL.join(layout.header)
        self._width = len(self.names)
        self._repeats = options.repeated_header or ("skip" if layout.has_values else None)
        #: The columns that are declared as strings, and so keep the spaces around their cells.
        self._verbatim = {
            place
            for name, place in self._places.items()
            if name in options.types and options.types[name].kind == "O" and not layout.is_padded
        }
        # Trailing delimiters need not be on every row.
        self._least_width = self._header_row.rstrip(CELL).count(CELL) + 1
        if not any(layout.header):
            self._least_width = self._width
        self.block_bytes = min(max(BLOCK_BYTES, self._width * _BYTES_PER_COLUMN), _LARGEST_BLOCK)
        missing = options.missing | {b""}
        self._surveys = [
            surveys.setdefault(name, ColumnSurvey(missing, options.types.get(name)))
            for name in self.names
        ]
        #: The columns that have held only numbers so far.
        self._numeric = [
            place
            for place, survey in enumerate(self._surveys)
            if not options.missing and (survey.wanted is None or survey.wanted.kind in "iuf")
        ]

        self._may_be_regular = (
            1 < self._width <= _MOST_ARROW_COLUMNS
            and self.dialect.delimiter not in (b"", b" ")
            and not options.missing
            and self.stop - self.start >= FEWEST_BYTES
            and arrow() is not None
        )
        #: The first line of each block that Arrow splits as we do.
        self._regular: set[int] = set()
        #: Arrow's type for each column, once all are plain numbers; and the forms of those.
        self._settled_numbers: dict[int, Any] = {}
        self._numbers: list[list[NumberForm]] = []
        self._token = object()

    def regular_bytes(self, data: bytes, *, final: bool) -> int:
        return self.dialect.regular_bytes(data, final=final) if self._may_be_regular else 0

    def glance(self, data: bytes) -> _Glance | None:
        pa, (delimiter, quote) = arrow(), astuple(self.dialect)
        bare = data.replace(quote, b"") if quote and quote in data else data
        if (
            b"\0" in data
            or data.startswith(codecs.BOM_UTF8)
            or (bare is not data and delimiter == b"\t" and self._options.quote is None)
            or (any(self.headers) and self._header_row.replace(CELL, delimiter) in bare)
            or _has_empty_row(bare, delimiter, self._width)
        ):
            return None
        numbers = {} if not self._settled_numbers or _has_codes(data) else self._settled_numbers
        if numbers and (settled := self._as_numbers(data, numbers)):
            return settled
        coded = pa.dictionary(pa.int32(), pa.binary())
        types = {
            place: pa.binary() if survey.is_text else coded
            for place, survey in enumerate(self._surveys)
            if not (survey.is_text and survey.has_nulls) or not place
        }
        if (table := self._parsed(shaped(data), types)) is None:
            return None
        shapes = {}
        for place, cells in table.items():
            if types[place] == coded:
                shapes[place] = counted(cells)
            elif pa.compute.min(pa.compute.binary_length(cells)).as_py() == 0:
                shapes[place] = [b""], [1]
        return _Glance(data, len(table[0]), shapes)

    def _as_numbers(self, data: bytes, types: Mapping[int, Any]) -> _Glance | None:
        """A table of plain numbers is parsed just once, since Arrow refuses any other cell."""
        if (table := self._parsed(data, types, nulls=[""])) is None:
            return None
        for place, cells in table.items():
            values = cells.drop_null().to_numpy()
            # NaN, infinity and long integers are spellings of their own, as is a first minus.
            least = (
                -_MOST_PLAIN
                if any(form.negative for form in self._numbers[place]) or values.dtype.kind == "f"
                else 0
            )
            if len(values) and not least <= values.min() <= values.max() < _MOST_PLAIN:
                return None
            if cells.null_count and not self._surveys[place].has_nulls:
                return None
        return _Glance(data, len(table[0]), {}, table)

    def _note_settled_numbers(self) -> None:
        """Whether no further plain number could change the type of any column."""
        self._numbers = [list(survey.numbers) for survey in self._surveys]
        types = {}
        for place, (survey, forms) in enumerate(zip(self._surveys, self._numbers, strict=True)):
            kind = arrow_type(survey) if forms and len(forms) == len(survey.forms) else None
            is_whole = all("." in form.whole_under for form in forms)
            if kind is None or not (is_whole or any(form.marks == "." for form in forms)):
                self._settled_numbers = {}
                return
            types[place] = kind
        self._settled_numbers = types

    def absorb(self, glance: _Glance, line: int) -> int | None:
        self._regular.add(line)
        if (table := glance.numbers) is not None:
            for place, survey in enumerate(self._surveys):
                survey.forms[self._numbers[place][0]].count += glance.rows
            size = sum(cells.nbytes for cells in table.values())
            active_cache().offer((self._token, line), table, size)
            return glance.rows
        forms, types, novel = {}, {}, []
        for place, shapes in glance.shapes.items():
            survey = self._surveys[place]
            if survey.is_text:
                survey.has_nulls |= b"" in shapes[0]
            elif (found := known_forms(survey, *shapes)) is None:
                novel.append(place)
            elif not any(needs_values(form) for form in found if form):
                forms[place] = found
            elif (kind := arrow_type(survey)) is None or kind == arrow().float64():
                novel.append(place)
            else:
                forms[place], types[place] = found, kind
        if len(novel) > _MOST_NOVEL_COLUMNS:
            return None
        types |= dict.fromkeys(novel, arrow().binary())
        if (values := self._parsed(glance.data, types) if types else {}) is None:
            return None
        lines = cache(lambda: self._table(glance.data, line, final=True).lines())

        def locate(index: int) -> tuple[str, int]:
            is_even = count_lines(glance.data) == glance.rows and glance.data[-1] in b"\r\n"
            return self.content.path, line + index if is_even else lines()[index]

        for place in novel:
            self._surveys[place].observe(values[place].to_pylist(), locate)
        for place, found in forms.items():
            take_in(self._surveys[place], found, values.get(place))
        self._note_settled_numbers()
        return glance.rows

    def _parsed(
        self, data: Any, types: Mapping[int, Any], nulls: list[str] | None = None
    ) -> dict[int, Any] | None:
        """Some columns as Arrow arrays, or None if Arrow refuses the text."""
        pa, (delimiter, quote) = arrow(), astuple(self.dialect)
        gaps = {cell for place in types for cell in self._surveys[place].blanks["gap"].copy()}
        names = list(map(str, range(self._width)))
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(pa.py_buffer(data)),
                pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pa.csv.ParseOptions(
                    delimiter=delimiter.decode(),
                    quote_char=quote.decode() or False,
                    newlines_in_values=True,
                ),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types={str(place): kind for place, kind in types.items()},
                    null_values=nulls or ["", *(gap.decode() for gap in gaps)],
                    true_values=["true", "True", "TRUE"],
                    false_values=["false", "False", "FALSE"],
                    include_columns=list(map(str, types)),
                ),
            )
        except pa.ArrowException:
            return None
        columns = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
        return dict(zip(types, columns, strict=True))

    def _load_regular(
        self, data: bytes, line: int, rules: Mapping[int, Conversion]
    ) -> Batch | None:
        pa, types = arrow(), {}
        kept = active_cache().pop((self._token, line))
        if kept and all(suits(kept[place].type, rule) for place, rule in rules.items()):
            return {rule.name: converted(kept[place], rule) for place, rule in rules.items()}
        for place, rule in rules.items():
            kind = arrow_type(self._surveys[place])
            if suits(kind, rule):
                types[place] = pa.float64() if rule.written.kind == "f" else kind
            else:
                types[place] = pa.string() if rule.dtype.kind == "O" else pa.binary()
        if (table := self._parsed(data, types)) is None:
            return None
        return {
            rule.name: rule.convert(table[place].to_pylist())
            if types[place] == pa.binary()
            else converted(table[place], rule)
            for place, rule in rules.items()
        }

    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        table = self._table(data, line, final)
        if not table.grid.rows:
            return table.consumed, 0

        def locate(index: int) -> tuple[str, int]:
            return self.content.path, table.lines()[index]

        if self._numeric:
            self._numeric = self._survey_numbers(table.grid, locate)
        numeric = set(self._numeric)
        for place, survey in enumerate(self._surveys):
            if place not in numeric:
                survey.observe(table.grid.column(place), locate)
        if self._may_be_regular:
            self._note_settled_numbers()
        return table.consumed, len(table.grid.rows)

    def _survey_numbers(self, grid: Grid, locate: Locator) -> list[int]:
        """Survey the columns that hold only numbers and empty cells, and return those.

        `ColumnSurvey.observe` would find the same, but looks at every cell in Python.
        """
        shapes, indices = grid.shapes(self._numeric)
        forms = list(map(_short_number_form, shapes))
        kinds = list(dict.fromkeys(forms))
        cell_kinds = np.array(list(map(kinds.index, forms)))[indices]
        numeric = np.ones(len(self._numeric), bool)
        if "text" in kinds:
            numeric = (cell_kinds != kinds.index("text")).all(axis=0)
        for kind, form in enumerate(kinds):
            found = cell_kinds == kind
            counts = np.count_nonzero(found, axis=0) * numeric
            for at in np.flatnonzero(counts).tolist():
                place = self._numeric[at]
                survey = self._surveys[place]
                if form is None:
                    survey.has_nulls = True
                    continue
                if form not in survey.forms:
                    row = int(found[:, at].argmax())
                    survey.forms[form] = Sighting(grid.cell(row, place), *locate(row))
                survey.forms[form].count += counts.item(at)
        return list(compress(self._numeric, numeric))

    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]) -> Batch:
        rules = {self._places[name]: rule for name, (_, rule) in plan.items()}
        if rules and line in self._regular and (batch := self._load_regular(data, line, rules)):
            return batch
        table = self._table(data, line, final=True)
        plain = {place: rule.written for place, rule in rules.items() if rule.is_plain_number}
        numbers = table.grid.plain_numbers(plain) if plain and not table.multiline else {}
        cells = table.grid.column
        if (verbatim := self._verbatim & rules.keys()) and (b" " in data or b"	" in data):
            split = self.dialect.split(data, final=True, padded=True)
            by_line = dict(zip(split.lines(line), split.rows, strict=False))
            rows = [by_line[at].split(CELL) for at in table.lines()[: len(table.grid.rows)]]

            def cells(place: int) -> list[bytes]:
                if place not in verbatim:
                    return table.grid.column(place)
                return [row[place] if place < len(row) else b"" for row in rows]

        return {
            rule.name: rule.cast(numbers[place]) if place in numbers else rule.convert(cells(place))
            for place, rule in rules.items()
        }

    def _table(self, data: bytes, line: int, final: bool) -> _Table:
        split = self.dialect.split(data, final=final)
        if final and split.consumed < len(data):
            raise open_quote(self.content.path, split.lines(line)[-1])
        if split.multiline and self._options.quote is None and self.dialect.delimiter == b"\t":
            self._check_quotes_are_meant(split, line)
        rows, empty = split.rows, CELL * (self._width - 1)
        regular = set(map(bytes.count, rows, repeat(CELL))) <= {self._width - 1}
        if regular and empty not in rows and (self._width == 1 or self._header_row not in rows):
            lines = cache(lambda: split.lines(line))
        else:
            rows, kept = self._tidied(split, line)
            lines = cache(lambda: kept)
        return _Table(Grid(rows, self._width), split.consumed, bool(split.multiline), lines)

    def _tidied(self, split: SplitText, first: int) -> tuple[list[bytes], list[int]]:
        """The rows that hold data, each as wide as the table, and their lines."""
        rows, lines = [], []
        for row, line in zip(split.rows, split.lines(first), strict=False):
            filled = row.rstrip(CELL)
            if not row or (self._width > 1 and (not filled or self._is_header(row, line))):
                continue
            width = row.count(CELL) + 1
            if width != self._width:
                short = width < self._least_width
                if short and row.startswith(b"# " if self._options.pad_rows else b"#"):
                    continue
                if filled.count(CELL) >= self._width or (short and not self._options.pad_rows):
                    raise self._wrong_width(row, line)
                row = filled + CELL * (self._width - 1 - filled.count(CELL))
            rows.append(row)
            lines.append(line)
        return rows, lines

    def _is_header(self, row: bytes, line: int) -> bool:
        if row == self._header_row and self._repeats is None:
            raise FormatError(
                f"Line {line} of {self.content.path!r} equals the header, and among text it "
                "may be a row; give repeated_header='skip' or repeated_header='keep'."
            )
        return row == self._header_row and self._repeats == "skip"

    def _wrong_width(self, row: bytes, line: int) -> FormatError:
        width, delimiter = row.count(CELL) + 1, self.dialect.delimiter
        remedy = (
            f"A cell that holds {delimiter.decode()!r} needs quotes; or the file may be damaged. "
            "If each row starts with a name that the header has none for, give row_names=True. "
            "If the table is laid out otherwise, give delimiter=, quote= or skip_rows=."
            if width > self._width
            else "The file may be cut short or damaged. If short rows end in empty cells, give "
            "pad_rows=True; to leave out lines below the table, give their number as skip_footer=1."
        )
        return FormatError(
            f"Line {line} of {self.content.path!r}, {shown(row.replace(CELL, delimiter))}, has "
            f"{width} cell{'s' * (width > 1)}, but the table has {self._width} columns. {remedy}"
        )

    def _check_quotes_are_meant(self, split: SplitText, first: int) -> None:
        """Many tab-separated files never quote, and two stray quotes in one would join rows."""
        for cell in split.multiline:
            if cell.count(b"\t") >= (self._width - 1) * count_lines(cell) > 0:
                index = next(index for index, row in enumerate(split.rows) if cell in row)
                raise FormatError(
                    f"A quote on line {split.lines(first)[index]} of {self.content.path!r} takes "
                    "in what look like further rows. If quotes are plain text in this file, give "
                    """quote='none'; if they enclose cells, give quote='"'."""
                )


def _short_number_form(shape: bytes) -> Form | None:
    """The form of a number that needs no further look; None if empty; and else "text"."""
    if not shape:
        return None
    form = form_of(shape)
    simple = isinstance(form, NumberForm) and not form.long and not form.unit
    return form if simple and is_told_apart(shape) else "text"
