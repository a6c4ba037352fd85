"""The first rows of a delimited file, under the delimiter that suits them best."""

import re
from collections import Counter
from itertools import islice, pairwise
from typing import NamedTuple

from tensorwell._sources.files.access.paths import ending_of
from tensorwell._sources.files.formats.text.content import (
    CELL,
    MAX_ROW_BYTES,
    Content,
    row_too_long,
)
from tensorwell._sources.files.formats.text.delimited.rows import Dialect
from tensorwell._sources.files.formats.text.options import Options
from tensorwell.errors import FormatError

# On a tie the earlier wins: commas and bars occur inside cells far more often than tabs do.
_DELIMITERS = b"\t", b";", b",", b"|"
SAMPLE_BYTES, _SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS = 64 << 10, 200, 12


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
    content: Content, start: int, line: int, delimiter: bytes | None, options: Options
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
    path: str, data: bytes, final: bool, line: int, delimiter: bytes | None, options: Options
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
    by_ending = b"\t" if ending_of(path) == "tsv" else b","
    splits = [split(mark) for mark in _DELIMITERS if mark in data] or [split(by_ending)]
    best = max(splits, key=lambda found: agreement(found[1]))
    if agreement(best[1])[0]:
        return best
    spaced = split(b" ")
    body = [row for row in spaced[1] if not row.cells[0].startswith(b"#")]
    numbers = (re.fullmatch(rb"[-+.\deE]+|nan|-?inf", c) for row in body[1:] for c in row.cells)
    if len(body) > 1 and len({len(row.cells) for row in body}) == 1 and all(numbers):
        return spaced if len(body[0].cells) > 1 else split(by_ending)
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
