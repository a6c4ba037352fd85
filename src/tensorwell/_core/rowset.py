"""The rows that a filter kept."""

from typing import Any

import numpy as np

from tensorwell._core.dtypes import Array, Ints


class RowSet:
    """Ascending positions out of `range(total)`. It pickles as a bitmap where that is smaller."""

    def __init__(self, positions: Ints, total: int) -> None:
        self._positions = positions
        self.total = total

    @classmethod
    def from_mask(cls, mask: Array) -> "RowSet":
        return cls(np.flatnonzero(mask), len(mask))

    def __len__(self) -> int:
        return len(self._positions)

    def positions(self) -> Ints:
        """Every position. Do not write to the result."""
        return self._positions

    def take(self, ranks: Ints) -> Ints:
        """The `ranks`-th positions of the set."""
        return self._positions.take(ranks)

    def mask(self) -> Array:
        mask = np.zeros(self.total, dtype=bool)
        mask[self._positions] = True
        return mask

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self) * 64 < self.total:
            return RowSet, (self._positions, self.total)
        return _from_bitmap, (np.packbits(self.mask()), self.total)


def _from_bitmap(bitmap: Array, total: int) -> RowSet:
    return RowSet.from_mask(np.unpackbits(bitmap, count=total))
