"""Which version each tensor of a filter is read at."""

from dataclasses import replace
from typing import Any

from tensorwell._core.filters import Condition, Filter, conditions_in, with_conditions
from tensorwell._db.commit.reading import Reading
from tensorwell._db.query.operand import Operand


def operands_of(condition: Filter) -> list[Operand]:
    sides = (
        s for leaf in conditions_in(condition._expression) for s in (leaf.tensor, leaf.operand)
    )
    return [side for side in sides if isinstance(side, Operand)]


def contrasts_versions(condition: Filter) -> bool:
    """Whether it sets the database's own tensors against a past version.

    A view's tensor counts only beside its own twin: other tensors just narrow the view further.
    """
    operands = operands_of(condition)
    own = {operand.uid for operand in operands if not operand.pinned}
    return bool(own) and any(o.pinned and (not o.of_view or o.uid in own) for o in operands)


def with_present(condition: Filter, present: Reading) -> Filter:
    """The filter with its unpinned tensors read at `present`, whichever version it is used on."""

    def placed(side: Any) -> Any:
        is_own = isinstance(side, Operand) and not side.pinned
        return replace(side, present=present) if is_own else side

    def change(leaf: Condition) -> Condition:
        return Condition(placed(leaf.tensor), leaf.symbol, placed(leaf.operand))

    return Filter(with_conditions(condition._expression, change))


def pins_of(
    condition: Filter, reading: Reading, rerun_from: int | None
) -> dict[Operand, Reading | None]:
    """Where to read each operand. None stands for `reading`, on which the filter is used.

    A dataset that was made at the version `rerun_from` takes the tensors of that version along to
    other versions, unless the filter is there to compare the two.
    """
    operands = operands_of(condition)
    named = {o: o.pinned.snapshot.version for o in operands if o.pinned}
    if not contrasts_versions(condition):
        return {o: None if named.get(o) == rerun_from else o.pinned for o in operands}
    if rerun_from not in (None, reading.snapshot.version):
        return {o: o.pinned for o in operands}
    latest = None
    if rerun_from in named.values() and not reading.within:
        latest = Reading(reading.connection, reading.connection.log.head())
    return {o: o.pinned or o.present or latest for o in operands}
