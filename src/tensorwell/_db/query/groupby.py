"""Aggregates a tensor over the groups that a rank-1 tensor of labels makes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorwell._db.query.read import read_block, reader_of
from tensorwell._db.query.source import TensorSource
from tensorwell._db.query.views import ViewSelection
from tensorwell._db.state.snapshot import TensorNode, split_path
from tensorwell._layout.grid.ids import pieces
from tensorwell._model.columns import column_of
from tensorwell._model.field import is_float
from tensorwell._model.kinds.base import Rows
from tensorwell._model.kinds.text import cells_column
from tensorwell._model.spans import weighed_spans
from tensorwell._util.arguments import suggest
from tensorwell._util.arrays import Array, DType, Ints
from tensorwell.errors import SchemaError

_BLOCK_CELLS = 1 << 17
_BLOCKS_PER_READ = 32
_BLOCK_BYTES = 8 << 20
_LABELS_PER_READ = 1 << 17
_ALLOWED = {"O": {"count", "first", "min", "max"}, "M": {"count", "first", "min", "max"}}
_ALLOWED["m"] = _ALLOWED["M"] | {"sum", "nnz"}
STATISTICS = ("count", "sum", "nnz", "min", "max", "first", "mean", "var", "std")
_EXTREMES = {"min": np.minimum, "max": np.maximum}


class GroupBy:
    """The rows of one dimension, grouped by their labels, at one version."""

    def __init__(self, cut: ViewSelection, by: str) -> None:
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

        The tensor is read a block at a time. Rows whose label or value is null are left out, and so
        is each null inside a row, though `count` counts that row. For a nullable tensor, statistics
        that need a value are masked where a group has none.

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
        summing = MomentsByCell if node.spec.null_items else Moments
        moments = summing(len(labels), prod(shape), node.kind.dtype, names)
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
                result[moments.lacking(shape)] = None if text else np.ma.masked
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
            nulls = (
                column_of(labels).null_rows()
                if self._labels.spec.nullable
                else np.zeros(len(ids), bool)
            )
            yield np.flatnonzero(~nulls) + place, np.asarray(labels)[~nulls]

    def _distinct_labels(self) -> Array:
        if self._labels.kind.dtype.kind == "O":
            found = {label for _, labels in self._label_blocks() for label in labels.tolist()}
            return np.array(sorted(found), dtype=object)
        return np.unique(np.concatenate([np.unique(labels) for _, labels in self._label_blocks()]))

    def _blocks(
        self, source: TensorSource, name: str, distinct: Array, width: int
    ) -> Iterator[tuple[Rows, Ints]]:
        """Blocks of flattened rows, each sorted by group, with the groups' numbers."""
        field, has_null_items = source.schema[name], self._tensor(name).spec.null_items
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
                yield from _sparse_blocks(source, name, rows, codes)
                continue
            # Read in stored order, which is what a cold disk needs, and sort in memory.
            for start in range(0, len(rows), window):
                values = source.read(rows[start : start + window], [name])[name]
                order = codes[start : start + window].argsort(kind="stable")
                if field.nullable:
                    order = order[~column_of(values).null_rows()[order]]
                flat = (values if has_null_items else np.asarray(values)).reshape(
                    len(values), width
                )
                for first in range(0, len(order), step):
                    some = order[first : first + step]
                    yield flat.take(some, axis=0), codes[start + some]


def _sparse_blocks(
    source: TensorSource, name: str, rows: Ints, codes: Ints
) -> Iterator[tuple[Rows, Ints]]:
    """Sorted before reading, since each group in a block costs a dense row."""
    order = codes.argsort(kind="stable")

    def weigh(places: Ints) -> int:
        return source.weigh(rows[order[places]], [name])

    for span in weighed_spans(len(order), 1, len(order), _BLOCK_BYTES, weigh):
        yield source.read(rows[order[span]], [name])[name], codes[order[span]]


class Moments:
    """Variance joins each block's mean and squared deviations, which loses no precision.

    Values are taken relative to their group's first, so a large common offset costs none either.
    """

    def __init__(self, groups: int, width: int, dtype: DType, wanted: Collection[str]) -> None:
        self._wanted = set(wanted)
        self._float = (
            np.result_type(np.float64 if is_float(dtype) else dtype, np.float64)
            if dtype.kind not in "OmM"
            else dtype
        )
        exact = {"b": np.int64, "i": np.int64, "u": np.uint64, "m": dtype}.get(dtype.kind)
        types = {"sum": exact or self._float, "nnz": np.int64, "min": dtype, "max": dtype}
        types = {name: kind for name, kind in types.items() if name in self._wanted}
        if self._wanted & {"mean", "var", "std"}:
            types |= {"mean": self._float, "squares": np.float64}
        if self._wanted & {"first", "mean", "var", "std"}:
            types["first"] = dtype
        self._totals = {name: np.zeros((groups, width), kind) for name, kind in types.items()}
        self.counts = np.zeros(groups, dtype=np.int64)

    def add(self, block: Rows, codes: Ints) -> None:
        """Add rows, dense or sparse, which are sorted by their groups' numbers `codes`."""
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        groups, counts = codes[starts], np.diff(starts, append=len(codes))
        reduce = _DenseBlock if isinstance(block, np.ndarray) else _SparseBlock
        rows, totals, before = reduce(block, starts, counts), self._totals, self.counts[groups]
        new = before == 0
        if "first" in totals:
            totals["first"][groups[new]] = rows.dense(starts[new])
        if "sum" in totals:
            totals["sum"][groups] += rows.sum(totals["sum"].dtype)
        if "nnz" in totals:
            totals["nnz"][groups] += rows.nonzero()
        for name in _EXTREMES.keys() & totals.keys():
            found = rows.extreme(_EXTREMES[name])
            found[~new] = _EXTREMES[name](found[~new], totals[name][groups[~new]])
            totals[name][groups] = found
        if "mean" in totals:
            spread = bool(self._wanted & {"var", "std"})
            mean, squares = rows.moments(self._origin(groups), spread)
            weight = (counts / (before + counts))[:, None]
            old = totals["mean"][groups]
            if spread:
                totals["squares"][groups] += (
                    squares + abs(mean - old) ** 2 * weight * before[:, None]
                )
            totals["mean"][groups] = old * (1 - weight) + mean * weight
        self.counts[groups] += counts

    def _origin(self, groups: Any) -> Array:
        first: Array = self._totals["first"][groups].astype(self._float)
        first[~np.isfinite(first)] = 0
        return first

    def result(self, name: str) -> Array:
        if name == "mean":
            return np.asarray(self._totals["mean"] + self._origin(slice(None)))
        if name in ("var", "std"):
            variance: Array = self._totals["squares"] / np.maximum(self.counts, 1)[:, None]
            return np.sqrt(variance) if name == "std" else variance
        return np.asarray(self._totals[name])

    def lacking(self, shape: tuple[int, ...]) -> Array:
        """A mask of the results, each of that shape, to which no value has been added."""
        return np.asarray(self.counts == 0)


