"""Finds the few sheets that a read touches, among the thousands that a column can have.

Each append along a minor axis, and each write to other columns than the last, adds a sheet.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from tensorwell._layout.grid.ids import END, IdSet, Selection
from tensorwell._layout.grid.layers import Layer
from tensorwell._layout.grid.locate import Sheet

_SHEETS_WORTH_SORTING = 16


class Strips:
    """A strip is a run of sheets that lie side by side, and cut the same rows into segments alike.

    One lookup therefore serves all of a strip: only the segments' numbers differ, by a constant.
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
