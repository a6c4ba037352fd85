"""Compaction: the same ids, order and values, in one band of large segments per column."""

from collections.abc import Sequence

import numpy as np

from tensorwell._core.kinds.base import VALUES
from tensorwell._core.values.dtypes import Array
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import Index, Rewrite
from tensorwell._db.state.snapshot import Snapshot, TensorNode
from tensorwell._db.write.merge import copy_rows, is_affordable, layer_writer
from tensorwell._layout.grid.ids import EMPTY, EVERY, IdSet
from tensorwell._layout.grid.layers import moved
from tensorwell._layout.grid.segments import SEGMENT, SEGMENT_BYTES, SEGMENT_ROWS, file_key
from tensorwell._layout.summaries import SMALLEST_INDEXED, key_dtype
from tensorwell.errors import SchemaError


class _Plan:
    """Which of a column's segments can stay as they are."""

    def __init__(self, snapshot: Snapshot, tensor: TensorNode, name: str) -> None:
        self.tensor, self.name, self.column = tensor, name, tensor.columns[name]
        layers, (major, *minor) = self.column.layers, tensor.stored_axes
        self.ranks = snapshot.open_ids(major)
        self.across = tuple(
            IdSet.union([layer.axes[index] for layer in layers]) & snapshot.ids(axis)
            for index, axis in enumerate(minor if name == VALUES else (), start=1)
        )
        held = IdSet.union([layer.covered for layer in layers]) & self.ranks
        self.rows = held if all(map(len, self.across)) else EMPTY
        self.records, self.first, self.stop = self._sound_segments()
        self.keep = ~self._worth_merging()

    def _sound_segments(self) -> tuple[Array, Array, Array]:
        """Segments that nothing hides and that hold no deleted row, with the ids that they span."""
        bands = [band for band in self.column.bands if band.axes[1:] == self.across]
        others = IdSet.union([layer.covered for layer in self.column.layers if layer not in bands])
        found = [(np.empty(0, SEGMENT), np.empty(0, np.int64), np.empty(0, np.int64))]
        for band in bands:
            records = band.records
            starts, rows = np.ascontiguousarray(records["start"]), records["rows"]
            first, stop = band.axes[0].take(starts), band.axes[0].take(starts + rows - 1) + 1
            stale = IdSet.union([others, band.covered - self.ranks])
            sound = stale.ranks(stop) == stale.ranks(first)
            sound &= self.ranks.ranks(stop) - self.ranks.ranks(first) == rows
            if self.tensor.indexed and self.name == VALUES:
                sound &= (records["index"]["size"] > 0) | (rows < SMALLEST_INDEXED)
            found.append((records[sound], first[sound], stop[sound]))
        records, first, stop = map(np.concatenate, zip(*found, strict=True))
        order = first.argsort()
        return records[order], first[order], stop[order]

    def _worth_merging(self) -> Array:
        """Small segments next to another small one, or to rows that are rewritten anyway."""
        records = self.records
        small = (records["data"]["size"] < SEGMENT_BYTES // 4) & (
            records["rows"] < SEGMENT_ROWS // 4
        )
        loose = self.ranks.rank_runs(
            self.rows - IdSet.of_runs(self.first[~small], self.stop[~small])
        )
        first = self.ranks.ranks(self.first)
        return np.asarray(small & (loose.holds(first - 1) | loose.holds(first + records["rows"])))

    @property
    def is_needed(self) -> bool:
        column = self.column
        if sum(len(layer.segments) for layer in column.layers) == self.keep.sum():
            return len(column.bands) > 1
        return bool(self.tensor.spec.sparse) or is_affordable(
            [self.rows, *self.across], column.layers
        )

    def freed_files(self) -> set[str]:
        kept = set(self.records["data"][self.keep].tolist())
        streams = (s for layer in self.column.layers for s in layer.records["data"].tolist())
        return {file_key(*stream[:2]) for stream in streams if stream not in kept}

    def leave(self, files: set[str]) -> None:
        """Also move what shares a file with rewritten data, so that gc can remove that file."""
        shared = [file_key(*stream[:2]) in files for stream in self.records["data"].tolist()]
        self.keep &= ~np.array(shared, dtype=bool)

    def carry_out(self, transaction: Transaction) -> None:
        tensor, kept = self.tensor, np.flatnonzero(self.keep)
        runs = self.ranks.rank_runs(self.rows - IdSet.of_runs(self.first[kept], self.stop[kept]))
        steps = list(
            zip(runs.starts.tolist(), runs.stops.tolist(), [-1] * len(runs.starts), strict=True)
        )
        steps += [(self.ranks.rank(self.first.item(index)), 0, index) for index in kept.tolist()]
        writer = layer_writer(transaction, tensor, self.name)
        for start, stop, index in sorted(steps):
            if index < 0:
                ids = [self.ranks.slice(start, stop), *self.across]
                copy_rows(transaction, tensor, self.name, ids, writer, self.ranks)
            else:
                record = self.records[index : index + 1]
                writer.reuse(moved(record, start - record["start"].item()))
        transaction.node(tensor.uid)
        transaction.note(About.LAYOUT, tensor.uid)
        lengths = tuple(len(band.segments) for band in self.column.bands)
        band = writer.layer((self.ranks, *self.across))
        rewrite = Rewrite(tensor.uid, self.name, band, lengths, self.column.clock)
        transaction.apply(rewrite, f"compact {transaction.describe(tensor.uid)}")


def compact(transaction: Transaction, tensors: Sequence[TensorNode]) -> int:
    """Returns how many of the tensors were rewritten."""
    snapshot = transaction.snapshot
    plans = [_Plan(snapshot, tensor, name) for tensor in tensors for name in tensor.columns]
    freed = {key for plan in plans if plan.is_needed for key in plan.freed_files()}
    rewritten = set()
    for plan in plans:
        plan.leave(freed)
        if plan.is_needed:
            plan.carry_out(transaction)
            plan.tensor.readers.clear()  # Lets go of the old files' maps.
            rewritten.add(plan.tensor.uid)
    return len(rewritten)


def create_index(transaction: Transaction, tensor: TensorNode) -> None:
    label = transaction.describe(tensor.uid)
    if len(tensor.axes) != 1 or not (tensor.kind.dtype.kind == "O" or key_dtype(tensor.kind.dtype)):
        raise SchemaError(
            f"Cannot index {label} ({tensor.spec.dtype}, {len(tensor.axes)} axes); an index needs "
            "one axis of real numbers, times, strings or bytes."
        )
    if tensor is not transaction.base.nodes.get(tensor.uid) or transaction.ops:
        # The rewrite describes this transaction's own changes, which other commits would shift.
        transaction.note_cells(tensor.uid, [EVERY])
        transaction.length(tensor.axes[0])
    if not tensor.indexed:
        transaction.apply(Index(tensor.uid), f"index {label}")
    compact(transaction, [transaction.snapshot.nodes[tensor.uid]])
