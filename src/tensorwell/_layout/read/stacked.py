"""Reads rows that were appended while the columns grew, as by an outer join, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorwell._kernel import Table
from tensorwell._layout.fetch.streams import Streams
from tensorwell._layout.grid.ids import Selection, pieces
from tensorwell._layout.grid.locate import Runs, Sheet
from tensorwell._layout.grid.tiling import RowRuns
from tensorwell._util.arrays import Array, Ints, as_bytes
from tensorwell._util.ranges import expand_ranges, offsets_of


class Stack(NamedTuple):
    """The first `height` sheets, each of which holds only rows after those of the one before."""

    height: int
    runs: Runs
    owners: Ints
    """Each segment's sheet; and last, `height`, for a row that none holds."""


def stack_of(sheets: Sequence[Sheet], segments: int) -> Stack | None:
    height = reach = 0
    for sheet in sheets:
        if any(layer.stamp for layer, _ in sheet.layers):
            break
        if len(held := np.flatnonzero(sheet.runs.parts >= 0)):
            if sheet.runs.starts[held[0]] < reach:
                break
            reach = sheet.runs.starts[held[-1]] + 1
        height += 1
    if height < 2 or (runs := Runs.merged([sheet.runs for sheet in sheets[:height]])) is None:
        return None
    owners = np.full(segments + 1, height)
    for number, sheet in enumerate(sheets[:height]):
        for layer, base in sheet.layers:
            owners[base : base + len(layer.records)] = number
    return Stack(height, runs, owners)


class StackPlan:
    """For each sheet of a stack, the runs to copy from a row, and the gaps between them."""

    def __init__(self, stack: Stack, runs: Sequence[RowRuns | None], blank: Array) -> None:
        """`blank` is a row of the result that holds only the fill."""
        nothing = RowRuns(*np.empty((len(RowRuns._fields), 0), np.int64))
        each = [nothing if own is None else own for own in (*runs, None)]
        gaps = [_gaps(own, blank.size) for own in each]
        self._stack, self._blank = stack, Table(1)
        self._blank.attach(0, as_bytes(blank))
        self._runs = RowRuns(*map(np.concatenate, zip(*each, strict=True)))
        self._gaps = np.concatenate(gaps, axis=1)
        self._run_edges = offsets_of(np.array([len(own.place) for own in each]))
        self._gap_edges = offsets_of(np.array([own.shape[1] for own in gaps]))
        self.most_ranges = 1 + max(len(own.place) for own in each)

    def read(self, streams: Streams, heights: Ints, rows: Selection, step: int, out: Array) -> None:
        """Write every cell of `out`, `step` rows at a time. `heights` are the segments' rows."""
        cells, runs, data = out.size // len(out), self._runs, as_bytes(out)
        for first, piece in pieces(rows, step):
            parts, numbers = self._stack.runs.locate(piece).each_row()[:2]
            owners = self._stack.owners[parts]
            row, at = _ranges_of(owners, self._run_edges)
            held = parts[row]
            starts = runs.before[at] * heights[held] + runs.width[at] * numbers[row]
            targets = (first + row) * cells + runs.place[at]
            streams.copy(
                held, starts + runs.within[at], runs.length[at], out.itemsize, data, targets
            )
            row, at = _ranges_of(owners, self._gap_edges)
            zeros, targets = np.zeros_like(at), (first + row) * cells + self._gaps[0][at]
            self._blank.copy(zeros, zeros, self._gaps[1][at], out.itemsize, data, targets)


def _gaps(runs: RowRuns, cells: int) -> Ints:
    """The places and the lengths of what the runs leave of a row."""
    order = runs.place.argsort()
    starts = np.append(0, (runs.place + runs.length)[order])
    lengths = np.append(runs.place[order], cells) - starts
    return np.stack([starts, lengths])[:, lengths > 0]


def _ranges_of(owners: Ints, edges: Ints) -> tuple[Ints, Ints]:
    """Every range of each row's sheet: which row it is for, and its number."""
    counts = np.diff(edges)[owners]
    return np.arange(len(owners)).repeat(counts), expand_ranges(edges[owners], counts)
