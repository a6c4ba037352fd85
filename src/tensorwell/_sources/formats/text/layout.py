"""Where a delimited table starts and ends, what divides its cells, and which row is its header.

The evidence is that a header has words in the columns where the data has numbers or dates.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from tensorwell._sources.files import ending_of
from tensorwell._sources.formats.text.content import (
    CELL,
    MAX_ROW_BYTES,
    Content,
    note,
    row_too_long,
    shown,
)
from tensorwell._sources.formats.text.dates import DateForm
from tensorwell._sources.formats.text.dialect import Dialect
from tensorwell._sources.formats.text.numbers import NumberForm
from tensorwell._sources.formats.text.options import TextOptions
from tensorwell._sources.formats.text.survey import form_of, shapes_of
from tensorwell.errors import FormatError

# On a tie the earlier wins: commas and bars occur inside cells far more often than tabs do.
_DELIMITERS = b"\t", b";", b",", b"|"
SAMPLE_BYTES, _SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS = 64 << 10, 200, 12
MAX_COLUMNS = 250_000

_EXCEL_HINT = re.compile(rb'"?sep=([^\w"\r\n])"?\W*?(?:\r\n|\r|\n)')
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_TOTAL = re.compile(
    rb"""(?i)[\s"',;|]*(?:(?:grand |sub-?)?total(?:s|e|t)?|sum|summe|gesamt|somme|totaal):?["']?"""
    rb" *[,;|\t]"
)
# As R's write.table has it by default: names in quotes, with spaces between.
_R_TABLE = re.compile(rb'"[^"\r\n]*"(?:(?: "[^"\r\n]*")+\r?\n|\r?\n"[^"\r\n]*" \S)')
_MOST_TITLE_ROWS = 40
_JUDGED_COLUMNS = 64
_YEAR = re.compile(rb"1[89]\d\d|20\d\d")


class Row(NamedTuple):
    cells: list[bytes]
    line: int
    next_line: int

    @property
    def filled(self) -> int:
        """The cells with something in them. The blank corner above row names counts as one."""
        corner = not self.cells[0] and len(self.cells) > 1 and bool(self.cells[1])
        return len(self.cells) - self.cells.count(b"") + corner


def sample_rows(
    content: Content, start: int, line: int, delimiter: bytes | None, options: TextOptions
) -> tuple[Dialect, list[Row]]:
    """The dialect under which the first rows agree best in width, and those that are not empty."""
    size = SAMPLE_BYTES
    while True:
        data, final = content.read(start, start + size), start + size >= content.size
        if final or size >= MAX_ROW_BYTES or len(data.splitlines()) > _FEWEST_SAMPLE_ROWS:
            dialect, rows = _best_split(content.path, data, final, line, delimiter, options)
            if final or len(rows) >= _FEWEST_SAMPLE_ROWS or (rows and size >= MAX_ROW_BYTES):
                return dialect, rows
            if size >= MAX_ROW_BYTES:
                raise row_too_long(content.path, line)
        size *= 4


def _best_split(
    path: str, data: bytes, final: bool, line: int, delimiter: bytes | None, options: TextOptions
) -> tuple[Dialect, list[Row]]:
    quote = b"" if options.quote == "none" else (options.quote or '"').encode()

    def split(mark: bytes) -> tuple[Dialect, list[Row]]:
        dialect = Dialect(mark, quote)
        found = dialect.split(data, final=final)
        spans = zip(found.rows, pairwise(found.lines(line)), strict=True)
        rows = (Row(row.split(CELL), *span) for row, span in spans if row.strip(CELL))
        sample = list(islice(rows, _SAMPLE_ROWS))
        if final and not sample and found.consumed < len(data):
            raise open_quote(path, found.lines(line)[-1])
        return dialect, sample

    def agreement(rows: list[Row]) -> tuple[float, int]:
        """How well the rows agree in width, and then how well their quotes were resolved."""
        width, count = usual_width(rows)
        if width <= 1:
            # Rows may be cut or ragged, but then the header shows the delimiter.
            count = bool(rows) and len(rows[0].cells) > 1 and not rows[0].cells[0].startswith(b"#")
        quotes = sum(b"".join(row.cells).count(b'"') for row in rows)
        return count / max(1, len(rows)), -quotes

    if delimiter:
        return split(delimiter)
    if _R_TABLE.match(data):
        return split(b" ")
    by_ending = b"\t" if ending_of(path) == "tsv" else b","
    splits = [split(mark) for mark in _DELIMITERS if mark in data] or [split(by_ending)]
    best = max(splits, key=lambda found: agreement(found[1]))
    if agreement(best[1])[0]:
        return best
    spaced = split(b" ")
    body = [row for row in spaced[1] if not row.cells[0].startswith(b"#")]
    widths = {len(row.cells) for row in body[1:]}
    names = len(body) > 2 and widths == {len(body[0].cells) + 1}  # R's, without quotes.
    cells = (cell for row in body[1:] for cell in row.cells[names:])
    numbers = (re.fullmatch(rb"[-+.\deE]+|nan|NA|-?inf", cell) for cell in cells)
    if len(body) > 1 and (names or widths == {len(body[0].cells)}) and all(numbers):
        return spaced if len(body[1].cells) > 1 else split(by_ending)
    # One column. A delimiter that the header lacks is part of the text.
    return Dialect(b"", quote), split(b"")[1]


