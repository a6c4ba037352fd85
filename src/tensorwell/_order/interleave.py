"""Deals places out to several sources in proportion: whose each is, and how many that has had."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from math import lcm

import numpy as np

from tensorwell._kernel import interleave
from tensorwell._order.permutation import derive, fractions_of, scramble, word
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.cache import Recent
from tensorwell._util.ranges import expand_ranges, groups_of, offsets_of

_LONGEST_EXACT_PERIOD = 1 << 16
_LONGEST_PERIOD = 1 << 20
_FEWEST_ROUNDED_SLOTS = 256
SMALLEST_SHARE = 1 / _LONGEST_PERIOD
ENDLESS = 1 << 62
_BLOCK = 1 << 14
_INDEX_BITS, _TIME_BITS = 26, 37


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


class Dealer(ABC):
    """Turns of `size` places each, without end. Immutable and thread-safe."""

    size: int

    @abstractmethod
    def deal_turn(self, turn: int, places: Ints) -> tuple[Ints, Ints]:
        """Each place's source, and how many earlier places of any turn that source has."""

    @abstractmethod
    def _last_edge(self, turn: int, place: int) -> tuple[int, Ints]:
        """A place shortly before this one, where the sources' counts are known, and those."""

    def deal(self, places: Ints) -> tuple[Ints, Ints]:
        """As `deal_turn`, counting through turn after turn."""
        turn = int(places.min(initial=ENDLESS)) // self.size
        if places.max(initial=0) < (turn + 1) * self.size:
            return self.deal_turn(turn, places - turn * self.size)
        turns, within = np.divmod(places, self.size)
        sources, offsets = np.empty_like(places), np.empty_like(places)
        for turn, where in groups_of(turns):
            sources[where], offsets[where] = self.deal_turn(turn, within[where])
        return sources, offsets

    def counts(self, reached: int) -> Ints:
        """How many of the first `reached` places each source has."""
        turn, place = divmod(reached, self.size)
        edge, counts = self._last_edge(turn, place)
        sources, _ = self.deal_turn(turn, np.arange(edge, place))
        return counts + np.bincount(sources, minlength=len(counts))


class Even(Dealer):
    """Period after period of a pattern, with the same quotas in every turn.

    Were every period alike, a rank that takes every second place could miss a source. So period
    `j` starts at a slot that moves on by the golden ratio, which spreads evenly over any stride.
    """

    def __init__(self, pattern: Pattern, size: int, key: bytes | None) -> None:
        self.size, self._pattern, self._key = size, pattern, key
        self._quotas = np.array(pattern.quotas(size))

    def deal_turn(self, turn: int, places: Ints) -> tuple[Ints, Ints]:
        pattern = self._pattern
        phase = 0 if self._key is None else int(word(derive(self._key, turn)))
        # A last, partial period is the same in every turn, and so then are the quotas.
        periods = self.size // pattern.period
        sources, offsets = np.empty_like(places), np.empty_like(places)
        interleave(*pattern.tables, phase, periods, places, sources, offsets)
        if turn:
            offsets += (turn * self._quotas)[sources]
        return sources, offsets

    def _last_edge(self, turn: int, place: int) -> tuple[int, Ints]:
        periods = place // self._pattern.period
        return periods * self._pattern.period, turn * self._quotas + periods * self._pattern.counts


class Scattered(Dealer):
    """Each source comes once in each of its equal intervals, at a random point of it.

    So it is spread as evenly as in a pattern, but never in the same company. `counts` are those of
    one period, where a source's slot `j` is due at `(j + lags) / counts`. Places are worked out
    a block at a time.
    """

    def __init__(self, counts: Ints, size: int, key: bytes, lags: Array | float = 0.5) -> None:
        self.size, self._counts, self._key = size, counts, key
        self._lags, self._period = np.broadcast_to(lags, len(counts)), int(counts.sum())
        # Whole periods, where they fit, so that each holds exactly its proportions.
        self._block, self._whole = max(_BLOCK, 2 * len(counts)), size
        if self._period <= self._block:
            self._block -= self._block % self._period
            self._whole -= size % self._period
        self._blocks = Recent(4)

    def _due_within(self, reached: int) -> Ints:
        """As `Pattern.quotas`, without its tables."""
        periods, rest = divmod(reached, self._period)
        counts, lags, slack = self._counts, self._lags, len(self._counts) + 1
        if not rest:
            return periods * counts
        surely, at_most = (
            np.ceil(counts * (end / self._period) - lags).astype(np.int64).clip(0, counts)
            for end in (rest - slack, rest + slack)
        )
        owners = np.arange(len(counts)).repeat(at_most - surely)
        due = (expand_ranges(surely, at_most - surely) + lags[owners]) / counts[owners]
        first = owners[due.argsort(kind="stable")[: rest - surely.sum()]]
        due_in_rest: Ints = surely + np.bincount(first, minlength=len(counts))
        return periods * counts + due_in_rest

    def _dealt(self, turn: int, start: int) -> tuple[Ints, Ints]:
        stop = min(start + self._block, self._whole) if start < self._whole else self.size
        before, after = (self._due_within(turn * self.size + edge) for edge in (start, stop))
        quotas, index = after - before, np.arange(stop - start)
        owners = np.arange(len(quotas)).repeat(quotas)
        ranks = index - offsets_of(quotas)[owners]
        times = fractions_of(scramble(index, derive(self._key, turn, start)))
        times += ranks
        times *= (2.0**_TIME_BITS / np.maximum(quotas, 1))[owners]
        # Plain integers sort several times faster than argsort does.
        index |= np.minimum(times.astype(np.int64), 2**_TIME_BITS - 1) << _INDEX_BITS
        index.sort()
        index &= 2**_INDEX_BITS - 1
        return owners[index], (ranks + before[owners])[index]

    def _starts(self, places: Ints) -> Ints:
        return np.where(places < self._whole, places - places % self._block, self._whole)

    def deal_turn(self, turn: int, places: Ints) -> tuple[Ints, Ints]:
        sources, offsets = np.empty_like(places), np.empty_like(places)
        for start, where in groups_of(self._starts(places)):
            dealt = self._blocks.get((turn, start), partial(self._dealt, turn, start))
            within = places[where] - start
            sources[where], offsets[where] = dealt[0][within], dealt[1][within]
        return sources, offsets

    def _last_edge(self, turn: int, place: int) -> tuple[int, Ints]:
        edge = self._starts(np.array([place])).item()
        return edge, self._due_within(turn * self.size + edge)
