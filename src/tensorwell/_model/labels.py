"""What a field's values and axes mean, and the one rule for joining rows that say so.

Axes are matched by name, positions along them by their labels, and classes by their names. Units,
time zones and packing must agree.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensorwell._model.columns import same_values
from tensorwell._model.field import Field, Schema
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, Ints, is_sparse
from tensorwell._util.locks import cached_property
from tensorwell.errors import SchemaError

CLASSES = "classes"
"""The attr that names the numbers of a field. A workspace's own is for its field `LABEL`."""
LABEL = "label"
JSON_TEXT = "json"
"""The attr of a string field whose every value is a JSON text."""
FIRST_KEYS = "first_keys"
"""The attr that says from which key each further axis counts, where a format has keys."""

_UNITS = "convert one with a map; if they are the same, give both one spelling"
_PACKING = "read both with decode=True, into a workspace of decoded values"
# What must agree where both sides give it; or, if marked, wherever one does.
_AGREED = {
    "units": (False, _UNITS),
    "calendar": (False, _PACKING),
    "flag_meanings": (False, "convert one with a map"),
    "flag_values": (False, "convert one with a map"),
    "flag_masks": (False, "convert one with a map"),
    "_FillValue": (False, _PACKING),
    "missing_value": (False, _PACKING),
    "scale_factor": (True, _PACKING),
    "add_offset": (True, _PACKING),
    JSON_TEXT: (True, "read both as JSON text, with json_text="),
    FIRST_KEYS: (False, "write both with the same keys, or give NumPy arrays to join by position"),
}
# CF allows six spellings for each.
_DEGREES = re.compile(r"degrees?_?(?:(n)(?:orth)?|(e)(?:ast)?)", re.IGNORECASE)


class Table(Protocol):
    """The tensors that run along an axis."""

    @property
    def schema(self) -> Schema: ...

    @property
    def labels(self) -> "Labels": ...

    def __len__(self) -> int: ...

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch: ...


class LabelledAxis:
    def __init__(self, name: str, table: Table | None, coordinates: Iterable[str] = ()) -> None:
        self.name, self.table, self._coordinates = name, table, {name, *coordinates}
        self.fields: Schema = {} if table is None else table.schema
        self._columns: dict[str, Rows] = {}

    def column(self, name: str) -> Rows:
        if name not in self._columns:
            assert self.table is not None
            self._columns[name] = self.table.read(np.arange(len(self.table)), [name])[name]
        return self._columns[name]

    @cached_property
    def labels(self) -> "Labels":
        return {} if self.table is None else self.table.labels

    @cached_property
    def telling(self) -> list[str]:
        """Its coordinates, and its text unless that only counts from 0."""
        return [
            name
            for name, kind in self.fields.items()
            if name in self._coordinates
            or (kind.dtype.kind == "O" and not kind.shape and not _counts(self.column(name)))
        ]

    @property
    def names(self) -> list[str]:
        """What tells its positions apart. Counts and flags do so only where nothing else does."""
        return self.telling or [name for name, kind in self.fields.items() if not kind.shape]


def _counts(texts: Array) -> bool:
    return all(text == str(number) for number, text in enumerate(texts))


class Scalar(NamedTuple):
    """A coordinate that all the rows share, such as their height. `rows` has it once."""

    rows: Rows
    kind: Field
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class FieldLabels:
    attrs: Mapping[str, Any] = field(default_factory=dict)
    axes: tuple[LabelledAxis | None, ...] = ()
    """For each axis of a row; or empty, if none has a name."""
    row_dim: str | None = None
    doubtful: bool = False
    """A map made the field, and may have changed its order or its numbering."""
    scalars: Mapping[str, Scalar] = field(default_factory=dict)

    @property
    def axis_names(self) -> tuple[str | None, ...]:
        return tuple(axis.name if axis else None for axis in self.axes)


Labels: TypeAlias = Mapping[Any, FieldLabels]
"""By field. One that is absent, such as a plain array, says nothing and joins any other."""


def labels_from(
    schema: Schema,
    attrs: Mapping[str, Mapping[str, Any]],
    dims: Mapping[str, Sequence[str | None]],
    row_dim: str | None,
    table_of: Callable[[str], Table | None],
    classes: Any = None,
    scalar_of: Callable[[str], Scalar | None] = lambda _: None,
) -> dict[str, FieldLabels]:
    """`dims` names the axes of each field's rows. `classes` is the workspace's attr."""
    coordinates = coordinates_in(attrs.values())
    names = {dim for name in schema for dim in dims.get(name, ()) if dim}
    axes = {d: LabelledAxis(d, None if d == row_dim else table_of(d), coordinates) for d in names}
    scalars = {name: found for name in sorted(coordinates) if (found := scalar_of(name))}
    labels = {}
    for name in schema:
        own = attrs.get(name, {})
        if name == LABEL and classes is not None:
            own = {CLASSES: classes, **own}
        named = tuple(axes.get(dim or "") for dim in dims.get(name, ()))
        shared = {key: each for key, each in scalars.items() if key in coordinates_in([own])}
        labels[name] = FieldLabels(own, named if any(named) else (), row_dim, scalars=shared)
    return labels


