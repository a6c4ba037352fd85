"""`split`: disjoint datasets that share no row of a source, and where a row keeps its side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from typing import Any

import numpy as np

from tensorwell._dataset import versions
from tensorwell._dataset.keys import check_scalars, key_bits
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.choose import Reindex
from tensorwell._dataset.recipes.concat import Concat
from tensorwell._dataset.recipes.pack import Pack
from tensorwell._dataset.recipes.windows import Windows
from tensorwell._dataset.source_node import SourceNode
from tensorwell._dataset.structure import FieldKey, spelled
from tensorwell._model.columns import digest
from tensorwell._model.kinds.base import Rows
from tensorwell._model.rowset import RowSet
from tensorwell._order.permutation import derive, fractions_of, permuted_each, scramble
from tensorwell._sources.custom import CheckedSource
from tensorwell._util.arguments import proportions, whole_number
from tensorwell._util.arrays import Array, Ints
from tensorwell.errors import SchemaError

# Each run of this many rows is shared out in proportion, so sizes come out nearly exact.
_RUN = 100
_ROWS_AT_ONCE = 1 << 16
_COMPARED_ROWS = 8
_NO_IDS: Ints = np.empty(0, np.int64)
_REMEDIES = {
    "windows": (
        "split first, with by= naming a series or a period, and then make windows of each part, "
        "with the same by="
    ),
    "pack": "split first, and then pack each part",
    "concat": "give a row the same key in every dataset, or split first and concat the parts",
}


@dataclass(frozen=True)
class _Split:
    fractions: Sequence[float]
    seed: int
    by: list[FieldKey]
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

    def _sides_of_keys(self, key: bytes, columns: Iterable[Rows]) -> Array:
        hashes = np.zeros(1, dtype=np.uint64)
        for column in columns:
            hashes = scramble(hashes ^ key_bits(column).view(np.uint64), key)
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
        return self.in_parent(np.arange(self.length))


def _count_splits(node: Node, beneath: list[int]) -> int:
    return isinstance(node, _Part) + max(beneath, default=0)


def _spans(length: int) -> Iterator[Ints]:
    for start in range(0, length or 1, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, length))


def _keys(parent: Node, by: list[FieldKey]) -> Iterator[Iterable[Rows]]:
    """The keys, piece by piece. Ids stand in for positions, which a delete would shift."""
    indexes = [key for key in by if key in parent.indexes and _holds_positions(parent, key)]
    start = 0
    for batch in parent.scan(by):
        if indexes:
            rows = np.arange(start, start + len(batch[indexes[0]]))
            batch |= dict.fromkeys(indexes, parent.row_ids(rows))
            start += len(rows)
        yield batch.values()


def _holds_positions(parent: Node, key: FieldKey) -> bool:
    """A map may have made something else of an index."""
    if parent.index_shape:
        return False
    return np.array_equal(parent.whole([key])[0], parent.positions(np.arange(parent.length)))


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


def _ids(node: Node, rows: Ints, *, whole_runs: bool = False) -> dict[SourceNode, Ints]:
    """For each leaf, the ids of the rows that `rows` are made from, perhaps with repeats."""
    found: dict[SourceNode, list[Ints]] = {}
    pending = [(node, rows)]
    while pending:
        step, own = pending.pop()
        if isinstance(step, SourceNode):
            found.setdefault(step, []).append(step.row_ids(own))
        else:
            pending += step.drawn_from(own, whole_runs=whole_runs)
    return {leaf: np.concatenate(ids) for leaf, ids in found.items()}


def check_apart(
    parent: Node, sides: Array, count: int, sides_of_ids: Callable[[Ints], Array] | None
) -> None:
    """For recipes that use a source's row in several. `sides_of_ids` is None if keys decide.

    A delete regroups the rows of windows and packs, and a program that runs again knows nothing of
    the earlier grouping. So with versions, the sides must hold however the rows are grouped.
    """
    kinds = set(map(type, parent.walk()))
    recipe = "pack" if Pack in kinds else "windows" if Windows in kinds else "concat"
    if recipe == "concat" and (sides_of_ids or Concat not in kinds):
        return
    by_runs = sides_of_ids is None and versions.has_versions(parent)
    taken: dict[object, Ints] = {}
    for side in range(count):
        found = _ids(parent, np.flatnonzero(sides == side), whole_runs=by_runs)
        for leaf, ids in found.items():
            movable = leaf.source.pin is not None
            strays = sides_of_ids and movable and (sides_of_ids(ids) != side).any()
            if strays or np.isin(ids, taken.get(_data(leaf), _NO_IDS)).any():
                when = ", now or after an edit" if movable else ""
                raise SchemaError(
                    f"split cannot follow {recipe} here, as its parts would share rows of the "
                    f"source{when}; {_REMEDIES[recipe]}."
                )
        for leaf, ids in found.items():
            taken[_data(leaf)] = np.append(taken.get(_data(leaf), _NO_IDS), ids)


def check_no_crossing(before: Node, had: Ints, after: Node, has: Ints) -> None:
    """For a part of a split by keys, which goes from the rows `had` of one parent to `has`."""
    rest = np.ones(before.length, dtype=bool)
    rest[had] = False
    own, others, now = _ids(before, had), _ids(before, np.flatnonzero(rest)), _ids(after, has)
    for old, new in _moves(before, after):
        if not _has_ids(old):
            continue
        ids = now.get(new, _NO_IDS)
        gained = ids[~np.isin(ids, own.get(old, _NO_IDS))]
        if crossed := np.count_nonzero(np.isin(gained, others.get(old, _NO_IDS))):
            raise SchemaError(
                f"This part of a split cannot move from version {old.source.version} to "
                f"{new.source.version}, where changed keys would give it {crossed:,} of the other "
                "parts' rows. Split the dataset at that version, as in "
                f"ds.at({new.source.version}).split(...), and take every part from there."
            )


def check_in_place(before: Node, after: Node) -> None:
    """For a split by ids. A user's source has positions instead, which a delete shifts."""
    for old, new in _moves(before, after):
        shared = min(old.length, new.length)
        if _has_ids(old) or not shared:
            continue
        # A delete or an insert anywhere would shift the last rows.
        rows = np.arange(max(0, shared - _COMPARED_ROWS), shared)
        fields = [name for name in old.schema if name in new.schema]
        was, now = (leaf.source.read(rows, fields) for leaf in (old, new))
        if any(digest(was[name]) != digest(now[name]) for name in fields):
            raise SchemaError(
                f"This part of a split cannot move from version {old.source.version} to "
                f"{new.source.version}, where the source has other rows in the same positions; "
                "split with by= naming a field that identifies each row."
            )


def _has_ids(leaf: SourceNode) -> bool:
    return not isinstance(leaf.source, CheckedSource)


def _data(leaf: SourceNode) -> object:
    """Equal for leaves whose ids mean the same rows. A user's class may name all its data alike."""
    return leaf.source.identity if _has_ids(leaf) else leaf


def _moves(before: Node, after: Node) -> Sequence[tuple[SourceNode, SourceNode]]:
    pairs = dict.fromkeys(zip(versions.leaves(before), versions.leaves(after), strict=True))
    return [(old, new) for old, new in pairs if old is not new]
