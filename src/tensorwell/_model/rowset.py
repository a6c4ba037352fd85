"""The rows that a filter kept."""

from typing import Any

import numpy as np

from tensorwell._util.arrays import Array, Ints

_GROUP_BITS = 5
_GROUP = 1 << _GROUP_BITS


class RowSet:
    """Ascending positions out of `range(total)`. It pickles as a bitmap where that is smaller.

    In memory, each position is a narrow offset from the first of its group: one or two bytes, and
    two look-ups, where a bitmap would have to count bits for each row. A group that spans too much
    is listed in full instead, and has a negative base that indexes that list from its end.
    """

    def __init__(self, positions: Ints, total: int) -> None:
        self.total, self._count = total, len(positions)
        whole = len(positions) - len(positions) % _GROUP
        groups = positions[:whole].reshape(-1, _GROUP)
        spans = groups[:, -1] - groups[:, 0]

        def cost(dtype: Any) -> int:
            listed = np.count_nonzero(spans > np.iinfo(dtype).max)
            return int(np.iinfo(dtype).bits * len(spans) + 64 * listed)

        dtype: Any = min((np.uint8, np.uint16, np.uint32), key=cost)
        wide = np.flatnonzero(spans > np.iinfo(dtype).max)
        self._listed = np.append(groups[wide], positions[whole:])
        self._bases = np.append(groups[:, 0], 0)
        offsets = np.empty((len(self._bases), _GROUP), dtype)
        np.subtract(groups, groups[:, :1], out=offsets[:-1], casting="unsafe")
        wide = np.append(wide, len(groups))
        self._bases[wide] = np.arange(len(wide)) * _GROUP - len(self._listed)
        offsets[wide] = np.arange(_GROUP)
        self._offsets = offsets.reshape(-1)[: self._count]

    @classmethod
    def from_mask(cls, mask: Array) -> "RowSet":
        return cls(np.flatnonzero(mask), len(mask))

    def __len__(self) -> int:
        return self._count

    def positions(self) -> Ints:
        return self._resolved(self._bases.repeat(_GROUP)[: self._count], self._offsets)

    def take(self, ranks: Ints) -> Ints:
        """The `ranks`-th positions of the set."""
        return self._resolved(self._bases.take(ranks >> _GROUP_BITS), self._offsets.take(ranks))

    def _resolved(self, found: Ints, offsets: Array) -> Ints:
        found += offsets
        listed = (found < 0).nonzero()
        found[listed] = self._listed[found[listed]]
        return found

    def mask(self) -> Array:
        mask = np.zeros(self.total, dtype=bool)
        mask[self.positions()] = True
        return mask

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self) * 64 < self.total:
            return RowSet, (self.positions(), self.total)
        return _from_bitmap, (np.packbits(self.mask()), self.total)


def _from_bitmap(bitmap: Array, total: int) -> RowSet:
    return RowSet.from_mask(np.unpackbits(bitmap, count=total).view(bool))
