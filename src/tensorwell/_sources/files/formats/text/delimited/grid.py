"""One block of a delimited table. Columns of numbers are handled whole, with no object per cell."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorwell._core.support.lazy import cached_property
from tensorwell._core.values.dtypes import Array, DType, Ints
from tensorwell._core.values.ranges import take_ranges
from tensorwell._sources.files.formats.text.cells.survey import shape_text
from tensorwell._sources.files.formats.text.content import CELL

_WORD = 8
_LONGEST_SHAPE = 4 * _WORD
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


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
