"""Where a delimited table starts and ends, and what divides its cells."""

import re
from dataclasses import dataclass
from itertools import islice

from tensorwell._sources.files.formats.text.content import MAX_ROW_BYTES, Content, row_too_long
from tensorwell._sources.files.formats.text.delimited.header import (
    below_title,
    count_header_rows,
    has_row_names,
    is_value,
)
from tensorwell._sources.files.formats.text.delimited.rows import Dialect
from tensorwell._sources.files.formats.text.delimited.sample import SAMPLE_BYTES, sample_rows
from tensorwell._sources.files.formats.text.messages import shown
from tensorwell._sources.files.formats.text.options import Options
from tensorwell.errors import FormatError

MAX_COLUMNS = 250_000

_EXCEL_HINT = re.compile(rb'"?sep=([^\w"\r\n])"?\W*?(?:\r\n|\r|\n)')
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_TOTAL = re.compile(
    rb"""(?i)[\s"',;|]*(?:(?:grand |sub-?)?total(?:s|e|t)?|sum|summe|gesamt|somme|totaal):?["']?"""
    rb" *[,;|\t]"
)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    #: The header's cells, one for each column. Those of a table without one are empty.
    header: list[bytes]
    #: The data lies from the byte `start`, which is on `line`, to the byte `stop`.
    start: int
    line: int
    stop: int


def find_layout(content: Content, options: Options) -> Layout | None:
    """None if the file has nothing in it."""
    start, line = _skip_lines(content, 0, options.skip_rows or 0), 1 + (options.skip_rows or 0)
    delimiter = options.delimiter.encode() if options.delimiter else None
    if hint := _EXCEL_HINT.match(content.read(start, start + 256)):
        start, line, delimiter = start + hint.end(), line + 1, delimiter or hint[1]
    dialect, rows = sample_rows(content, start, line, delimiter, options)
    if not rows:
        return None
    if options.skip_rows is None:
        rows = below_title(content.path, rows)
    if len(rows[0].cells) > MAX_COLUMNS:
        raise FormatError(f"{content.path!r} has over {MAX_COLUMNS:,} columns, which is the limit.")
    count = (
        count_header_rows(content.path, rows)
        if options.header_rows is None
        else options.header_rows
    )
    header = rows[0].cells if count else [b""] * len(rows[0].cells)
    body = rows[count:]
    if count and body and all(len(row.cells) == len(header) + 1 for row in body):
        # R writes no name above its row names. With commas, an unquoted 1,5 is as likely.
        header = [b"", *header] if dialect.delimiter != b"," and has_row_names(body) else header
    first = rows[:count][-1].next_line if count else rows[0].line
    start = _skip_lines(content, start, first - line)
    return Layout(dialect, header, start, first, _above_footer(content, start, dialect, options))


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


def _above_footer(content: Content, start: int, dialect: Dialect, options: Options) -> int:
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