class MomentsByCell:
    """For rows with nulls inside. Each cell of each group is a group, with a count of its own."""

    def __init__(self, groups: int, width: int, dtype: DType, wanted: Collection[str]) -> None:
        self._cells = Moments(groups * width, 1, dtype, wanted)
        self.counts = np.zeros(groups, dtype=np.int64)

    def add(self, block: Rows, codes: Ints) -> None:
        np.add.at(self.counts, codes, 1)
        # Column by column, so that the values of one group's cell lie together.
        present, width = ~cells_column(block).null_cells().T, block.shape[1]
        cell_codes = codes * width + np.arange(width)[:, None]
        self._cells.add(np.asarray(block).T[present][:, None], cell_codes[present])

    def result(self, name: str) -> Array:
        return self._cells.result(name)

    def lacking(self, shape: tuple[int, ...]) -> Array:
        return self._cells.lacking(()).reshape(len(self.counts), *shape)


class _DenseBlock:
    def __init__(self, block: Array, starts: Ints, counts: Ints) -> None:
        self._block, self._starts, self._counts = block, starts, counts

    def _each(self, operation: np.ufunc, values: Array, dtype: Any = None) -> Array:
        if values.size < 4096 * len(self._starts):
            return np.asarray(operation.reduceat(values, self._starts, dtype=dtype))
        # reduceat walks down columns, which is several times slower on wide rows.
        return np.stack(
            [operation.reduce(rows, dtype=dtype) for rows in np.split(values, self._starts[1:])]
        )

    def dense(self, rows: Ints) -> Array:
        return self._block[rows]

    def sum(self, dtype: DType) -> Array:
        return self._each(np.add, self._block, None if dtype.kind == "m" else dtype)

    def nonzero(self) -> Array:
        return self._each(np.add, self._block.astype(bool), np.int64)

    def extreme(self, operation: np.ufunc) -> Array:
        return self._each(operation, self._block)

    def moments(self, origin: Array, spread: bool) -> tuple[Array, Any]:
        values = self._block.astype(origin.dtype)
        values -= self._per_row(origin)
        mean = self._each(np.add, values) / self._counts[:, None]
        if not spread:
            return mean, None
        values -= self._per_row(mean)
        values *= values.conj()
        return mean, self._each(np.add, values.real)

    def _per_row(self, per_group: Array) -> Array:
        return per_group if len(per_group) == 1 else per_group.repeat(self._counts, axis=0)


class _SparseBlock:
    def __init__(self, block: Rows, starts: Ints, counts: Ints) -> None:
        self._block, self._counts = block, counts[:, None]
        self._shape = len(starts), block.shape[1]
        group = np.arange(len(starts)).repeat(counts).repeat(np.diff(block.indptr))
        self._cells = group * block.shape[1] + block.indices
        self._zeros = self._counts - self._each(
            np.add, np.int64(1), np.zeros(self._shape, np.int64)
        )

    def _each(self, operation: np.ufunc, values: Any, start: Array) -> Array:
        operation.at(start.reshape(-1), self._cells, values)
        return start

    def _total(self, values: Array) -> Array:
        return self._each(np.add, values, np.zeros(self._shape, values.dtype))

    def dense(self, rows: Ints) -> Array:
        return np.asarray(self._block[rows].toarray())

    def sum(self, dtype: DType) -> Array:
        return self._total(self._block.data.astype(dtype))

    def nonzero(self) -> Array:
        return self._total((self._block.data != 0).astype(np.int64))

    def extreme(self, operation: np.ufunc) -> Array:
        start = np.zeros(self._shape, self._block.dtype)
        start.reshape(-1)[self._cells] = self._block.data
        start[self._zeros > 0] = 0
        return self._each(operation, self._block.data, start)

    def moments(self, origin: Array, spread: bool) -> tuple[Array, Any]:
        values = self._block.data.astype(origin.dtype) - origin.reshape(-1)[self._cells]
        mean = (self._total(values) - self._zeros * origin) / self._counts
        if not spread:
            return mean, None
        squares = self._total(abs(values - mean.reshape(-1)[self._cells]) ** 2)
        return mean, squares + self._zeros * abs(mean + origin) ** 2
