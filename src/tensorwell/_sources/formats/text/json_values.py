"""Decoded JSON records as columns: objects become dotted names, and lists become axes."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tensorwell._sources.formats.text.numbers import EXACT_IN_FLOAT
from tensorwell._sources.formats.text.options import TextOptions, column_names
from tensorwell._sources.formats.text.survey import ColumnSurvey, Locator
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.json_text import json_text
from tensorwell.errors import FormatError

MAX_KEYS = 1000
TWICE = "two keys have that name"
_NULL = type(None)


class NoArrayForm(FormatError):
    """Why the values of a key fit no kind of tensor."""


class Leaves(NamedTuple):
    """The scalars of a column, in order, and how its rows hold them."""

    values: Any
    types: set[type]
    #: The rows that are not null.
    present: Array
    #: For each present row, its length on each axis; -1 where an empty list leaves that open.
    shapes: Ints
    #: Which items of the lists are null, and so not among `values`; if any is.
    gaps: Array | None = None


@dataclass
class Structure:
    """Where the records have objects, and which keys are kept whole."""

    as_text: Container[str]
    """Strings stay as they are here, and all else becomes JSON text."""
    as_json: set[str]
    keys: dict[str, dict[str, None]] = field(default_factory=dict)
    depths: dict[str, set[int]] = field(default_factory=dict)
    """How many lists lie around the objects at each path."""
    is_known: bool = False
    """Whether `keys` are those of all the records, so that a block can have those that it lacks."""

    def home_of(self, name: str) -> str:
        """What to keep as JSON text if `name` has no array form. A list is kept whole."""
        return next((p for p in parents_of(name)[::-1] if any(self.depths.get(p, ()))), name)


def json_columns(
    values: list[Any], structure: Structure, path: str = ""
) -> Iterator[tuple[str, list[Any] | NoArrayForm]]:
    """Each name under `path`, with its value in every row. Listed objects give a list per key."""
    if path in structure.as_json or path in structure.as_text:
        kept = (_NULL,) if path in structure.as_json else (_NULL, str)
        yield path, [value if type(value) in kept else json_text(value) for value in values]
        return
    level, depth = values, 0
    while (types := set(map(type, level)) - {_NULL}) == {list}:
        level, depth = list(chain.from_iterable(filter(None, level))), depth + 1
    is_known = structure.is_known and any(structure.depths.get(path, ()))
    if path and dict not in types and not is_known:
        yield path, values
        return
    if len(types) > 1:
        yield path, NoArrayForm("it mixes objects with other values")
        return
    keys = (
        structure.keys[path]
        if is_known
        else dict.fromkeys(chain.from_iterable(filter(None, level)))
    )
    if is_known:
        (depth,) = structure.depths[path]
    elif path:
        structure.depths.setdefault(path, set()).add(depth)
        if len(seen := structure.keys.setdefault(path, {})) <= MAX_KEYS:
            seen.update(keys)
        if len(seen) > MAX_KEYS:
            yield path, NoArrayForm(f"its objects have over {MAX_KEYS:,} different keys")
            return
    for key in keys:
        name = column_names([key])[0]
        members = _members(values, key, depth)
        yield from json_columns(members, structure, f"{path}.{name}" if path else name)


def _members(values: list[Any], key: str, depth: int) -> list[Any]:
    if depth:
        return [None if value is None else _members(value, key, depth - 1) for value in values]
    return [None if value is None else value.get(key) for value in values]


def leaves_of(column: list[Any]) -> Leaves:
    """Raises `NoArrayForm` unless each row is null, a scalar, or a rectangular nest of lists."""
    types = set(map(type, column))
    present = np.ones(len(column), bool)
    if _NULL in types:
        present = np.array([value is not None for value in column])
        column = [value for value in column if value is not None]
        types.remove(_NULL)
    # Each level's lists are measured together; `counts` says how many of them each row owns.
    counts = np.ones(len(column), np.int64)
    axes = []
    while types == {list}:
        lengths = np.fromiter(map(len, column), np.int64, len(column))
        sizes = np.full(len(counts), -1)
        sizes[counts > 0] = lengths[(counts.cumsum() - counts)[counts > 0]]
        if (np.repeat(sizes, counts) != lengths).any():
            raise NoArrayForm("the inner lists of one row differ in length")
        axes.append(sizes)
        counts = counts * sizes.clip(0)
        column = list(chain.from_iterable(column))
        types = set(map(type, column))
    if list in types:
        raise NoArrayForm("it mixes lists with other values")
    shapes = np.stack(axes, axis=1) if axes else np.empty((len(counts), 0), np.int64)
    if _NULL not in types:
        return Leaves(column, types, present, shapes)
    gaps = np.array([value is None for value in column])
    return Leaves([v for v in column if v is not None], types - {_NULL}, present, shapes, gaps)


def json_cells(values: list[Any]) -> list[bytes]:
    """Scalars as the cells that a CSV file would hold. Half a surrogate pair becomes U+FFFD."""
    try:
        return [(v if type(v) is str else json_text(v)).encode() for v in values]
    except UnicodeEncodeError:
        texts = (v if type(v) is str else json_text(v) for v in values)
        wide = (text.encode("utf-16", "surrogatepass") for text in texts)
        return [data.decode("utf-16", "replace").encode() for data in wide]


class KeySurvey(ColumnSurvey):
    """A survey that also knows the shapes of a key's lists."""

    def __init__(self, options: TextOptions, name: str) -> None:
        super().__init__(options.missing, options.types.get(name))
        #: How many rows are not null.
        self.rows = 0
        self.only_strings = True
        self.has_gaps = False
        #: On each axis, the least and the greatest length.
        self.lengths: list[set[int]] = []
        #: The number of axes, once a scalar has shown where they end.
        self.rank: int | None = None
        #: Why the key has no array form.
        self.problem: str | None = None

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple((min(seen) or None) if len(seen) == 1 else None for seen in self.lengths)

    def observe_leaves(self, leaves: Leaves, locate: Locator) -> None:
        values, types = leaves.values, leaves.types
        self.add_rows(leaves.shapes)
        self.has_gaps |= leaves.gaps is not None
        if values or leaves.gaps is not None:
            self.rank = min(
                leaves.shapes.shape[1], len(self.lengths) if self.rank is None else self.rank
            )
        if self.rank not in (None, len(self.lengths)):
            raise NoArrayForm("its lists are nested to different depths")
        self.only_strings &= types <= {str}
        # JSON spells numbers in one way only, so a few can stand for all.
        if self.missing or not (types <= {int, float} or types == {bool}):
            self.observe(json_cells(values), locate)
            return
        if float in types:
            self.observe([b"1e0"], locate)
        if whole := values if float not in types else [v for v in values if type(v) is int]:
            ends = [min(whole), max(whole)]
            self.observe(json_cells(ends), lambda index: locate(values.index(ends[index])))
            self.note_whole(whole if max(map(abs, ends)) > EXACT_IN_FLOAT else ())

    def add_rows(self, shapes: Ints) -> None:
        self.rows += len(shapes)
        known = (sizes[sizes >= 0] for sizes in shapes.T)
        self.add_lengths([{int(n.min()), int(n.max())} if len(n) else set() for n in known])

    def add_lengths(self, axes: list[set[int]]) -> None:
        self.lengths += [set() for _ in axes[len(self.lengths) :]]
        for axis, sizes in enumerate(axes):
            if seen := self.lengths[axis] | sizes:
                self.lengths[axis] = {min(seen), max(seen)}


