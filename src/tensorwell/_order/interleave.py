"""Several sources' rows in exact proportion within fixed periods."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm

import numpy as np

from tensorwell._kernel import interleave
from tensorwell._order.permutation import derive, word
from tensorwell._order.samplers import Sampler
from tensorwell._util.arrays import Ints
from tensorwell._util.ranges import offsets_of, partitioned

_LONGEST_EXACT_PERIOD = 1 << 16
_LONGEST_PERIOD = 1 << 20
_FEWEST_ROUNDED_SLOTS = 256
SMALLEST_SHARE = 1 / _LONGEST_PERIOD


def slots_per_period(shares: Sequence[float]) -> list[int]:
    """Whole numbers in the proportion of `shares`, which sum to 1; rounded only if they must be."""
    near = [Fraction(share).limit_denominator(_LONGEST_EXACT_PERIOD) for share in shares]
    period = lcm(*(fraction.denominator for fraction in near))
    exact = all(abs(a - b) <= 1e-7 * b for a, b in zip(near, shares, strict=True))
    if exact and period <= _LONGEST_EXACT_PERIOD:
        return [int(fraction * period) for fraction in near]
    wanted = max(_LONGEST_EXACT_PERIOD, _FEWEST_ROUNDED_SLOTS / min(shares))
    return [max(1, round(share * min(wanted, _LONGEST_PERIOD))) for share in shares]


class Pattern:
    """One period, with each source's slots spread evenly over it."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts: Ints = np.array(counts, dtype=np.int64)
        self.period = int(self.counts.sum())
        due = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        by_slot = due.argsort(kind="stable")
        slots, edges = by_slot.argsort(), offsets_of(self.counts)
        owners = np.repeat(np.arange(len(counts)), counts)[by_slot]
        self.tables = owners, by_slot - edges[owners], slots, edges
        # Each source's slots, ascending.
        self.slots: list[Ints] = np.split(slots, edges[1:-1])

    def quotas(self, length: int) -> list[int]:
        """How many of the first `length` places each source gets."""
        periods, rest = divmod(length, self.period)
        return [periods * len(slots) + int(slots.searchsorted(rest)) for slots in self.slots]

    def natural_length(self, sizes: Sequence[int]) -> int:
        """The places in an epoch that uses up one source and repeats no row of any."""

        def place_of(row: int, slots: Ints) -> int:
            periods, rest = divmod(row, len(slots))
            return periods * self.period + int(slots[rest])

        pairs = list(zip(sizes, self.slots, strict=True))
        used_up = min(place_of(size - 1, slots) + 1 for size, slots in pairs)
        first_repeat = min(place_of(size, slots) for size, slots in pairs)
        proportional = min(size * self.period // len(slots) for size, slots in pairs)
        return min(max(proportional, used_up), first_repeat)


class Interleaved(Sampler):
    """Rows of the sources laid end to end. Each pass takes the next quota of each source's stream.

    Were every period alike, a rank that takes every second place could miss a source. So period
    `j` starts at a slot that moves on by the golden ratio, which spreads evenly over any stride.
    """

    carries_on = True

    def __init__(
        self, size: int, pattern: Pattern, orders: Sequence[Sampler], key: bytes | None
    ) -> None:
        self.size, self._pattern, self._orders, self._key = size, pattern, orders, key
        self._quotas = pattern.quotas(size)
        self._firsts = offsets_of(np.array([order.size for order in orders])).tolist()

    def rows(self, turn: int, places: Ints) -> Ints:
        pattern = self._pattern
        phase = 0 if self._key is None else int(word(derive(self._key, turn)))
        # A last, partial period is the same in every pass, and so then are the quotas.
        partial = self.size // pattern.period
        sources, offsets = np.empty_like(places), np.empty_like(places)
        interleave(*pattern.tables, phase, partial, places, sources, offsets)
        rows = np.empty_like(places)
        for source, where, own in partitioned(sources, offsets, len(self._orders)):
            drawn = self._orders[source].stream(turn * self._quotas[source], own)
            rows[where] = drawn + self._firsts[source]
        return rows

    @property
    def reach(self) -> int:
        shares = zip(self._orders, self._pattern.counts.tolist(), strict=True)
        return int(min(order.reach * self._pattern.period // count for order, count in shares))
