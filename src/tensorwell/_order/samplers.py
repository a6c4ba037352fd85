"""Samplers: which row comes at each place of each pass over the data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from tensorwell._order.permutation import derive, permuted
from tensorwell._util.arrays import Ints
from tensorwell._util.ranges import groups_of


class Sampler(ABC):
    """Passes of `size` places each. Immutable and thread-safe."""

    size: int
    # Whether a pass holds rows that the others lack, so that none may be left unfinished.
    carries_on = False

    @abstractmethod
    def rows(self, turn: int, places: Ints) -> Ints:
        """The rows at these places of pass number `turn`. May return `places` itself."""

    def stream(self, first: int, offsets: Ints) -> Ints:
        """The rows at `first + offsets`, counting through pass after pass."""
        turn, skipped = divmod(first, self.size)
        places = offsets + skipped if skipped else offsets
        if not len(places) or places.max() < self.size:
            return self.rows(turn, places)
        later, places = np.divmod(places, self.size)
        for extra, where in groups_of(later):
            places[where] = self.rows(turn + extra, places[where])
        return places

    @property
    def reach(self) -> int:
        """How many places ahead other blocks come into use, or 0 if there is no such distance."""
        return 0


@dataclass(frozen=True)
class InOrder(Sampler):
    size: int

    def rows(self, turn: int, places: Ints) -> Ints:
        return places

    def stream(self, first: int, offsets: Ints) -> Ints:
        places = offsets + first % self.size
        return places % self.size if len(places) and places.max() >= self.size else places


@dataclass(frozen=True)
class Shuffled(Sampler):
    size: int
    key: bytes

    def rows(self, turn: int, places: Ints) -> Ints:
        return permuted(places, self.size, derive(self.key, turn))
