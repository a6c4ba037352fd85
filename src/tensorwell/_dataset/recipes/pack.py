"""`pack`: a ragged field's rows end to end, cut into rows of one length."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tensorwell._dataset import versions
from tensorwell._dataset.node import Node, ReadRequest, blocks_through, schema_bytes
from tensorwell._dataset.structure import FieldKey, Flat, label
from tensorwell._model.columns import column_of, digest
from tensorwell._model.field import Field
from tensorwell._model.filters import Filter
from tensorwell._model.kinds.base import Rows
from tensorwell._model.labels import Labels
from tensorwell._util.arguments import whole_number
from tensorwell._util.arrays import Array, Ints, is_masked
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import expand_ranges, offsets_of, split_by_size, take_ranges
from tensorwell.errors import SchemaError

_ADDED = "segment_ids", "positions"
# Rows are read whole, however little of them is wanted, so long ones are read a few at a time.
_MOST_EXCESS = 4
_SMALLEST_READ_BYTES = 256 << 10


class Pack(Node):
    """A packed row is made of segments, each a piece of one of the parent's rows."""

    def __init__(self, parent: Node, name: str, width: int) -> None:
        sizes = np.concatenate([_lengths(name, batch[name]) for batch in parent.scan([name])])
        self._documents = np.flatnonzero(sizes)
        self._edges = offsets_of(sizes[self._documents])
        self._parent, self._name, self._width = parent, name, width
        field = parent.schema[name]
        self._tail = [size or 0 for size in field.shape[1:]]
        schema = {name: Field(field.dtype, (width, *self._tail))}
        schema |= dict.fromkeys(_ADDED, Field("int32", (width,)))
        super().__init__([parent], int(self._edges[-1]) // width, schema)
        self.row_bytes = schema_bytes(schema)
        self.index_shape = (width, *parent.index_shape)
        self.indexes = set()

    def _segments(self, rows: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each segment's row in the parent, its start there, its length and its number from 1."""
        begins = rows * self._width
        first = self._edges.searchsorted(begins, side="right") - 1
        counts = self._edges.searchsorted(begins + self._width) - first
        pieces, begins = expand_ranges(first, counts), begins.repeat(counts)
        starts = np.maximum(self._edges[pieces], begins)
        lengths = np.minimum(self._edges[pieces + 1], begins + self._width) - starts
        numbers = pieces - first.repeat(counts) + 1
        return self._documents[pieces], starts - self._edges[pieces], lengths, numbers

    def read(self, request: ReadRequest, keys: Sequence[FieldKey]) -> Flat:
        documents, starts, lengths, numbers = self._segments(request.rows)
        shape, batch = (len(request.rows), self._width), {}
        for key in keys:
            if key == "segment_ids":
                batch[key] = numbers.astype(np.int32).repeat(lengths).reshape(shape)
            elif key == "positions":
                firsts = offsets_of(lengths)[:-1].astype(np.int32).repeat(lengths)
                batch[key] = (np.arange(len(firsts), dtype=np.int32) - firsts).reshape(shape)
            else:
                values = self._values(request, documents, starts, lengths)
                batch[key] = values.reshape(*shape, *self._tail)
        return batch

    def _values(self, request: ReadRequest, documents: Ints, starts: Ints, lengths: Ints) -> Array:
        distinct, which = np.unique(documents, return_inverse=True)
        cell, dtype = prod(self._tail), self.schema[self._name].dtype
        starts, lengths = starts * cell, lengths * cell

        def taken(span: slice, at: Ints | slice) -> Array:
            read = self._parent.read(request.spread(distinct[span]), [self._name])
            rows = column_of(read[self._name]).as_ragged()
            firsts = rows.offsets[which[at] - span.start] + starts[at]
            return take_ranges(rows.values, firsts, lengths[at])

        pieces, targets = self._documents.searchsorted(distinct), offsets_of(lengths)
        sizes = (self._edges[pieces + 1] - self._edges[pieces]) * cell
        budget = max(_MOST_EXCESS * int(targets[-1]), _SMALLEST_READ_BYTES // dtype.itemsize)
        if sizes.sum() <= budget:
            return taken(slice(0, None), slice(None))
        values = np.empty(targets[-1], dtype)
        for span in split_by_size(sizes, budget):
            at = np.flatnonzero((which >= span.start) & (which < span.stop))
            values[expand_ranges(targets[at], lengths[at])] = taken(span, at)
        return values

    def over(self, *parents: Node) -> Node:
        return Pack(parents[0], self._name, self._width)

    def _labels(self) -> Labels:
        if (own := self._parent.labels.get(self._name)) is None:
            return {}
        return {self._name: replace(own, axes=own.axes and (None, *own.axes[1:]), row_dim=None)}

    def positions(self, rows: Ints) -> Ints:
        documents, _, lengths, _ = self._segments(rows)
        positions = self._parent.positions(documents).repeat(lengths, axis=0)
        return positions.reshape(len(rows), *self.index_shape)

    def row_ids(self, rows: Ints) -> Ints:
        return self._parent.row_ids(self._documents[rows]) if self._keeps_ids else rows

    @cached_property
    def _one_to_one(self) -> bool:
        return bool((np.diff(self._edges) == self._width).all())

    @cached_property
    def _keeps_ids(self) -> bool:
        """Without versions no row moves, and a seed's split goes by the packed rows' numbers."""
        return self._one_to_one and versions.has_versions(self)

    def drawn_from(self, rows: Ints, *, whole_runs: bool) -> Iterable[tuple[Node, Ints]]:
        if whole_runs and len(rows) and not self._one_to_one:
            return [(self._parent, self._documents)]
        return [(self._parent, self._segments(rows)[0])]

    def weigh(self, rows: Ints, keys: Sequence[FieldKey] | None = None) -> int:
        return 0  # Neighbouring rows share their documents, whose tokens they hold once.

    def read_ahead(self, rows: Ints, keys: Sequence[FieldKey]) -> None:
        if self._name in keys:
            self._parent.read_ahead(self._segments(rows)[0], [self._name])

    def matching(self, condition: Filter) -> Array:
        raise SchemaError(
            "A tensor filter selects stored rows, not packed ones; filter before pack, or with a "
            "function from a batch to a mask."
        )

    def blocks(self) -> int | Ints | None:
        first = self._edges.searchsorted(np.arange(self.length) * self._width, side="right") - 1
        return blocks_through(self._parent, self._documents[first])

    def describe(self) -> str:
        return f"pack({self._name}, {self._width})"

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return digest(self._edges)


def _lengths(name: str, rows: Rows) -> Ints:
    ragged = column_of(rows).as_ragged()
    if is_masked(ragged.values) and np.ma.is_masked(ragged.values):
        raise SchemaError(f"A row of {name!r} holds a null item; replace it in a map before pack.")
    return ragged.shapes[:, 0]


def pack(parent: Node, field: Any, length: Any) -> Node:
    parent.check_rows_may_change("pack")
    width = whole_number(length, "pack's length", least=1, most=2**31 - 1)
    key = parent.find_one(field, "pack")
    found = parent.schema[key]
    if not found.shape or None in found.shape[1:] or found.sparse or not isinstance(key, str):
        raise SchemaError(
            f"pack needs a field of a flat dict whose rows differ in their first axis only, but "
            f"{label(key)} is {found}."
        )
    if key in _ADDED:
        raise SchemaError(f"pack adds a field named {key!r} itself; rename yours with map.")
    return Pack(parent, key, width)
