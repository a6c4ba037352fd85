"""Delimited text into rows and cells, with no Python per cell.

Quoting is resolved by rewriting the separators as bytes that UTF-8 never uses. After that, a
plain `split` is exact.
"""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensorwell._sources.formats.text.content import CELL, count_lines, whole_lines
from tensorwell._util.locks import cached_property

_ROW = b"\xfd"
_HOLE = b"\xff"
_MOST_SPACES_BEFORE_QUOTE = 12


class SplitText(NamedTuple):
    """Rows, empty ones included, whose cells `CELL` divides; and the bytes that they came from."""

    rows: list[bytes]
    consumed: int
    #: The quoted cells that hold a line end.
    multiline: list[bytes]

    def lines(self, first: int) -> list[int]:
        """The line on which each row starts, and then the next line."""
        if not self.multiline:
            return list(range(first, first + len(self.rows) + 1))
        return list(accumulate((count_lines(row) + 1 for row in self.rows), initial=first))


@dataclass(frozen=True)
class Dialect:
    """A space as `delimiter` stands for any run of spaces and tabs. Either mark may be empty."""

    delimiter: bytes
    quote: bytes

    @cached_property
    def _quoted(self) -> re.Pattern[bytes]:
        """A quoted cell, or the start of one that the data leaves open.

        A quote counts only at the start of a cell, so inches (5") are text. The pattern starts
        with the quote itself, and then looks back, because that lets the search skip ahead.
        """
        quote, edge = self.quote, re.escape(self.delimiter) + rb"\r\n"
        spaces = range(_MOST_SPACES_BEFORE_QUOTE + 1)
        at_start = b"|".join(b"(?<![^%b] {%d}%b)(?<= {%d}.)" % (edge, n, quote, n) for n in spaces)
        inside = b"[^%b]*+(?:%b[^%b]*+)*+" % (quote, quote * 2, quote)
        closed = rb"%b(?= *(?![^%b]))" % (quote, edge)
        return re.compile(rb"%b(?>%b)(%b(?:%b|\Z))" % (quote, at_start, inside, closed))

    def split(self, data: bytes, *, final: bool, padded: bool = False) -> SplitText:
        """The whole rows at the start of `data`, which leaves out one with an open quote.

        With `padded`, cells that are not in quotes keep the spaces around them.
        """
        data = data if final else whole_lines(data)
        consumed = len(data)
        if final and not data.endswith((b"\n", b"\r")):
            data += b"\n"
        parts = self._quoted.split(data) if self.quote and self.quote in data else [data]
        if len(parts) > 1 and not parts[-1]:
            consumed = len(data) - _drop_open_row(parts)
        if len(parts) == 1:
            return SplitText(self._mark(parts[0], padded).split(_ROW)[:-1], consumed, [])
        inside = (_HOLE.join(parts[1::2]) + _HOLE).replace(self.quote + _HOLE, _HOLE)
        parts[0::2] = self._mark(_HOLE.join(parts[0::2]), padded).split(_HOLE)
        parts[1::2] = inside.replace(self.quote * 2, self.quote).split(_HOLE)[:-1]
        multiline = []
        if b"\n" in inside or b"\r" in inside:
            multiline = [cell for cell in parts[1::2] if b"\n" in cell or b"\r" in cell]
        # A lone empty quoted cell is how writers tell a null from an empty line.
        if b"" in parts[1::2]:
            _keep_lone_empty_cells(parts)
        return SplitText(b"".join(parts).split(_ROW)[:-1], consumed, multiline)

    def regular_bytes(self, data: bytes, *, final: bool) -> int:
        """What `split` would consume, if the text is strict CSV with no padding. Else 0."""
        data = data if final else whole_lines(data)
        has_quotes = bool(self.quote) and self.quote in data
        if not (has_quotes or b" " in data or (self.delimiter != b"\t" and b"\t" in data)):
            return len(data)
        codes = np.frombuffer(b"\n%b\n" % data, np.uint8)
        edges = (codes == self.delimiter[0]) | (codes == ord("\n")) | (codes == ord("\r"))
        quotes = np.flatnonzero(codes == self.quote[0]) if has_quotes else np.empty(0, np.int64)
        beside = np.append(quotes[0::2] - 1, quotes[1::2] + 1)
        if has_quotes and not (edges[beside] | (codes[beside] == self.quote[0])).all():
            return 0
        blanks = ((codes == ord(" ")) | (codes == ord("\t"))) & ~edges
        padding = np.flatnonzero((blanks[1:] & edges[:-1]) | (blanks[:-1] & edges[1:]))
        if (quotes.searchsorted(padding, side="right") % 2 == 0).any():
            return 0
        if len(quotes) % 2 == 0:
            return len(data)
        ends = np.flatnonzero(edges[:-1] & (codes[:-1] != self.delimiter[0]))
        return 0 if final else int(ends[quotes.searchsorted(ends) % 2 == 0][-1])

    def _mark(self, text: bytes, padded: bool) -> bytes:
        """Unquoted text with its separators rewritten, and without the spaces around cells."""
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self.delimiter == b" ":
            return _ROW.join(CELL.join(line.split()) for line in text.split(b"\n"))
        text = text.translate(
            bytes.maketrans(self.delimiter + b"\n", CELL * len(self.delimiter) + _ROW)
        )
        if padded:
            return _HOLE.join(_beside_quotes(text.split(_HOLE)))
        if _has_padding(text):
            for edge in (CELL, _ROW):
                text = edge.join([piece.strip(b" \t") for piece in text.split(edge)])
        return text.lstrip(b" \t")


def _beside_quotes(pieces: list[bytes]) -> list[bytes]:
    """What lies between quoted cells, without the spaces next to those."""
    if len(pieces) == 1:
        return pieces
    first, *middle, last = pieces
    return [first.rstrip(b" "), *(piece.strip(b" ") for piece in middle), last.lstrip(b" ")]


def _has_padding(marked: bytes) -> bool:
    if b" " not in marked and b"\t" not in marked:
        return False
    codes = np.frombuffer(marked, np.uint8)
    blank, edge = (codes == ord(" ")) | (codes == ord("\t")), codes >= _ROW[0]
    return bool((blank[1:] & edge[:-1]).any() or (blank[:-1] & edge[1:]).any())


def _drop_open_row(parts: list[bytes]) -> int:
    """Remove the row whose last quote is open. Returns how many bytes went."""
    dropped = 0
    while True:
        outside = parts.pop()
        kept = outside[: max(outside.rfind(b"\n"), outside.rfind(b"\r")) + 1]
        dropped += len(outside) - len(kept)
        if kept or not parts:
            parts.append(kept)
            return dropped
        dropped += len(parts.pop()) + 1


def _keep_lone_empty_cells(parts: list[bytes]) -> None:
    for at in range(1, len(parts), 2):
        starts_row = parts[at - 1].endswith(_ROW) or (at == 1 and not parts[0])
        if not parts[at] and starts_row and parts[at + 1].startswith(_ROW):
            parts[at] = CELL
