"""Which of the first rows is the header.

The evidence is that a header has words in the columns where the data has numbers or dates.
"""

import re

from tensorwell._sources.files.formats.text.cells.survey import form_of, shapes_of
from tensorwell._sources.files.formats.text.delimited.sample import Row, usual_width
from tensorwell._sources.files.formats.text.messages import note, shown
from tensorwell.errors import FormatError

_MOST_TITLE_ROWS = 40
_JUDGED_COLUMNS = 64
_YEAR = re.compile(rb"1[89]\d\d|20\d\d")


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
        named_below = below[0].cells[0].startswith(b"#") or any(_labels(below[0], typed))
        return len(rows[index].cells) != width or named_below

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
    if len(cells) > 1 and all(map(_YEAR.fullmatch, cells)) and _is_monotonic(cells):
        note(f"The years on line {first.line} of {path!r} name its columns, unless header_rows=0.")
        return 1
    if unlike_data and cells == [b"%d" % number for number in range(len(cells))]:
        if not first.cells[0]:
            return 1
        if len(cells) > 1:
            raise FormatError(
                f"Line {first.line} of {path!r} counts up from 0, and may be a header or data; "
                "give header_rows=1 or header_rows=0."
            )
    note(
        f"{path!r} seems to have no header, so its columns are named column_1 and so on. "
        f"If line {first.line} names them, give header_rows=1."
    )
    return 0


def _is_monotonic(cells: list[bytes]) -> bool:
    return sorted(set(cells)) in (cells, cells[::-1])


def _is_heading(row: Row, typed: list[int]) -> bool:
    """Whether the row has words where values belong. In a row of units, a dash means none."""
    cells = [cell for at in typed for cell in row.cells[at : at + 1] if cell not in (b"", b"-")]
    if not cells:
        return b"-" in row.cells and set(row.cells) <= {b"", b"-"}
    return sum(not is_value(cell) for cell in cells) > len(cells) / 2


def has_row_names(body: list[Row]) -> bool:
    return any(row.cells[-1] for row in body) and len({row.cells[0] for row in body}) == len(body)
