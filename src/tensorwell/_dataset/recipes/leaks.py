"""Refuses a split under which a source's row could be on two sides."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorwell._core.values.digest import digest
from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._dataset import versions
from tensorwell._dataset.leaf import Leaf
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.concat import Concat
from tensorwell._dataset.recipes.pack import Pack
from tensorwell._dataset.recipes.windows import Windows
from tensorwell._sources.custom import CheckedSource
from tensorwell.errors import SchemaError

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


def _ids(node: Node, rows: Ints, *, whole_runs: bool = False) -> dict[Leaf, Ints]:
    """For each leaf, the ids of the rows that `rows` are made from, perhaps with repeats."""
    found: dict[Leaf, list[Ints]] = {}
    pending = [(node, rows)]
    while pending:
        step, own = pending.pop()
        if isinstance(step, Leaf):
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


def _has_ids(leaf: Leaf) -> bool:
    return not isinstance(leaf.source, CheckedSource)


def _data(leaf: Leaf) -> object:
    """Equal for leaves whose ids mean the same rows. A user's class may name all its data alike."""
    return leaf.source.identity if _has_ids(leaf) else leaf


def _moves(before: Node, after: Node) -> Sequence[tuple[Leaf, Leaf]]:
    pairs = dict.fromkeys(zip(versions.leaves(before), versions.leaves(after), strict=True))
    return [(old, new) for old, new in pairs if old is not new]
