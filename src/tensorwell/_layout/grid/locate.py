"""From ids to the segments and rows that hold them. Pure arithmetic."""

from collections.abc import Sequence
from copy import copy
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from tensorwell._kernel import locate
from tensorwell._layout.grid.ids import END, IdSet, Selection
from tensorwell._layout.grid.layers import Layer, Spans
from tensorwell._util.arrays import Ints
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import expand_ranges, offsets_of

_RUNS_PER_LOOKUP = 200
"""About how many runs can be merged in the time of one more lookup in one more layer."""
_SHEETS_WORTH_SORTING = 16


class Located(NamedTuple):
    """For each id, its segment (negative for none) and its row there.

    With `counts`, each entry stands for that many neighbouring ids and rows.
    """

    parts: Ints
    rows: Ints
    counts: Ints | None
    complete: bool

    def each_row(self) -> "Located":
        if self.counts is None:
            return self
        rows = expand_ranges(self.rows, self.counts)
        return Located(self.parts.repeat(self.counts), rows, None, self.complete)

    def held(self) -> tuple[Ints, "Located"]:
        """The places of the ids that some segment holds, and where each of those is."""
        kept = np.flatnonzero(self.parts >= 0)
        if self.counts is None:
            return kept, Located(self.parts[kept], self.rows[kept], None, True)
        counts = self.counts[kept]
        places = expand_ranges(offsets_of(self.counts)[kept], counts)
        return places, Located(self.parts[kept], self.rows[kept], counts, True).each_row()


class Runs(NamedTuple):
    """Like `Spans`, but covering every id: a run stops where the next starts."""

    starts: Ints
    shifts: Ints
    parts: Ints

    @classmethod
    def overlay(cls, layers: Sequence[tuple[Spans, int]]) -> "Runs":
        """Later layers hide earlier ones. Each comes with the number of its first segment."""
        cuts = [np.zeros(1, np.int64), *(e for spans, _ in layers for e in spans[:2])]
        starts = np.sort(np.concatenate(cuts), kind="stable")
        starts = starts[np.concatenate([[True], starts[1:] != starts[:-1]])]
        shifts, parts = np.zeros_like(starts), np.full_like(starts, -1)
        for spans, base in layers:
            first = starts.searchsorted(spans.starts)
            counts = starts.searchsorted(spans.stops) - first
            inside = expand_ranges(first, counts)
            shifts[inside], parts[inside] = spans.shifts.repeat(counts), spans.parts.repeat(counts)
            parts[inside] += base
        return cls(starts, shifts, parts)

    @classmethod
    def merged(cls, maps: Sequence["Runs"]) -> "Runs | None":
        """All in one, or None if two of them hold one id."""
        starts = np.unique(np.concatenate([runs.starts for runs in maps]))
        shifts, parts = np.zeros_like(starts), np.full_like(starts, -1)
        for runs in maps:
            own = runs.starts.searchsorted(starts, side="right") - 1
            held = runs.parts[own] >= 0
            if (parts[held] >= 0).any():
                return None
            shifts[held], parts[held] = runs.shifts[own[held]], runs.parts[own[held]]
        return cls(starts, shifts, parts)

    def by_rank(self, ids: IdSet) -> "Runs":
        """The same map from ranks in `ids`, with runs joined where that leaves them continuous."""
        parts, rows, counts, _ = self.locate(ids)
        starts = offsets_of(counts)[:-1]  # type: ignore[arg-type]
        shifts = rows - starts
        new = np.concatenate([[True], (np.diff(parts) != 0) | (np.diff(shifts) != 0)])
        return Runs(starts[new], shifts[new], parts[new])

    def room(self, ids: Ints) -> Ints:
        """How many ids, from each of these on, lie in the same run."""
        past, unused = np.empty((2, len(ids)), np.int64)
        locate(self.starts, -np.append(self.starts[1:], END), self.parts, ids, past, unused)
        return -past

    def locate(self, ids: Selection) -> Located:
        if not isinstance(ids, IdSet):
            rows, parts = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
            return Located(parts, rows, None, not locate(*self, ids, rows, parts))
        if len(ids.edges) == 2:
            start, stop = ids.edges.tolist()
            first, end = self.starts.searchsorted([start + 1, stop]).tolist()
            cuts = np.concatenate([[start], self.starts[first:end], [stop]])
            parts, rows = self.parts[first - 1 : end], cuts[:-1] + self.shifts[first - 1 : end]
            return Located(parts, rows, cuts[1:] - cuts[:-1], bool(parts.min() >= 0))
        first_run = self.starts.searchsorted(ids.starts, side="right") - 1
        crossed = self.starts.searchsorted(ids.stops) - first_run
        run = expand_ranges(first_run, crossed)
        starts = np.maximum(self.starts[run], ids.starts.repeat(crossed))
        counts = np.diff(ids.ranks(starts), append=len(ids))
        parts = self.parts[run]
        return Located(parts, starts + self.shifts[run], counts, bool((parts >= 0).all()))


