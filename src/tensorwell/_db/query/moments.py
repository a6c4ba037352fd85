"""Sums, extremes and moments of groups of rows, added up a block at a time."""

from collections.abc import Collection
from typing import Any

import numpy as np

from tensorwell._model.field import is_float
from tensorwell._model.kinds.base import Rows
from tensorwell._model.kinds.text import cells_column
from tensorwell._util.arrays import Array, DType, Ints

_EXTREMES = {"min": np.minimum, "max": np.maximum}


def sum_dtype(dtype: DType) -> DType:
    widest = {"b": np.int64, "i": np.int64, "u": np.uint64, "c": np.complex128}
    return dtype if dtype.kind in "OmM" else np.dtype(widest.get(dtype.kind, np.float64))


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
        types = {"sum": sum_dtype(dtype), "nnz": np.int64, "min": dtype, "max": dtype}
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
