"""Aggregates a tensor over the groups that a rank-1 tensor of labels makes."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorwell._core.support.names import suggest
from tensorwell._core.values.columns import Column, column_bytes, null_rows
from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._db.query.moments import STATISTICS, Moments
from tensorwell._db.query.read import read_block, reader_of
from tensorwell._db.query.source import TensorSource
from tensorwell._db.query.views import Cut
from tensorwell._db.state.paths import split_path
from tensorwell._db.state.snapshot import TensorNode
from tensorwell._layout.grid.ids import pieces
from tensorwell.errors import SchemaError

_BLOCK_CELLS = 1 << 17
_BLOCKS_PER_READ = 32
_BLOCK_BYTES = 8 << 20
_LABELS_PER_READ = 1 << 17
_ALLOWED = {"O": {"count", "first", "min", "max"}, "M": {"count", "first", "min", "max"}}
_ALLOWED["m"] = _ALLOWED["M"] | {"sum", "nnz"}


class GroupBy:
    """The rows of one dimension, grouped by their labels, at one version."""

    def __init__(self, cut: Cut, by: str) -> None:
        self._cut = cut
        self._labels = self._tensor(by)
        if len(self._labels.axes) != 1:
            raise SchemaError(
                f"Cannot group by {by!r}, which has {len(self._labels.axes)} axes; "
                "give a rank-1 tensor."
            )

    def _tensor(self, path: str) -> TensorNode:
        node = self._cut.reading.find(self._cut.workspace, split_path(path))
        if not isinstance(node, TensorNode):
            raise SchemaError(
                f"{path!r} is a workspace; groupby and agg take the name of a tensor."
            )
        return node

    def agg(self, tensor: str, statistics: str | Sequence[str]) -> tuple[Array, dict[str, Array]]:
        """The labels in ascending order, and each statistic with one row per label.

        The tensor is read a block at a time. Rows whose label or value is null are left out. For a
        nullable tensor, statistics that need a value are masked for groups that have none.

        Args:
            tensor: The name of a tensor that lies on the labels' dimension and is not ragged.
            statistics: One or more of `count`, `sum`, `nnz`, `min`, `max`, `first`, `mean`, `var`
                and `std`. The last two divide by the count.
        """
        several = isinstance(statistics, Iterable) and not isinstance(statistics, str)
        names: list[Any] = list(statistics) if several else [statistics]
        node, rows = self._tensor(tensor), self._labels.axes[0]
        self._check(node, tensor, names)
        source = TensorSource(self._cut, rows, {tensor: node.uid})
        shape = tuple(size or 0 for size in source.schema[tensor].shape)
        labels = self._distinct_labels()
        moments = Moments(len(labels), prod(shape), node.kind.dtype, names)
        with np.errstate(invalid="ignore"):
            for block, codes in self._blocks(source, tensor, labels, prod(shape)):
                moments.add(block, codes)
        results = {}
        for name in names:
            result: Any = (
                moments.counts
                if name == "count"
                else moments.result(name).reshape(len(labels), *shape)
            )
            if node.spec.nullable and name not in ("count", "sum", "nnz"):
                text = result.dtype.kind == "O"
                result = result if text else np.ma.MaskedArray(result, mask=False)
                result[moments.counts == 0] = None if text else np.ma.masked
            results[name] = result
        return labels, results

    def _check(self, node: TensorNode, path: str, names: list[str]) -> None:
        rows = self._labels.axes[0]
        grid = node.axes[: len(node.stored_order) if isinstance(rows, str) else 1]
        if rows not in grid or None in node.axes:
            raise SchemaError(
                f"Cannot aggregate {path!r} by {self._labels.name!r}; give a tensor that lies on "
                "the same dimension and is not ragged."
            )
        allowed = _ALLOWED.get(node.kind.dtype.kind, STATISTICS)
        for name in names:
            if not isinstance(name, str) or name not in allowed:
                raise SchemaError(
                    f"{path!r} holds {node.spec.dtype}, for which there is no statistic {name!r}; "
                    f"{suggest(name, sorted(allowed))}"
                )

    def _label_blocks(self) -> Iterator[tuple[Ints, Array]]:
        """Rows that have a label, and their labels."""
        for place, ids in pieces(self._cut.ids(self._labels.axes[0]), _LABELS_PER_READ):
            labels = read_block(self._cut.reading, self._labels, [ids])
            nulls = null_rows(labels) if self._labels.spec.nullable else np.zeros(len(ids), bool)
            yield np.flatnonzero(~nulls) + place, np.asarray(labels)[~nulls]

    def _distinct_labels(self) -> Array:
        if self._labels.kind.dtype.kind == "O":
            found = {label for _, labels in self._label_blocks() for label in labels.tolist()}
            return np.array(sorted(found), dtype=object)
        return np.unique(np.concatenate([np.unique(labels) for _, labels in self._label_blocks()]))

    def _blocks(
        self, source: TensorSource, name: str, distinct: Array, width: int
    ) -> Iterator[tuple[Column, Ints]]:
        """Blocks of flattened rows, each sorted by group, with the groups' numbers."""
        field = source.schema[name]
        numbers = (
            {label: n for n, label in enumerate(distinct)} if distinct.dtype.kind == "O" else {}
        )
        step = max(_BLOCK_CELLS // max(width, 1), 1)
        window = step * _BLOCKS_PER_READ
        if field.dtype.kind == "O":
            reader = reader_of(self._cut.reading, self._tensor(name))
            window = min(window, reader.rows_within(_BLOCK_BYTES))
        for rows, labels in self._label_blocks():
            codes = (
                np.array([numbers[label] for label in labels.tolist()])
                if numbers
                else distinct.searchsorted(labels)
            )
            if field.sparse:
                yield from _sparse_blocks(source, name, rows, codes, step)
                continue
            # Read in stored order, which is what a cold disk needs, and sort in memory.
            for start in range(0, len(rows), window):
                values = source.read(rows[start : start + window], [name])[name]
                order = codes[start : start + window].argsort(kind="stable")
                if field.nullable:
                    order = order[~null_rows(values)[order]]
                flat = np.asarray(values).reshape(len(values), width)
                for first in range(0, len(order), step):
                    some = order[first : first + step]
                    yield flat.take(some, axis=0), codes[start + some]


def _sparse_blocks(
    source: TensorSource, name: str, rows: Ints, codes: Ints, step: int
) -> Iterator[tuple[Column, Ints]]:
    """Sorted before reading, since each group in a block costs a dense row."""
    order = codes.argsort(kind="stable")
    start = 0
    while start < len(order):
        some = order[start : start + step]
        block = source.read(rows[some], [name])[name]
        yield block, codes[some]
        start += step
        step = max(min(step * 2, step * _BLOCK_BYTES // column_bytes(block)), 1)