def coordinates_in(attrs: Iterable[Mapping[str, Any]]) -> set[str]:
    """The tensors that these attrs, as CF has them, call coordinates."""
    return {name for each in attrs for name in str(each.get("coordinates", "")).split()}


def classes_in(attrs: Mapping[str, Any], kind: Field) -> list[Any] | None:
    found = attrs.get(CLASSES)
    found = found.tolist() if isinstance(found, np.ndarray) else found
    is_named = isinstance(found, list) and all(isinstance(name, str | int) for name in found)
    return found if is_named and kind.dtype.kind in "biuf" else None


class MismatchError(SchemaError):
    """`what` completes "They differ in ...". `part` is the later one's number, among several."""

    def __init__(self, what: str, remedy: str = "", part: int = 0) -> None:
        super().__init__(what, remedy, part)
        self.what, self.remedy, self.part = what, remedy, part


class Adjustment(NamedTuple):
    """What brings one field's rows into another's terms, in this order."""

    order: tuple[int, ...] = ()
    """The row's axes, in their new order."""
    picks: tuple[tuple[int, Ints], ...] = ()
    """For some axes of the row, the positions to take."""
    numbers: Array | None = None
    """Each class's new number."""

    @property
    def is_needed(self) -> bool:
        return bool(self.order or self.picks) or self.numbers is not None

    def ordered(self, axes: Sequence[Any]) -> list[Any]:
        return [axes[axis] for axis in self.order] or list(axes)

    def field(self, kind: Field) -> Field:
        shape = self.ordered(kind.shape)
        for axis, positions in self.picks:
            shape[axis] = len(positions)
        return replace(kind, shape=tuple(shape))

    def rows(self, rows: Rows) -> Rows:
        if isinstance(rows, Ragged):
            if self.order or self.picks:
                each = (None if row is None else self.rows(row[None])[0] for row in rows)
                return Ragged.from_rows(each, rows.dtype, rank=rows.shapes.shape[1])
            return Ragged(self.rows(rows.values), rows.shapes, nulls=rows.nulls)
        if self.order:
            rows = rows.transpose(0, *(axis + 1 for axis in self.order)).copy()
        for axis, positions in self.picks:
            is_matrix = is_sparse(rows)
            rows = (
                rows[:, positions].sorted_indices() if is_matrix else rows.take(positions, axis + 1)
            )
        return rows if self.numbers is None else _renumbered(rows, self.numbers)


def _renumbered(rows: Array, numbers: Array) -> Array:
    """A negative number stands for no class, and stays."""
    old = np.asarray(rows)
    named = (old >= 0) & ~np.ma.getmaskarray(rows)
    if (beyond := named & (old >= len(numbers))).any():
        raise SchemaError(
            f"A row has the class {old[beyond][0]}, but only {len(numbers)} classes have names, so "
            f"it cannot be renumbered; name them all in the attr {CLASSES!r}."
        )
    new = rows.copy()
    new[named] = numbers[old[named]]
    return new


def matched(
    name: str,
    ours: FieldLabels,
    theirs: FieldLabels,
    kind: Field,
    places: Callable[[LabelledAxis, LabelledAxis], Ints | None],
) -> tuple[FieldLabels, Adjustment]:
    """The labels of both, and what their rows, which are of `kind`, need to have those.

    `places` gives where each of our positions on an axis lies in theirs, or None if alike.
    """
    _check_values(name, ours, theirs, kind)
    for key in sorted(ours.scalars.keys() & theirs.scalars.keys()):
        check_scalars(key, ours.scalars[key], theirs.scalars[key])
    order = _axis_order(name, ours, theirs)
    their_axes = Adjustment(order).ordered(theirs.axes)
    axes, picks = list(ours.axes or their_axes), []
    for number, (our, their) in enumerate(zip(ours.axes, their_axes, strict=False)):
        if our and their and (positions := places(our, their)) is not None:
            picks.append((number, positions))
        elif their and (not our or (our.table is None and their.table is not None)):
            axes[number] = their
    attrs, numbers = {**theirs.attrs, **ours.attrs}, None
    known, given = classes_in(ours.attrs, kind), classes_in(theirs.attrs, kind)
    if known is not None and given is not None and known != given:
        attrs[CLASSES], numbers = _numbering(name, known, given, kind)
    adjustment = Adjustment(order, tuple(picks), numbers)
    doubtful = ours.doubtful or theirs.doubtful
    if doubtful and adjustment.is_needed:
        what = f"the classes of {name}" if numbers is not None else f"the order of {name}'s labels"
        raise MismatchError(
            f"{what}, which a map may have changed",
            "join them first and map afterwards, or have the map give the field a new name",
        )
    scalars = {**theirs.scalars, **ours.scalars}
    return FieldLabels(attrs, tuple(axes), ours.row_dim, doubtful, scalars), adjustment