class Sheet:
    """Layers that hold the same ids on every axis but the first, so that rows hide whole rows."""

    def __init__(self, across: tuple[IdSet, ...]) -> None:
        self.across = across
        self.layers: list[tuple[Layer, int]] = []
        self.start, self.stop = END, 0
        """No id outside of these is held."""
        self._lookups = 0

    def add(self, layer: Layer, base: int) -> None:
        self.layers.append((layer, base))
        self.start, self.stop = min(self.start, layer.extent[0]), max(self.stop, layer.extent[1])

    @property
    def base(self) -> int:
        """The number of its first segment."""
        return self.layers[0][1]

    @cached_property
    def runs(self) -> Runs:
        return Runs.overlay([(layer.spans, base) for layer, base in self.layers])

    def by_rank(self, ids: IdSet) -> "Sheet":
        sheet = copy(self)
        sheet.runs = self.runs.by_rank(ids)
        sheet.start, sheet.stop = ids.rank(self.start), ids.rank(self.stop)
        return sheet

    def locate(self, ids: Selection) -> Located:
        # A sheet lasts for one version. Merging its layers pays off only if it is read a lot.
        if "runs" not in self.__dict__ and len(ids) < 1 << 16:
            self._lookups += len(self.layers) * (1 + len(ids) // 256)
            runs = sum(len(layer.spans.starts) for layer, _ in self.layers)
            if self._lookups * _RUNS_PER_LOOKUP < runs:
                return self._search_each_layer(ids.to_array() if isinstance(ids, IdSet) else ids)
        return self.runs.locate(ids)

    def _search_each_layer(self, ids: Ints) -> Located:
        parts, rows = np.full_like(ids, -1), np.zeros_like(ids)
        for layer, base in self.layers:
            spans = layer.spans
            run = spans.starts.searchsorted(ids, side="right") - 1
            hit = np.flatnonzero((run >= 0) & (ids < spans.stops[run]))
            parts[hit], rows[hit] = spans.parts[run[hit]] + base, ids[hit] + spans.shifts[run[hit]]
        return Located(parts, rows, None, bool((parts >= 0).all()))


def sheets_of(bands: Sequence[Layer], patches: Sequence[Layer]) -> list[Sheet]:
    """Group layers into as few sheets as keep their order. Segments are numbered across layers."""
    sheets: list[Sheet] = []
    by_ids: dict[tuple[IdSet, ...], Sheet] = {}
    base = 0
    for index, layer in enumerate([*bands, *patches]):
        across = layer.axes[1:]
        sheet = by_ids.get(across)
        if sheet is None or (index >= len(bands) and sheet is not sheets[-1]):
            sheet = by_ids[across] = Sheet(across)
            sheets.append(sheet)
        if len(layer.records):
            sheet.add(layer, base)
        base += len(layer.records)
    return sheets


class SheetIndex:
    """A strip is a run of sheets that lie side by side, and cut the same rows into segments alike.

    One lookup therefore serves all of a strip: only the segments' numbers differ, by a constant.
    Each append along a minor axis, and each write to other columns than the last, adds a sheet.
    """

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        bounds = [[(s.start, s.stop), *map(extent_of, s.across)] for s in sheets]
        self._bounds = np.array(bounds, dtype=np.int64).T
        self._strip = np.cumsum([0, *(not _continues(*pair) for pair in pairwise(sheets))]).tolist()

    def near(self, ids: Sequence[Selection]) -> list[list[int]]:
        """The numbers of the sheets that may hold some of the cells, oldest first, by strip."""
        if not self._bounds.size:
            return []
        starts, stops = self._bounds
        touched = np.ones(len(self._strip), dtype=bool)
        for wanted, start, stop in zip(ids, starts, stops, strict=True):
            if isinstance(wanted, IdSet) or len(touched) < _SHEETS_WORTH_SORTING:
                low, high = extent_of(wanted)
                touched &= (start < high) & (low < stop)
            else:
                ordered = np.sort(wanted)
                touched &= ordered.searchsorted(start) < ordered.searchsorted(stop)
        numbers = np.flatnonzero(touched).tolist()
        return [list(strip) for _, strip in groupby(numbers, self._strip.__getitem__)]


def extent_of(ids: Selection) -> tuple[int, int]:
    """The first id, and one more than the last."""
    if not len(ids):
        return END, 0
    if isinstance(ids, IdSet):
        return ids.edges.item(0), ids.edges.item(-1)
    return int(ids.min()), int(ids.max()) + 1


def _continues(before: Sheet, after: Sheet) -> bool:
    if not len(before.layers) == len(after.layers) == 1:
        return False
    sides = zip(before.across, after.across, strict=True)
    return _cut_alike(before.layers[0][0], after.layers[0][0]) and any(
        extent_of(left)[1] <= extent_of(right)[0] for left, right in sides
    )


def _cut_alike(first: Layer, second: Layer) -> bool:
    return first.axes[0] == second.axes[0] and first.cuts == second.cuts
