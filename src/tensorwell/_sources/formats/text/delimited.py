"""Reads blocks of a delimited table."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from tensorwell._model.columns import Batch
from tensorwell._model.field import Field
from tensorwell._sources.formats.text.content import CELL, Content, count_lines, shown
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.dialect import SplitText
from tensorwell._sources.formats.text.layout import TableLayout, open_quote
from tensorwell._sources.formats.text.numbers import NumberForm
from tensorwell._sources.formats.text.options import TextOptions, column_names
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
        table = self._table(data, line, final=True)
        rules = {self._places[name]: rule for name, (_, rule) in plan.items()}
        plain = {place: rule.written for place, rule in rules.items() if rule.is_plain_number}
        numbers = table.grid.plain_numbers(plain) if plain and not table.multiline else {}
        return {
            rule.name: rule.cast(numbers[place])
            if place in numbers
            else rule.convert(table.grid.column(place))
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
            if not row or (self._width > 1 and (not filled or row == self._header_row)):
                continue
            width = row.count(CELL) + 1
            if width != self._width:
                short = width < self._least_width
                if short and row.startswith(b"#"):
                    continue
                if filled.count(CELL) >= self._width or (short and not self._options.pad_rows):
                    raise self._wrong_width(row, line)
                row = filled + CELL * (self._width - 1 - filled.count(CELL))
            rows.append(row)
            lines.append(line)
        return rows, lines

    def _wrong_width(self, row: bytes, line: int) -> FormatError:
        width, delimiter = row.count(CELL) + 1, self.dialect.delimiter
        remedy = (
            f"A cell that holds {delimiter.decode()!r} needs quotes; or the file may be damaged. "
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
