"""Reads cells of one size: numbers, times and flags."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from tensorwell._core.cells import as_bytes
from tensorwell._core.dtypes import Array, Ints
from tensorwell._layout.ids import IdSet, Selection, as_array, pieces
from tensorwell._layout.locate import Located, Sheet
from tensorwell._layout.reader import ColumnReader
from tensorwell._layout.segments import SEGMENT_BYTES, SEGMENT_ROWS
from tensorwell._layout.tiling import Overlap, fit_tile, overlaps, row_runs, same_ids

_RANGES_PER_CALL = 1 << 17
_BYTES_PER_RANGE = 256
"""Copying this many bytes costs about what addressing one more range does."""
_WHOLE_ROWS_BYTES = 1 << 20
_ROWS_PER_VIEW = 1 << 12


class FixedReader(ColumnReader):
    def read(self, ids: Sequence[Selection]) -> Array:
        rows, *across = ids
        out = np.empty([len(axis) for axis in ids], dtype=self.format.planes[0])
        if not out.size:
            return out
        if self._is_plain(across):
            found = self.sheets[0].locate(rows)
            if not found.complete:
                self._fill(out)
            self._streams.copy(*found[:3], out.nbytes // len(out), as_bytes(out))
            return out
        self._fill(out)
        for sheet in self._sheets_near(rows):
            if (wanted := overlaps(sheet.across, across)) is not None:
                self._paint(sheet, rows, wanted, out)
        return out

    def scatter(self, ids: Sequence[Selection], out: Array, places: Ints) -> bool:
        """Copy the rows to `places` of `out` if one call can, and return whether it could."""
        if not self._is_plain(ids[1:]) or not (found := self.sheets[0].locate(ids[0])).complete:
            return False
        self._streams.copy(*found[:3], out.nbytes // max(len(out), 1), as_bytes(out), places)
        return True

    def views(self, ids: Selection) -> Iterator[tuple[int, Array]]:
        """A rank-1 column's values in pieces, each with its place. Do not write to them."""
        if isinstance(ids, IdSet) and len(ids) >= _ROWS_PER_VIEW and self.sheets:
            parts, rows, counts, complete = self.sheets[0].locate(ids)
            if complete and counts is not None and len(parts) * _ROWS_PER_VIEW <= len(ids):
                dtype, place = self.format.planes[0], 0
                for part, row, count in np.stack([parts, rows, counts], axis=1).tolist():
                    data = self._streams.view(part, row * dtype.itemsize, count * dtype.itemsize)
                    yield place, data.view(dtype)
                    place += count
                return
        for place, piece in pieces(ids, _RANGES_PER_CALL * 4):
            yield place, self.read([piece])

    def read_ahead(self, ids: Sequence[Selection]) -> None:
        for sheet in self.sheets:
            if not self._is_tiled(sheet) and overlaps(sheet.across, ids[1:]) is not None:
                self._streams.advise(*sheet.locate(ids[0])[:3], self._row_bytes(sheet.across))

    def blocks(self, ids: Sequence[IdSet]) -> Iterator[IdSet]:
        size = min(max(SEGMENT_BYTES // max(self._row_bytes(ids[1:]), 1), 1), SEGMENT_ROWS)
        return (IdSet.of(piece) for _, piece in pieces(ids[0], size))

    def _row_bytes(self, across: Sequence[IdSet]) -> int:
        return prod(map(len, across)) * self.format.planes[0].itemsize

    def _is_tiled(self, sheet: Sheet) -> bool:
        if not self.format.chunks:
            return False
        shape = tuple(map(len, sheet.across))
        return fit_tile(self.format.chunks[1:], shape) != shape

    def _is_plain(self, across: Sequence[Selection]) -> bool:
        """Whether each row of the result is one run of bytes in one segment."""
        sheets = self.sheets
        return (
            len(sheets) == 1
            and same_ids(sheets[0].across, across)
            and not self._is_tiled(sheets[0])
        )

    def _fill(self, out: Array) -> None:
        if any(self.format.fill):
            out[...] = np.frombuffer(self.format.fill, dtype=out.dtype)[0]
        else:
            as_bytes(out)[:] = 0

    def _paint(self, sheet: Sheet, rows: Selection, wanted: list[Overlap], out: Array) -> None:
        """Copy what `sheet` holds of the wanted cells over what `out` has."""
        if not wanted:
            self._streams.copy(*sheet.locate(rows)[:3], out.itemsize, as_bytes(out))
            return
        shape, row_bytes = tuple(map(len, sheet.across)), self._row_bytes(sheet.across)
        runs = row_runs(shape, self.format.chunks[1:], wanted, out.shape[1:])
        count = len(runs.length)
        if count > 4 and count * _BYTES_PER_RANGE > row_bytes and not self._is_tiled(sheet):
            for held, found in self._held(sheet, rows, _WHOLE_ROWS_BYTES // row_bytes):
                self._paint_from_whole_rows(found, shape, wanted, out, held)
            return
        for held, found in self._held(sheet, rows, _RANGES_PER_CALL // count):
            heights = self.segment_rows[found.parts, None]
            starts = runs.before * heights + runs.width * found.rows[:, None] + runs.within
            targets = held[:, None] * (out.size // len(out)) + runs.place
            self._streams.copy(
                found.parts.repeat(count),
                starts.reshape(-1),
                np.tile(runs.length, len(held)),
                out.itemsize,
                as_bytes(out),
                targets.reshape(-1),
            )

    def _held(self, sheet: Sheet, rows: Selection, most: int) -> Iterator[tuple[Ints, Located]]:
        """The rows that `sheet` holds, `most` at a time: their places, and where they are."""
        most = max(most, 1)
        for place, piece in pieces(rows, _RANGES_PER_CALL):
            places, (parts, numbers, _, _) = sheet.locate(piece).held()
            for start in range(0, len(places), most):
                some = slice(start, start + most)
                yield places[some] + place, Located(parts[some], numbers[some], None, True)

    def _paint_from_whole_rows(
        self, found: Located, shape: tuple[int, ...], wanted: list[Overlap], out: Array, at: Ints
    ) -> None:
        block = np.empty((len(at), *shape), dtype=out.dtype)
        self._streams.copy(*found[:3], block.nbytes // len(at), as_bytes(block))
        for axis, overlap in enumerate(wanted, start=1):
            block = block.take(as_array(overlap.ranks), axis=axis)
        if block.shape[1:] == out.shape[1:]:
            out[at] = block
        else:
            out[np.ix_(at, *(as_array(overlap.places) for overlap in wanted))] = block
