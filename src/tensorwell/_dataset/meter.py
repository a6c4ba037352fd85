"""Reads in spans of bounded size, where only reading shows how large rows are."""

from collections.abc import Iterator

import numpy as np

from tensorwell._core.values.columns import Column, column_bytes

_FASTEST_GROWTH = 16
_SAMPLED_ROWS = 32


class Meter:
    """Adds up what the sources give for one span."""

    def __init__(self) -> None:
        self.nbytes = 0

    def add(self, column: Column) -> None:
        # Text is measured cell by cell, so a sample stands for it.
        if isinstance(column, np.ndarray) and column.dtype.hasobject:
            step = len(column) // _SAMPLED_ROWS + 1
            self.nbytes += column_bytes(column[::step]) * step
        else:
            self.nbytes += column_bytes(column)


def metered_spans(total: int, unit: int, most: int, budget: int) -> Iterator[tuple[slice, Meter]]:
    """Consecutive spans of `range(total)`, at least one. Read each with its meter.

    A span is a multiple of `unit` rows: up to `most`, and as many as fit `budget` bytes if they
    are like those of the span before.
    """
    start, units = 0, 1
    while start < (total or 1):
        meter, stop = Meter(), start + units * unit
        yield slice(start, min(stop, total)), meter
        fitting = budget * units // (meter.nbytes or 1)
        start, units = stop, max(1, min(fitting, most // unit, units * _FASTEST_GROWTH))