def open_quote(path: str, line: int) -> FormatError:
    return FormatError(
        f"The row at line {line} of {path!r} opens a quote that never closes. The file may be cut "
        "short; if its quotes are plain text, give quote='none'."
    )


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest width, or on a tie the larger, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if not row.cells[0].startswith(b"#"))
    only_comments = len(rows[0].cells) if rows else 0, 1
    return max(widths.items(), key=lambda item: item[::-1], default=only_comments)


@dataclass(frozen=True)
class TableLayout:
    dialect: Dialect
    #: The header's cells, one for each column. Those of a table without one are empty.
    header: list[bytes]
    #: The data lies from the byte `start`, which is on `line`, to the byte `stop`.
    start: int
    line: int
    stop: int
    #: Whether some column holds numbers or dates, so that no row can equal the header.
    has_values: bool
    #: Whether spaces beside delimiters are the file's style, as its header shows.
    is_padded: bool


def is_clearly_a_table(content: Content, options: TextOptions) -> bool:
    """For a .txt file. Prose has commas too."""
    try:
        dialect, rows = sample_rows(content, 0, 1, None, options)
    except FormatError:
        return False
    rows = [row for row in rows if not row.cells[0].startswith((b"# ", b"##"))]
    width = usual_width(lower := rows[len(rows) // 2 :])[0]
    count = sum(len(row.cells) == width for row in lower)
    typed = _typed_columns(lower)
    if width <= 1:
        return bool(typed) and all(is_value(row.cells[0]) for row in rows[1:])
    if count < 0.8 * len(lower):
        return False
    if typed:
        is_wordy = any(cell.count(b" ") > 2 for row in lower for cell in row.cells)
        tops = (_labels(row, typed) for row in rows[:_MOST_TITLE_ROWS] if _are_names(row.cells))
        return not is_wordy or dialect.delimiter == b"\t" or any(top and all(top) for top in tops)
    spaced = dialect.delimiter + b" " in content.read(0, SAMPLE_BYTES)
    is_even = len(rows) > 1 and all(len(row.cells) == width for row in rows[1:])
    return is_even and len(rows[0].cells) >= width - 1 and _are_names(rows[0].cells) and not spaced


def _are_names(cells: list[bytes]) -> bool:
    return all(cell.count(b" ") <= 3 and not cell.endswith((b".", b"!", b"?")) for cell in cells)


def find_layout(content: Content, options: TextOptions, format: str | None) -> TableLayout | None:
    """None if the file has nothing in it. `format` is as the caller gave it."""
    start, line = _skip_lines(content, 0, options.skip_rows or 0), 1 + (options.skip_rows or 0)
    delimiter = options.delimiter.encode() if options.delimiter else None
    if hint := _EXCEL_HINT.match(content.read(start, start + 256)):
        start, line, delimiter = start + hint.end(), line + 1, delimiter or hint[1]
    dialect, rows = sample_rows(content, start, line, delimiter, options)
    if not rows:
        return None
    if options.skip_rows is None and not _R_TABLE.match(content.read(start, start + SAMPLE_BYTES)):
        rows = below_title(content.path, rows)
    if len(rows[0].cells) > MAX_COLUMNS:
        raise FormatError(f"{content.path!r} has over {MAX_COLUMNS:,} columns, which is the limit.")
    if (count := options.header_rows) is None:
        count = count_header_rows(content.path, rows)
        is_plain = format in (None, "text", "txt") and ending_of(content.path) == "txt"
        if count and is_plain and not options.names_columns:
            _check_header_shows(content.path, rows)
    header = rows[0].cells if count else [b""] * len(rows[0].cells)
    body = rows[count:]
    top = _skip_lines(content, start, rows[0].line - line)
    first = rows[:count][-1].next_line if count else rows[0].line
    start = _skip_lines(content, start, first - line)
    heading, after = content.read(top, start), content.read(start, start + 1)
    if count and body and all(len(row.cells) == len(header) + 1 for row in body):
        # R writes no name above its row names. With commas, an unquoted 1,5 is as likely.
        is_sure = dialect.delimiter != b"," or heading[:1] == after == b'"'
        if (is_sure and has_row_names(body)) if options.row_names is None else options.row_names:
            header = [b"", *header]
    unquoted = re.sub(rb'"[^"]*"', b'""', heading)
    return TableLayout(
        dialect,
        header,
        start,
        first,
        _above_footer(content, start, dialect, options),
        has_values=bool(_typed_columns([row for row in body if row.cells != header])),
        is_padded=any(
            mark in unquoted for mark in (dialect.delimiter + b" ", b" " + dialect.delimiter)
        )
        and bool(dialect.delimiter),
    )


def _skip_lines(content: Content, start: int, count: int) -> int:
    size = SAMPLE_BYTES
    while count and start < content.size:
        lines = list(islice(_LINE.finditer(content.read(start, start + size)), count + 1))
        whole = lines[:count] if start + size >= content.size else lines[:-1]
        if whole:
            start, count = start + whole[-1].end(), count - len(whole)
        elif (size := size * 4) > MAX_ROW_BYTES:
            raise row_too_long(content.path, 1)
    return start


def _above_footer(content: Content, start: int, dialect: Dialect, options: TextOptions) -> int:
    """Where the data stops."""
    wanted, size = options.skip_footer, SAMPLE_BYTES
    blank = b" \t\r\n" + dialect.delimiter
    while True:
        begin = max(start, content.size - size)
        lines = list(_LINE.finditer(content.read(begin, content.size)))[begin > start :]
        filled = [index for index, line in enumerate(lines) if line[0].strip(blank)]
        if len(filled) > (wanted or 1) or begin == start or size >= MAX_ROW_BYTES:
            break
        size *= 4
    if wanted:
        return begin + lines[filled[-wanted]].start() if wanted <= len(filled) else begin
    if wanted is None and len(filled) > 1:
        last = lines[filled[-1]][0].rstrip(b"\r\n")
        lone = dialect.delimiter not in last.rstrip(blank) and not is_value(last.rstrip(blank))
        apart = filled[-1] - filled[-2] > 1 and not (dialect.quote and dialect.quote in last)
        is_note = lone and apart and last.count(dialect.delimiter) > 1
        is_total = _TOTAL.match(last) and not any(_TOTAL.match(lines[at][0]) for at in filled[:-1])
        if dialect.delimiter and (is_total or is_note):
            raise FormatError(
                f"The last line of {content.path!r}, {shown(last)}, looks like a total or a note; "
                "give skip_footer=1 to leave it out, or skip_footer=0 to keep it."
            )
    return content.size


def is_value(cell: bytes) -> bool:
    return form_of(shapes_of([cell])[0]) != "text"


def _typed_columns(rows: list[Row]) -> list[int]:
    """The columns in which `rows` hold numbers, dates or booleans, and hardly any text."""
    width = usual_width(rows)[0]
    table = [row.cells for row in rows if len(row.cells) == width]
    typed = []
    for column in range(min(width, _JUDGED_COLUMNS)):
        forms = [form_of(shape) for shape in shapes_of([cells[column] for cells in table])]
        texts = forms.count("text")
        if len(forms) - forms.count("gap") > 5 * texts:
            typed.append(column)
    return typed


def _labels(row: Row, columns: list[int]) -> list[bool]:
    """Whether the row holds text, for each of `columns` in which it holds anything."""
    return [not is_value(cell) for at in columns for cell in row.cells[at : at + 1] if cell]


def below_title(path: str, rows: list[Row]) -> list[Row]:
    lower = rows[len(rows) // 2 + 1 :] or rows[-1:]
    width, agreeing = usual_width(lower)
    if agreeing < 2 or width == 1:
        width = usual_width(rows)[0]
    fullest = max((row.filled for row in rows if len(row.cells) <= width + 1), default=width)
    typed = _typed_columns([row for row in lower if len(row.cells) == width])

    def is_comment(index: int) -> bool:
        below = rows[index + 1 : index + 2]
        if not below or not rows[index].cells[0].startswith(b"#"):
            return False
        if width == 1:
            return rows[index].cells[0].startswith((b"# ", b"##"))
        plain = next((row for row in rows[index:] if not row.cells[0].startswith(b"#")), None)
        if len(rows[index].cells) != width or (plain and any(_labels(plain, typed))):
            return True
        # Otherwise it may be the header, or a row such as a hashtag's.
        labels = _labels(rows[index], typed)
        is_remark = rows[index].cells[0].startswith((b"# ", b"##")) and (any(labels) or not labels)
        return is_remark and below[0] is not plain

    def could_start(index: int) -> bool:
        row = rows[index]
        if is_comment(index):
            return False
        if len(row.cells) >= max(2, width - 1) and sum(_labels(row, typed)) > len(typed) / 2:
            return row.filled > 1
        return row.filled > fullest / 2

    tops = [index for index in range(min(len(rows), _MOST_TITLE_ROWS)) if could_start(index)]
    top = tops[0] if tops else 0
    for index in tops[1:]:
        # Details of an export can be as wide as the table, but an empty row sets them apart.
        labels = _labels(rows[index], typed)
        apart = rows[index].line > rows[index - 1].next_line and index + 1 < len(rows)
        if apart and labels and all(labels) and rows[index].cells != rows[top].cells:
            if _is_table(rows[top:index], width, typed):
                raise FormatError(
                    f"{path!r} seems to hold two tables, from lines {rows[top].line} and "
                    f"{rows[index].line}. Give skip_rows={rows[index].line - 1} for the second, "
                    f"or skip_rows={rows[top].line - 1} if it is all one."
                )
            top = index
    # A header is never dropped in favour of data, however few names it has.
    if top and not any(_labels(rows[top], typed)):
        above = rows[top - 1]
        if above.next_line == rows[top].line and not is_comment(top - 1) and typed:
            if len(above.cells) < width:
                raise _short_header(path, above, width)
            top -= not all(map(_YEAR.fullmatch, (rows[top].cells[at] for at in typed)))
    if width == 1 and not top and len(rows) > 2 and _stands_alone(*rows[:3]):
        note(
            f"Line {rows[0].line} of {path!r} is taken to name the only column. If it is a "
            f"title, give skip_rows={rows[1].line - 1}."
        )
    titles = [rows[index] for index in range(top) if not is_comment(index)]
    if titles and not typed and width == 2 and titles[-1].next_line == rows[top].line:
        raise _short_header(path, titles[-1], width)
    if titles:
        note(
            f"The table in {path!r} is taken to start at line {rows[top].line}, below "
            f"{shown(b' '.join(titles[0].cells).strip())}. If it starts elsewhere, give the number "
            f"of lines above it, such as skip_rows={rows[top].line - 1}."
        )
    return rows[top:]


def _stands_alone(first: Row, second: Row, third: Row) -> bool:
    apart = second.line > first.next_line and third.line == second.next_line
    return apart and not is_value(second.cells[0])


def _is_table(rows: list[Row], width: int, typed: list[int]) -> bool:
    even = len(rows) > 1 and all(len(row.cells) == width for row in rows)
    return even and all(_labels(row, typed) == [False] * len(typed) for row in rows[1:])


def _short_header(path: str, row: Row, width: int) -> FormatError:
    return FormatError(
        f"Line {row.line} of {path!r}, {shown(b' '.join(row.cells).strip())}, does not name the "
        f"{width} columns below it. If it is a title, give skip_rows={row.line}; if it names the "
        "only column, give a delimiter that the file lacks, such as delimiter='tab'."
    )


def count_header_rows(path: str, rows: list[Row]) -> int:
    first, typed = rows[0], _typed_columns(rows[2:] or rows[1:])
    if len(rows) == 1:
        typed = list(range(len(first.cells))) if all(map(is_value, first.cells[:99])) else []
    if not typed or (len(rows) > 1 and len(first.cells) == len(rows[1].cells) - 1):
        return 1
    if any(_labels(first, typed)):
        if len(rows) > 2 and rows[1].cells != first.cells and _is_heading(rows[1], typed):
            raise FormatError(
                f"Line {rows[1].line} of {path!r}, {shown(b','.join(rows[1].cells))}, has text "
                "above numbers or dates, as a second header would. If it names the columns, give "
                f"skip_rows={rows[1].line - 1}; if it holds units or notes, give header_rows=2; "
                "if it is data, give header_rows=1."
            )
        return 1
    cells = [cell for at in typed for cell in first.cells[at : at + 1] if cell]
    unlike_data = not any(row.cells[: len(first.cells)] == first.cells for row in rows[1:])
    if (verdict := _values_as_names(rows, typed)) == "header":
        return 1
    if unlike_data and cells == [b"%d" % number for number in range(len(cells))]:
        if not first.cells[0]:
            return 1
        if len(cells) > 1:
            raise FormatError(
                f"Line {first.line} of {path!r} counts up from 0, and may be a header or data; "
                "give header_rows=1 or header_rows=0."
            )
    if verdict == "either":
        raise FormatError(
            f"Line {first.line} of {path!r}, {shown(b','.join(first.cells))}, is unlike the rows "
            "below it, and may be a header or data; give header_rows=1 or header_rows=0."
        )
    note(
        f"{path!r} seems to have no header, so its columns are named column_1 and so on. "
        f"If line {first.line} names them, give header_rows=1."
    )
    return 0


def _check_header_shows(path: str, rows: list[Row]) -> None:
    """A .csv has a header by custom. A .txt of word pairs as often has none."""
    first, below = rows[0].cells, [row.cells for row in rows[1:]]
    if not below or len(first) == 1 or first[0].startswith(b"#") or len(first) != len(below[0]):
        return
    if not first[0] or _typed_columns(rows[2:] or rows[1:]):
        return
    columns = [[cell for cells in below for cell in cells[at : at + 1]] for at in range(len(first))]
    # A few values that recur are categories, and the name above them is none of them.
    named = (name for name, cells in zip(first, columns, strict=True) if name not in cells)
    if len(list(named)) == len(first) and any(4 * len(set(c)) <= len(c) for c in columns):
        return
    raise FormatError(
        f"Line {rows[0].line} of {path!r}, {shown(b' '.join(first))}, is text like the rows below "
        "it, and may be a header or data; give header_rows=1 or header_rows=0, or format='lines'."
    )


def _values_as_names(rows: list[Row], typed: list[int]) -> Literal["header", "data", "either"]:
    """For a first row of numbers or dates: years, days or wavelengths can be names."""
    places = [at for at in typed if any(rows[0].cells[at : at + 1])]
    cells = [rows[0].cells[at] for at in places]
    below = [cell for row in rows[1:] for at in places for cell in row.cells[at : at + 1] if cell]
    if not cells or not below:
        return "data"
    forms, others = (set(map(form_of, shapes_of(some))) - {"gap", "nan"} for some in (cells, below))
    if all(isinstance(f, DateForm) for f in forms) and all(
        isinstance(f, NumberForm) for f in others
    ):
        return "header" if others else "data"
    if not all(cell.isdigit() and len(cell) < 10 for cell in cells):
        return "data"
    steps = {int(b) - int(a) for a, b in pairwise(cells)}
    is_monotonic = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    are_fractions = not any(cell.lstrip(b"-").isdigit() for cell in below)
    if all(map(_YEAR.fullmatch, cells)) and is_monotonic:
        if all(map(_YEAR.fullmatch, below)):
            return "either" if steps == {1} else "data"
        has_words = len(rows[0].cells) > len(places)
        return "header" if steps or (are_fractions and has_words) else "either"
    return "either" if steps and is_monotonic and are_fractions and len(rows) > 3 else "data"


def _is_heading(row: Row, typed: list[int]) -> bool:
    """Whether the row has words where values belong. In a row of units, a dash means none."""
    cells = [cell for at in typed for cell in row.cells[at : at + 1] if cell not in (b"", b"-")]
    if not cells:
        return b"-" in row.cells and set(row.cells) <= {b"", b"-"}
    return sum(not is_value(cell) for cell in cells) > len(cells) / 2


def has_row_names(body: list[Row]) -> bool:
    return any(row.cells[-1] for row in body) and len({row.cells[0] for row in body}) == len(body)