def check_scalars(name: str, ours: Scalar, theirs: Scalar) -> None:
    _check_values(repr(name), FieldLabels(ours.attrs), FieldLabels(theirs.attrs), theirs.kind)
    if not same_values(ours.rows, theirs.rows):
        raise MismatchError(
            f"their {name!r}: {ours.rows[0]!s:.60} and {theirs.rows[0]!s:.60}",
            f"give along={name!r} to make each file one row with its own {name!r}; or leave it out "
            "with fields=, or out of a stored tensor's attr 'coordinates'",
        )


def _check_values(name: str, ours: FieldLabels, theirs: FieldLabels, kind: Field) -> None:
    if any(side.doubtful and not side.attrs for side in (ours, theirs)):
        return
    first, second = ({"units": side.attrs.get("unit"), **side.attrs} for side in (ours, theirs))
    if kind.dtype.kind == "M" and ("timezone" in first) != ("timezone" in second):
        zone = first.get("timezone", second.get("timezone"))
        raise MismatchError(
            f"{name}, whose times have the zone {zone!r} in one and none in the other",
            "give those a zone, as pandas' tz_localize does; a tensor's times that are in UTC need "
            "only attrs['timezone'] = 'UTC'",
        )
    namings = [{CLASSES, "flag_meanings"} & side.keys() for side in (first, second)]
    if all(namings) and namings[0].isdisjoint(namings[1]):
        raise MismatchError(
            f"{name}, whose numbers have classes in one and flag_meanings in the other",
            "convert one with a map",
        )
    for key, (always, remedy) in _AGREED.items():
        a, b = first.get(key), second.get(key)
        if (a is None and b is None) or (key == "_FillValue" and kind.nullable):
            continue
        if always if a is None or b is None else _meant(a) != _meant(b):
            shown = ("none" if value is None else _spelled(value)[:80] for value in (a, b))
            raise MismatchError(f"the {key} of {name}: {' and '.join(shown)}", remedy)


def _meant(value: Any) -> str:
    degrees = _DEGREES.fullmatch(value) if isinstance(value, str) else None
    return f"degrees {(degrees[1] or degrees[2]).upper()}" if degrees else _spelled(value)


def _spelled(value: Any) -> str:
    """Alike for a number in any type, and in an array of one."""
    cells = np.ravel(np.array(value, object)).tolist()
    return ", ".join(f"{c:.12g}" if isinstance(c, int | float) else repr(c) for c in cells)


def _axis_order(name: str, ours: FieldLabels, theirs: FieldLabels) -> tuple[int, ...]:
    first, second = ours.axis_names, theirs.axis_names
    if first == second or len(first) != len(second):
        return ()
    if Counter(first) == Counter(second) and len(set(first)) == len(first):
        return tuple(map(second.index, first))
    for our, their in zip(ours.axes, theirs.axes, strict=True):
        if our and their and our.name != their.name:
            crossed = our.name in (*second, theirs.row_dim) or their.name in (*first, ours.row_dim)
            # Labels can show that two names mean one thing.
            if crossed or not their.fields:
                raise MismatchError(
                    f"the axes of {name}: {(ours.row_dim, *first)} and {(theirs.row_dim, *second)}",
                    "take the rows of both along= one dimension; if two names mean the same, "
                    "rename the stored dimension with move",
                )
    return ()


def _numbering(
    name: str, known: list[Any], given: list[Any], kind: Field
) -> tuple[list[Any], Array | None]:
    """The classes in order of first appearance, and the new number of each of those given."""
    places = {label: number for number, label in reversed(list(enumerate(known)))}
    classes = known + [label for label in dict.fromkeys(given) if label not in places]
    places |= {label: number for number, label in enumerate(classes) if label not in places}
    numbers = np.array([places[label] for label in given], np.int64)
    if (numbers == np.arange(len(given))).all():
        return classes, None
    # Scores or flags may stand one for each class, and then their values are no class's number.
    if kind.dtype.kind not in "iu" or kind.sparse or kind.shape == (len(given),):
        raise MismatchError(
            f"the classes of {name}, which as {kind} may hold a score for each, and not a number",
            f"give both one list in the attr {CLASSES!r}, or join class numbers as integers and "
            "convert them afterwards",
        )
    if len(classes) > np.iinfo(kind.dtype).max + 1:
        raise MismatchError(
            f"the classes of {name}, and {kind.dtype} cannot number all {len(classes)}",
            "store the field in a wider dtype",
        )
    return classes, numbers.astype(kind.dtype)


