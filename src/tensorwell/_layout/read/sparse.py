"""Reads sparse rows. A row is one varying cell: its columns' ranks in the layer, and its values."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from tensorwell._layout.grid.ids import IdSet, Selection
from tensorwell._layout.grid.locate import Located, Runs, Sheet
from tensorwell._layout.grid.tiling import same_ids
from tensorwell._layout.read.variable import VariableReader
from tensorwell._model.kinds.base import PackedCells
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import expand_ranges, offsets_of

_CELLS_PER_GATHER = 1 << 18


class SparseReader(VariableReader):
    _widest: IdSet | None = None

    def read(self, ids: Sequence[Selection]) -> PackedCells:
        rows, columns = ids
        shape = len(rows), len(columns)
        if len(self.sheets) == 1 and same_ids(self.sheets[0].across, [columns]):
            parts, numbers = self.sheets[0].locate(rows).each_row()[:2]
            offsets, planes = self._gather(parts, numbers)
            # SciPy trusts its indices, and writes out of bounds if they are wrong.
            ranks = planes[0].view(f"u{planes[0].itemsize}")
            if len(ranks) and ranks.max() >= len(columns):
                raise self._streams.malformed(parts)
            return PackedCells(shape, offsets, planes)
        if isinstance(columns, IdSet) and (cells := self._read_bands(rows, columns)) is not None:
            return cells
        # Entries as (row of the result, column id, value), gathered from the newest strip down.
        entries = [[np.empty(0, np.int64)] * 2 + [np.empty(0, self.format.planes[1])]]
        above: list[tuple[Ints, IdSet]] = []
        strips = self._strips.near(ids)
        for strip in reversed(strips):
            sheets = [self.sheets[number] for number in strip]
            held, found = sheets[0].locate(rows).held()
            if not len(held):
                continue
            across = IdSet.union([sheet.across[0] for sheet in sheets])
            places, ranks, values = self._entries(sheets, found)
            row, column = held[places], across.take(ranks)
            shown = _not_hidden(row, column, above)
            entries.append([row[shown], column[shown], values[shown]])
            # Bands never overlap, so only a patch can hide anything.
            if sheets[-1].layers[-1][0].stamp:
                above.append((held, across))
        row, column, values = map(np.concatenate, zip(*entries, strict=True))
        kept, places = _places(column, columns)
        row, values = row[kept], values[kept]
        if len(strips) > 1 or not isinstance(columns, IdSet):
            wide = shape[0] * shape[1] >= 2**63
            order = (
                np.lexsort((places, row))
                if wide
                else (row * shape[1] + places).argsort(kind="stable")
            )
            places, values = places[order], values[order]
        offsets = offsets_of(np.bincount(row, minlength=len(rows)))
        return PackedCells(shape, offsets, (places.astype(self.format.planes[0]), values))

    @cached_property
    def _side_by_side(self) -> list[Sheet]:
        """The sheets that hold an entry, unless there is a patch."""
        if any(layer.stamp for sheet in self.sheets for layer, _ in sheet.layers):
            return []
        filled = self._streams.sizes > 8 * (self.segment_rows + 1)
        return [
            sheet
            for sheet in self.sheets
            if any(filled[base : base + len(layer.records)].any() for layer, base in sheet.layers)
        ]

    def _read_bands(self, rows: Selection, columns: IdSet) -> PackedCells | None:
        """Rows that were appended as the columns grew, each whole over the first so many."""
        runs, sheets = self._band_runs, self._side_by_side
        if runs is None or not self._starts_with_all(sheets, columns):
            return None
        parts, numbers = runs.locate(rows).each_row()[:2]
        offsets, planes = self._gather(parts, numbers)
        ranks = planes[0].view(f"u{planes[0].itemsize}")
        if len(ranks) and ranks.max() >= len(columns):
            raise self._streams.malformed(parts)
        return PackedCells((len(rows), len(columns)), offsets, planes)

    def _starts_with_all(self, sheets: list[Sheet], columns: IdSet) -> bool:
        if self._widest != columns:
            if any(columns.slice(0, len(s.across[0])) != s.across[0] for s in sheets):
                return False
            self._widest = columns
        return True

    @cached_property
    def _band_runs(self) -> Runs | None:
        """One map for all those sheets, if no row lies in two."""
        return Runs.merged([s.runs for s in self._side_by_side]) if self._side_by_side else None

    def by_rank(self, ids: IdSet) -> Self:
        reader = super().by_rank(ids)
        for name in ("_side_by_side", "_band_runs"):
            reader.__dict__.pop(name, None)
        return reader

    def read_ahead(self, ids: Sequence[Selection]) -> None:
        for sheet in self.sheets:
            self._advise(*sheet.locate(ids[0]).each_row()[:2])

    def _cells_per_row(self, sheet: Sheet) -> int:
        return 1

    def _entries(self, strip: list[Sheet], found: Located) -> tuple[Ints, Ints, Array]:
        """Each entry's place in `found`, ascending; its column's rank in the strip; its value."""
        bases = np.array([sheet.base - strip[0].base for sheet in strip])
        widths = np.array([len(sheet.across[0]) for sheet in strip])
        step, pieces = max(_CELLS_PER_GATHER // len(strip), 1), []
        for start in range(0, len(found.parts), step):
            parts = (found.parts[start : start + step, None] + bases).reshape(-1)
            numbers = found.rows[start : start + step].repeat(len(strip))
            offsets, (ranks, values) = self._gather(parts, numbers)
            places = np.arange(start, start + len(parts) // len(strip))
            sheet = np.tile(np.arange(len(strip)), len(places))
            sheet = sheet.repeat(np.diff(offsets)) if len(strip) > 1 else sheet[:1]
            if ((ranks < 0) | (ranks >= widths[sheet])).any():
                raise self._streams.malformed(parts)
            places = places.repeat(np.diff(offsets[:: len(strip)]))
            pieces.append((places, ranks + offsets_of(widths)[sheet], values))
        if len(pieces) == 1:
            return pieces[0]
        places, ranks, values = map(np.concatenate, zip(*pieces, strict=True))
        return places, ranks, values


def _not_hidden(row: Ints, column: Ints, above: list[tuple[Ints, IdSet]]) -> Array | slice:
    """Which entries lie under none of the patches, each of which holds some rows and columns."""
    if not above or not len(row):
        return slice(None)
    shown = np.ones(len(row), dtype=bool)
    first, last = row.item(0), row.item(-1)
    for rows, columns in above:
        if rows.item(0) <= last and first <= rows.item(-1):
            starts = row.searchsorted(rows)
            under = expand_ranges(starts, row.searchsorted(rows, side="right") - starts)
            shown[under[columns.holds(column[under])]] = False
    return shown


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
