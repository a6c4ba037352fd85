"""Reads in spans of bounded size, where rows differ in size."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from tensorwell._model.columns import column_of
from tensorwell._model.kinds.base import Rows
from tensorwell._util.arrays import Ints

Weigh: TypeAlias = Callable[[Ints], int]
"""About how many bytes some rows take, without reading them."""

_FASTEST_GROWTH = 16
_SAMPLED_CELLS = 32
_WEIGHED_ROWS = 256
_PROFILED_PLACES, _PROFILED_ROWS = 64, 4


def sampled_bytes(column: Rows) -> int:
    """As `Column.nbytes`. Text is measured cell by cell, so a sample stands for it."""
    if isinstance(column, np.ndarray) and column.dtype.hasobject:
        step = len(column) // _SAMPLED_CELLS + 1
        return column_of(column[::step]).nbytes() * step
    return column_of(column).nbytes()


class Meter:
    """Adds up what the sources give for one span."""

    def __init__(self) -> None:
        self.nbytes = 0

    def add(self, column: Rows) -> None:
        self.nbytes += sampled_bytes(column)


class Profile:
    """The sizes of a column's rows, where only reading shows them, from places all along it."""

    def __init__(self, length: int, read: Callable[[int, int], Rows]) -> None:
        count = min(_PROFILED_ROWS, length)
        places = np.linspace(0, length - count, min(_PROFILED_PLACES, length // 16 + 2))
        self._starts = np.unique(places.astype(np.int64))
        found = [
            column_of(read(at, at + count)).nbytes() // (count or 1) for at in self._starts.tolist()
        ]
        self._sizes = np.maximum(found, [*found[1:], 0])

    def weigh(self, rows: Ints) -> int:
        return int(self._sizes[self._starts.searchsorted(rows, side="right") - 1].sum())


def units_within(budget: int, weigh: Weigh, start: int, stop: int, unit: int) -> int:
    """How many units of the rows from `start` to `stop` fit in `budget` bytes. At least 1."""
    units = -(-(stop - start) // unit)
    while units > 1:
        count = min(units * unit, stop - start)
        # Odd, so as not to keep in step with rows that alternate.
        sample = np.arange(start, start + count, count // _WEIGHED_ROWS | 1)
        if (weight := weigh(sample) * count // len(sample)) <= budget:
            return units
        units = min(units * 3 // 4, max(units // _FASTEST_GROWTH, units * budget // weight))
    return 1


def weighed_spans(total: int, unit: int, most: int, budget: int, weigh: Weigh) -> Iterator[slice]:
    """Consecutive spans of `range(total)`, in multiples of `unit` rows, and up to `most`."""
    start, units = 0, max(1, most // unit)
    while start < total:
        reach = min(total, start + max(unit, min(most, units * unit * _FASTEST_GROWTH)))
        units = units_within(budget, weigh, start, reach, unit)
        yield slice(start, start := min(reach, start + units * unit))


def metered_spans(
    total: int, unit: int, most: int, budget: int, weigh: Weigh
) -> Iterator[tuple[slice, Meter]]:
    """As `weighed_spans`, but at least one. Read each with its meter.

    They start small, and also fit `budget` if their rows are like those of the span before.
    """
    start, units = 0, 1
    while start < (total or 1):
        units = units_within(budget, weigh, start, min(start + units * unit, total), unit)
        meter, stop = Meter(), start + units * unit
        yield slice(start, min(stop, total)), meter
        fitting = budget * units // (meter.nbytes or 1)
        start, units = stop, max(1, min(fitting, most // unit, units * _FASTEST_GROWTH))