def difference(ours: LabelledAxis, theirs: LabelledAxis) -> str | None:
    """How two axes' labels differ, if both have some and they do."""
    if ours.table is None or theirs.table is None:
        return None
    if len(ours.table) != len(theirs.table):
        return f"one has {len(ours.table):,} and the other {len(theirs.table):,}"
    for name in (shared := _shared(ours, theirs)):
        a, b = ours.column(name), theirs.column(name)
        if not same_values(a, b):
            at = bisect_left(
                range(len(a)), True, key=lambda n: not same_values(a[: n + 1], b[: n + 1])
            )
            first, second = (f"{cells[at : at + 1].tolist()[0]!r:.60}" for cells in (a, b))
            return f"at position {at}, {name!r} is {first} in one and {second} in the other"
    pairs = [(a, b) for a in ours.telling for b in theirs.telling]
    if shared or not pairs or any(same_values(ours.column(a), theirs.column(b)) for a, b in pairs):
        return None
    return f"one labels them in {pairs[0][0]!r} and the other, differently, in {pairs[0][1]!r}"


def _shared(ours: LabelledAxis, theirs: LabelledAxis) -> list[str]:
    names = dict.fromkeys([*theirs.names, *ours.names])
    return [name for name in names if name in ours.fields and name in theirs.fields]


def check_units(ours: LabelledAxis, theirs: LabelledAxis) -> None:
    """Equal numbers are no equal labels if one counts metres and the other kilometres."""
    for name in _shared(ours, theirs):
        if name in ours.labels and name in theirs.labels:
            _check_values(repr(name), ours.labels[name], theirs.labels[name], theirs.fields[name])


def remedy_for(axis: LabelledAxis) -> str:
    """For an axis whose labels are not another's."""
    if keys := [name for name in axis.names if not axis.fields[name].shape]:
        return (
            f"ingest them with align={keys[0]!r} to match them by label, and join='outer' or "
            "'inner' if each has some of its own"
        )
    return f"no one tensor names the {axis.name}, so put both on one grid first, or keep them apart"


def in_place(ours: LabelledAxis, theirs: LabelledAxis) -> None:
    """For `matched`, where labels must be the same as they stand."""
    check_units(ours, theirs)
    if found := difference(ours, theirs):
        raise MismatchError(f"their {ours.name}: {found}", remedy_for(theirs))


def in_any_order(ours: LabelledAxis, theirs: LabelledAxis) -> Ints | None:
    """For `matched`, where the same labels may come in another order."""
    check_units(ours, theirs)
    if difference(ours, theirs) is None:
        return None
    shared = _shared(ours, theirs)
    if shared and not any(ours.fields[name].shape for name in shared):
        first, second = (
            list(zip(*(axis.column(name).tolist() for name in shared), strict=True))
            for axis in (ours, theirs)
        )
        places = {key: place for place, key in enumerate(second)}
        if len(places) == len(second) == len(first) and places.keys() == set(first):
            return np.array([places[key] for key in first])
    in_place(ours, theirs)
    return None


def joined_labels(
    parts: Iterable[tuple[Labels, Mapping[Any, Field]]],
    places: Callable[[LabelledAxis, LabelledAxis], Ints | None],
    classes: Mapping[Any, list[Any]] | None = None,
) -> tuple[dict[Any, FieldLabels], list[dict[Any, Adjustment]]]:
    """The labels of all the parts' rows, and what each part needs. `classes` come first."""
    whole: dict[Any, FieldLabels] = {}
    adjustments = []
    for number, (labels, schema) in enumerate(parts):
        own, once = {}, cache(places)
        for key, theirs in labels.items():
            if key not in whole and classes and key in classes:
                whole[key] = replace(theirs, attrs={**theirs.attrs, CLASSES: classes[key]})
            elif key not in whole:
                whole[key] = theirs
                continue
            try:
                whole[key], own[key] = matched(repr(key), whole[key], theirs, schema[key], once)
            except MismatchError as error:
                raise MismatchError(error.what, error.remedy, number) from None
        adjustments.append({key: each for key, each in own.items() if each.is_needed})
    return whole, adjustments
