"""What reading a column needs, whatever its cells are like."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from tensorwell._layout.fetch.files import DataFiles
from tensorwell._layout.fetch.streams import Streams
from tensorwell._layout.grid.ids import IdSet, Selection, as_array, pieces
from tensorwell._layout.grid.layers import Layer, StoredColumn
from tensorwell._layout.grid.locate import SheetIndex, sheets_of
from tensorwell._layout.grid.segments import SEGMENT, SEGMENT_BYTES, SEGMENT_ROWS
from tensorwell._layout.summaries import Indexes
from tensorwell._model.kinds.base import CellFormat, Cells
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import offsets_of, split_by_size


def _keep(layers: Sequence[Layer], ends: list[int], part: int, lease: object) -> None:
    layers[bisect_right(ends, part)].keep(lease)


class InCopies(NamedTuple):
    """With the rows of `segments` laid end to end from `firsts`, `rows` are wanted at `places`."""

    places: Ints
    segments: Ints
    firsts: Ints
    rows: Ints


class ColumnReader(ABC):
    """Reads one column at one version. Thread-safe."""

    def __init__(self, files: DataFiles, column: StoredColumn, format: CellFormat) -> None:
        self.format = format
        self.sheets = sheets_of(column.bands, column.patches)
        layers = [layer.records for layer in column.layers]
        self.segments: Array = (
            layers[0] if len(layers) == 1 else np.frombuffer(b"".join(layers), dtype=SEGMENT)  # type: ignore[arg-type]
        )
        self._files = files
        self._keep = partial(_keep, column.layers, list(accumulate(map(len, layers))))
        self._streams = Streams(files, self.segments["data"], format.fill, self._keep)

    @cached_property
    def _index_streams(self) -> Streams:
        return Streams(self._files, self.segments["index"], keep=self._keep)

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self._index_streams)

    @cached_property
    def _has_copy(self) -> Array | None:
        """For each segment of a matrix, and last for none, whether it is stored by columns too."""
        found = np.append(self.segments["index"]["size"] > 0, False)
        return found if found.any() and len(self.sheets[0].across) == 1 else None

    def _in_copies(self, parts: Ints, rows: Ints) -> InCopies | None:
        """Those of the located rows whose segments have a copy, if there are any."""
        if self._has_copy is None or not len(places := np.flatnonzero(self._has_copy[parts])):
            return None
        segments = np.flatnonzero(np.bincount(parts[places]))
        firsts, starts = offsets_of(self.segment_rows[segments]), np.empty_like(self.segment_rows)
        starts[segments] = firsts[:-1]
        return InCopies(places, segments, firsts, starts[parts[places]] + rows[places])

    @cached_property
    def segment_rows(self) -> Ints:
        return np.ascontiguousarray(self.segments["rows"])

    def by_rank(self, ids: IdSet) -> Self:
        """A reader that takes ranks in `ids` on the first axis, which saves a lookup per row."""
        reader = copy(self)
        reader.sheets = [sheet.by_rank(ids) for sheet in self.sheets]
        reader.__dict__.pop("_strips", None)
        return reader

    @cached_property
    def _strips(self) -> SheetIndex:
        return SheetIndex(self.sheets)

    @abstractmethod
    def read(self, ids: Sequence[Selection]) -> Cells:
        """The cells at the product of `ids`, one selection per axis, in new memory."""

    @abstractmethod
    def read_ahead(self, ids: Sequence[Selection]) -> None:
        """Ask the system to start reading those cells from disk."""

    def blocks(self, ids: Sequence[IdSet]) -> Iterator[IdSet]:
        """`ids[0]` in pieces of about one segment's worth."""
        for _, rows in pieces(ids[0], SEGMENT_ROWS):
            members = as_array(rows)
            # Half, since joining the planes and offsets of a segment copies it.
            for piece in split_by_size(self.row_costs(members), SEGMENT_BYTES // 2):
                yield IdSet.of(members[piece])

    def row_costs(self, ids: Ints) -> Ints:
        """For each id of the first axis, the average bytes of a row in its segments."""
        costs = np.full(len(ids), 8 + len(self.format.fill))
        for sheet in self.sheets:
            parts = sheet.locate(ids).parts
            costs += np.where(parts < 0, 0, self._row_costs[parts])
        return costs

    @cached_property
    def even_row_cost(self) -> int | None:
        """The greatest of `row_costs`, if no segment's rows are much smaller."""
        costs = self._row_costs[:-1]
        if len(self.sheets) != 1 or not len(costs) or 4 * costs.max() > 5 * costs.min():
            return None
        return int(costs.max()) + 8 + len(self.format.fill)

    @property
    def stored_bytes(self) -> int:
        return int(self._streams.sizes.sum())

    def rows_within(self, budget: int) -> int:
        """About how many rows fit in `budget` bytes, in the segment where they are largest."""
        return max(budget // max(int(self._row_costs.max()), 1), 1)

    @cached_property
    def _row_costs(self) -> Ints:
        return np.append(self._streams.sizes // self.segment_rows, 0)
