"""Reads sparse rows. A row is one varying cell: its columns' ranks in the layer, and its values."""

from collections.abc import Sequence

import numpy as np

from tensorwell._core.cells import Packed
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.ranges import expand_ranges, offsets_of
from tensorwell._layout.ids import IdSet, Selection
from tensorwell._layout.locate import Sheet
from tensorwell._layout.tiling import overlaps, same_ids
from tensorwell._layout.variable import VariableReader


class SparseReader(VariableReader):
    def read(self, ids: Sequence[Selection]) -> Packed:
        rows, columns = ids
        shape = len(rows), len(columns)
        if len(self.sheets) == 1 and same_ids(self.sheets[0].across, [columns]):
            offsets, planes = self._rows_of(self.sheets[0], rows)[1:]
            return Packed(shape, offsets, planes)
        # Entries as (row of the result, column id, value), gathered from the newest sheet down.
        entries = [[np.empty(0, np.int64)] * 2 + [np.empty(0, self.format.planes[1])]]
        above: list[tuple[Array, IdSet]] = []
        for sheet in reversed(self._sheets_near(rows)):
            if overlaps(sheet.across, [columns]) is None:
                continue
            parts, offsets, (ranks, values) = self._rows_of(sheet, rows)
            row = np.arange(len(rows)).repeat(np.diff(offsets))
            column = sheet.across[0].take(ranks.astype(np.int64))
            shown = np.ones(len(row), dtype=bool)
            for held_rows, held_columns in above:
                if len(held_columns & sheet.across[0]):
                    shown &= ~(held_rows[row] & held_columns.holds(column))
            entries.append([row[shown], column[shown], values[shown]])
            above.append((parts >= 0, sheet.across[0]))
        row, column, values = map(np.concatenate, zip(*entries, strict=True))
        kept, places = _places(column, columns)
        row, values = row[kept], values[kept]
        if len(above) > 1 or not isinstance(columns, IdSet):
            wide = shape[0] * shape[1] >= 2**63
            order = (
                np.lexsort((places, row))
                if wide
                else (row * shape[1] + places).argsort(kind="stable")
            )
            places, values = places[order], values[order]
        offsets = offsets_of(np.bincount(row, minlength=len(rows)))
        return Packed(shape, offsets, (places.astype(self.format.planes[0]), values))

    def read_ahead(self, ids: Sequence[Selection]) -> None:
        for sheet in self.sheets:
            self._advise(*sheet.locate(ids[0]).each_row()[:2])

    def _cells_per_row(self, sheet: Sheet) -> int:
        return 1

    def _rows_of(self, sheet: Sheet, rows: Selection) -> tuple[Ints, Ints, tuple[Array, ...]]:
        parts, numbers = sheet.locate(rows).each_row()[:2]
        offsets, planes = self._gather(parts, numbers)
        # SciPy trusts its indices, and writes out of bounds if they are wrong.
        ranks = planes[0].view(f"u{planes[0].itemsize}")
        if len(ranks) and ranks.max() >= len(sheet.across[0]):
            raise self._streams.malformed(parts)
        return parts, offsets, planes


def _places(ids: Ints, wanted: Selection) -> tuple[Ints, Ints]:
    """Which of `ids` are wanted, and where. One that is wanted twice comes twice."""
    if isinstance(wanted, IdSet):
        kept = np.flatnonzero(wanted.holds(ids))
        return kept, wanted.ranks(ids[kept])
    order = wanted.argsort(kind="stable")
    ordered = wanted[order]
    if len(ids) > ids.max(initial=0):
        edges = ordered.searchsorted(np.arange(ids.max(initial=0) + 2))
        first, counts = edges[ids], np.diff(edges)[ids]
    else:
        first = ordered.searchsorted(ids)
        counts = ordered.searchsorted(ids, side="right") - first
    kept = np.flatnonzero(counts)
    return kept.repeat(counts[kept]), order[expand_ranges(first[kept], counts[kept])]
