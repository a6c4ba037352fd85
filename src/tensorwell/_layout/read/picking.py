"""Keeps some columns of sparse rows, in one pass over their entries."""

from typing import NamedTuple

import numpy as np

from tensorwell._kernel import pick_columns
from tensorwell._layout.grid.ids import IdSet, Selection, as_array
from tensorwell._layout.grid.tiling import overlaps
from tensorwell._util import buffers
from tensorwell._util.arrays import Array, Ints

_LONGEST_TABLE = 1 << 24


class Picker(NamedTuple):
    """The columns of these ascending `ranks` go to `places`. The rest is as the kernel takes it."""

    ranks: Ints
    places: Ints
    table: Array
    width: int

    @classmethod
    def of(cls, held: IdSet, wanted: Selection) -> "Picker | None":
        """None if no column is wanted, one is twice, or they are too far apart for a table."""
        if len(wanted) > _LONGEST_TABLE or (found := overlaps([held], [wanted])) is None:
            return None
        ranks, places = map(as_array, found[0])
        order = ranks.argsort(kind="stable")
        ranks, places = ranks[order], places[order]
        if ranks[-1] - ranks[0] >= _LONGEST_TABLE or not np.diff(ranks).all():
            return None
        table = np.full(ranks[-1] - ranks[0] + 1, -1, np.int32)
        table[ranks - ranks[0]] = places
        return cls(ranks, places, table, len(wanted) if (np.diff(places) < 0).any() else 0)

    def pick(self, offsets: Ints, ranks: Array) -> tuple[Ints, Array, Ints]:
        """The rows' new offsets, and each kept entry's place and old number. Spoils `ranks`."""
        kept, ends = buffers.empty([len(ranks)], offsets.dtype), np.empty_like(offsets)
        pick_columns(offsets, ranks, self.table, self.ranks.item(0), self.width, kept, ends)
        return ends, ranks[: ends[-1]].copy(), kept[: ends[-1]]
