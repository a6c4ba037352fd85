"""A tensor as a filter refers to it: the version that it is read at, and its constants."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np

from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._model.casting import cast, time_scalar
from tensorwell._model.field import is_float
from tensorwell._model.filters import Condition, Filter, conditions_in, with_conditions
from tensorwell._model.foreign import is_missing, unwrap
from tensorwell._model.kinds.base import Kind
from tensorwell._model.positions import Positions
from tensorwell._util.arrays import Array
from tensorwell.errors import SchemaError


@dataclass(frozen=True, eq=False, repr=False)
class Operand:
    """Without `pinned`, the tensor is read at whichever version the filter is used on.

    `picks` holds a view's selection on each dimension that it narrows. `present` is where to read
    a tensor that is not pinned, when its filter sets it against the past and is used on the past.
    """

    database: str
    uid: str
    label: str
    pinned: SnapshotReader | None = None
    picks: Mapping[str, Positions] = field(default_factory=dict)
    of_view: bool = False
    present: SnapshotReader | None = None

    def __repr__(self) -> str:
        return self.label


def family(kind: Kind) -> str:
    """Values can be compared within one family."""
    if kind.dtype.kind in "OmM":
        return kind.spec.dtype.partition("[")[0]
    return "number"


def constant_for(kind: Kind, value: Any, label: str) -> Any:
    """`value` in a form that NumPy compares with the tensor's values."""
    value = unwrap(value)
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if value is None or value is np.ma.masked:
        raise SchemaError(f"{label} cannot be compared with {value}; use is_null().")
    if kind.dtype.kind in "mM":
        with suppress(SchemaError):
            moment = time_scalar(value, kind.dtype)
            if isinstance(moment, kind.dtype.type):
                return moment
    elif kind.dtype.kind == "O":
        if isinstance(value, str if kind.spec.dtype == "string" else bytes):
            return value
    elif isinstance(value, int) and abs(value) >= 2**63 and kind.dtype.kind not in "iu":
        # NumPy raises OverflowError for some of these.
        return float(value) if abs(value) < 2**1023 else np.inf if value > 0 else -np.inf
    elif isinstance(value, Number | np.bool_) and not isinstance(value, np.timedelta64):
        return value
    elif isinstance(value, np.generic) and is_float(value.dtype):
        return float(value)
    raise SchemaError(
        f"{label} holds {kind.spec.dtype}, and cannot be compared with {value!r:.80}; give one "
        "value of that kind (a time without a zone), or another rank-1 tensor, or use isin()."
    )


def in_own_unit(kind: Kind, symbol: str, moment: Any, label: str) -> tuple[str, Any]:
    """The same comparison with a time in the tensor's unit.

    NumPy would convert both sides to the finer unit, where either can overflow unnoticed.
    """
    dtype = kind.dtype
    if (stored := as_stored(kind, moment)) is not None:
        return symbol, stored[()]
    if not np.can_cast(moment.dtype, dtype, "same_kind"):
        raise SchemaError(
            f"{label} holds {dtype}, and cannot be compared with {moment!r}, since months and "
            "years have no one length; give a value in the tensor's unit."
        )
    if symbol in ("==", "!="):
        return symbol, np.array("NaT", dtype)[()]
    below = "<" in symbol
    if np.can_cast(moment.dtype, dtype) and np.datetime_data(dtype)[0] not in ("Y", "M", "W"):
        last = np.iinfo(np.int64).max
        if moment.astype(np.int64) < 0:
            return "<" if below else ">=", np.array(-last).astype(dtype)[()]
        return "<=" if below else ">", np.array(last).astype(dtype)[()]
    return "<=" if below else ">", moment.astype(dtype)


def members_for(kind: Kind, values: Any, label: str) -> Array:
    """The distinct values in the tensor's dtype, without those that it cannot hold."""
    values = unwrap(values)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise SchemaError(f"isin on {label} needs a list of values, not {values!r:.80}.")
    if kind.dtype.kind != "O":
        with suppress(SchemaError, ValueError):
            whole = values if isinstance(values, np.ndarray) else None
            if whole is None and set(map(type, values := list(values))) == {int}:
                whole = np.array(values)
            if whole is not None and not np.ma.is_masked(whole) and whole.dtype.kind != "f":
                return np.unique(cast(np.asarray(whole), kind.dtype))
    items = values.ravel() if isinstance(values, np.ndarray) else values
    present = (item for item in items if not is_missing(item))
    constants = [constant_for(kind, item, label) for item in present]
    if kind.dtype.kind == "O":
        return np.array(sorted(set(constants)), dtype=object)
    held = [member for item in constants if (member := as_stored(kind, item)) is not None]
    return np.unique(np.array(held, dtype=kind.dtype))


def as_stored(kind: Kind, constant: Any) -> Array | None:
    """The constant in the tensor's dtype, or None if that cannot hold it."""
    try:
        return cast(np.asarray(constant), kind.dtype)
    except SchemaError:
        return None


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


def with_present(condition: Filter, present: SnapshotReader) -> Filter:
    """The filter with its unpinned tensors read at `present`, whichever version it is used on."""

    def placed(side: Any) -> Any:
        is_own = isinstance(side, Operand) and not side.pinned
        return replace(side, present=present) if is_own else side

    def change(leaf: Condition) -> Condition:
        return Condition(placed(leaf.tensor), leaf.symbol, placed(leaf.operand))

    return Filter(with_conditions(condition._expression, change))


def pins_of(
    condition: Filter, reading: SnapshotReader, rerun_from: int | None
) -> dict[Operand, SnapshotReader | None]:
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
        latest = SnapshotReader(reading.connection, reading.connection.log.head())
    return {o: o.pinned or o.present or latest for o in operands}