def parents_of(name: str) -> list[str]:
    """For "a.b.c", "a.b" and "a"."""
    return [name[:at] for at in reversed(range(len(name))) if name[at] == "."]


def merge_parents(surveys: dict[str, KeySurvey]) -> None:
    """Reconcile keys that hold objects in some blocks, and something else in others."""
    hollow = set()
    for name, survey in surveys.items():
        for parent_name in filter(surveys.__contains__, parents_of(name)):
            parent = surveys[parent_name]
            if parent.problem or (parent.rank is not None and survey.lengths):
                survey.problem = parent.problem or "its parent mixes objects with other values"
            elif parent.rank is None and len(parent.lengths) <= len(survey.lengths):
                survey.add_lengths(parent.lengths)
                survey.rows += parent.rows
                hollow.add(parent_name)
    for name in hollow:
        del surveys[name]


def without_array_form(surveys: Mapping[str, KeySurvey], structure: Structure) -> set[str]:
    """The further keys to keep as JSON text."""
    names = {name for name, survey in surveys.items() if survey.problem}
    names |= {
        p
        for name in names
        for p in parents_of(name)[:1]
        if surveys[name].problem == TWICE and p in structure.keys
    }
    for path, keys in structure.keys.items():
        is_also_plain = path in surveys and surveys[path].rank is not None
        if not keys or is_also_plain or len(structure.depths[path]) > 1:
            names.add(path)
    return set(map(structure.home_of, names)) - structure.as_json


def has_optional_keys(surveys: Mapping[str, KeySurvey], structure: Structure) -> bool:
    """Whether, in a list of objects, some block has none with a key that another block has."""
    counts: dict[str, set[int]] = {}
    for name, survey in surveys.items():
        counts.setdefault(structure.home_of(name), set()).add(survey.rows)
    return any(len(own) > 1 for own in counts.values())
