"""`split`: disjoint datasets, where a row keeps its side as the data grows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from typing import Any

import numpy as np
from xxhash import xxh64_intdigest

from tensorwell._core.support.arguments import proportions, whole_number
from tensorwell._core.values.columns import Column
from tensorwell._core.values.digest import cell_bytes
from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._core.values.rowset import RowSet
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.leaks import check_apart, check_in_place, check_no_crossing
from tensorwell._dataset.recipes.reindex import Reindex
from tensorwell._dataset.sorting import check_scalars, known_values
from tensorwell._dataset.structure import Key, spelled
from tensorwell._order.hashing import derive, fractions_of, scramble
from tensorwell._order.permutation import permuted_each
from tensorwell.errors import SchemaError

# Each run of this many rows is shared out in proportion, so sizes come out nearly exact.
_RUN = 100
_ROWS_AT_ONCE = 1 << 16
_UNKNOWN_KEY = np.iinfo(np.int64).min
_NANOSECONDS = {
    unit: int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))
    for unit in ("D", "h", "m", "s", "ms", "us", "ns")
}


@dataclass(frozen=True)
class _Split:
    fractions: Sequence[float]
    seed: int
    by: list[Key]
    side: int = 0

    def choose(self, parent: Node) -> RowSet:
        return RowSet.from_mask(self.sides(parent) == self.side)

    def sides(self, parent: Node) -> Array:
        # With an earlier split's draws, the rows that it kept would all lean to one side.
        key = derive(b"", "split", self.seed, parent.fold(_count_splits))
        by_ids = None if self.by else partial(self._sides_of_ids, key)
        if by_ids is None:
            pieces = [self._sides_of_keys(key, columns) for columns in _keys(parent, self.by)]
        else:
            pieces = [by_ids(parent.row_ids(rows)) for rows in _spans(parent.length)]
        sides = np.concatenate(pieces)
        check_apart(parent, sides, len(self.fractions), by_ids)
        return sides

    def _sides_of_keys(self, key: bytes, columns: Iterable[Column]) -> Array:
        hashes = np.zeros(1, dtype=np.uint64)
        for column in columns:
            hashes = scramble(hashes ^ _key_bits(column).view(np.uint64), key)
        return self._sides_of_draws(fractions_of(hashes))

    def _sides_of_ids(self, key: bytes, ids: Ints) -> Array:
        runs, within = np.divmod(ids, _RUN)
        places = permuted_each(within, _RUN, key, runs)
        return self._sides_of_draws((places + fractions_of(scramble(runs, key))) / _RUN)

    def _sides_of_draws(self, draws: Array) -> Array:
        """`draws` are numbers from 0 to 1."""
        bounds = np.cumsum(self.fractions)
        bounds = bounds[:-1] / bounds[-1]
        sides: Array = bounds.searchsorted(draws, "right").astype(np.min_scalar_type(len(bounds)))
        return sides

    def describe(self) -> str:
        return f"split({self.fractions}, seed={self.seed}, by=[{spelled(self.by)}])[{self.side}]"


class _Part(Reindex):
    rule: _Split

    def over(self, *parents: Node) -> Node:
        (before,), (after,) = self.parents, parents
        moved = _Part(after, self.rule)
        if self.rule.by:
            check_no_crossing(before, self._chosen(), after, moved._chosen())
        else:
            check_in_place(before, after)
        return moved

    def _chosen(self) -> Ints:
        return self._in_parent(np.arange(self.length))


def _count_splits(node: Node, beneath: list[int]) -> int:
    return isinstance(node, _Part) + max(beneath, default=0)


def _spans(length: int) -> Iterator[Ints]:
    for start in range(0, length or 1, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, length))


def _keys(parent: Node, by: list[Key]) -> Iterator[Iterable[Column]]:
    """The keys, piece by piece. Ids stand in for positions, which a delete would shift."""
    indexes = [key for key in by if key in parent.indexes and _holds_positions(parent, key)]
    start = 0
    for batch in parent.scan(by):
        if indexes:
            rows = np.arange(start, start + len(batch[indexes[0]]))
            batch |= dict.fromkeys(indexes, parent.row_ids(rows))
            start += len(rows)
        yield batch.values()


def _holds_positions(parent: Node, key: Key) -> bool:
    """A map may have made something else of an index."""
    if parent.index_shape:
        return False
    return np.array_equal(parent.whole([key])[0], parent.positions(np.arange(parent.length)))


def _key_bits(column: Column) -> Ints:
    """Equal values give equal bits, so a key keeps its side when its dtype is widened."""
    values, unknown = known_values(column)
    if values.dtype.kind in "Oc":
        hashes = [xxh64_intdigest(cell_bytes(cell)) for cell in values.tolist()]
        bits = np.array(hashes, dtype=np.uint64).view(np.int64)
    elif values.dtype.kind == "f":
        bits = _float_bits(values.astype(np.float64))
    elif values.dtype.kind in "mM":
        bits = _nanoseconds(values)
    else:
        bits = values.astype(np.int64)
    return np.where(unknown, _UNKNOWN_KEY, bits)


def _float_bits(values: Array) -> Ints:
    """A whole number counts as the integer that it equals."""
    whole = (np.abs(values) < 2.0**63) & (np.floor(values) == values)
    return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))


def _nanoseconds(times: Array) -> Ints:
    """Modulo 2**64. Which unit a table's times come in depends on the release of pandas."""
    kind, unit = times.dtype.kind, np.datetime_data(times.dtype)[0]
    if unit not in _NANOSECONDS:
        unit = "D" if unit in ("Y", "M", "W") else "ns"
    return times.astype(f"{kind}8[{unit}]").astype(np.int64) * _NANOSECONDS[unit]


def split(parent: Node, fractions: Any, seed: int, by: Any) -> list[Node]:
    parent.check_rows_may_change("split")
    shares = proportions(fractions, "split's fractions")
    if not isclose(sum(shares), 1, abs_tol=1e-6):
        raise SchemaError(f"split's fractions {shares} sum to {sum(shares):g}; make them sum to 1.")
    keys = [] if by is None else parent.find(by, "split's by")
    check_scalars(parent, keys, "split's by")
    rule = _Split(shares, whole_number(seed, "split's seed", most=2**128), keys)
    sides = rule.sides(parent)
    return [
        _Part(parent, replace(rule, side=side), RowSet.from_mask(sides == side))
        for side in range(len(shares))
    ]
