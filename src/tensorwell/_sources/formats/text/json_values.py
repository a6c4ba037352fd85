"""Decoded JSON records as columns: objects become dotted names, and lists become axes."""

import json
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tensorwell._sources.formats.text.options import TextOptions, column_names
from tensorwell._sources.formats.text.survey import ColumnSurvey, Locator
from tensorwell._util.arrays import Array, Ints
from tensorwell.errors import FormatError

MAX_KEYS = 1000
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


def json_columns(
    values: list[Any], as_text: Container[str], path: str = ""
) -> Iterator[tuple[str, list[Any] | NoArrayForm]]:
    """Each name under `path`, with its value in every row. A list of objects gives a list per key.

    Objects and lists under a name in `as_text` are given as JSON text.
    """
    if path in as_text:
        yield path, [v if v is None or type(v) is str else json_text(v) for v in values]
        return
    level, depth = values, 0
    while (types := set(map(type, level)) - {_NULL}) == {list}:
        level, depth = list(chain.from_iterable(filter(None, level))), depth + 1
    if path and dict not in types:
        yield path, values
        return
    if len(types) > 1:
        yield path, NoArrayForm("it mixes objects with other values")
        return
    keys = list(dict.fromkeys(chain.from_iterable(filter(None, level))))
    if path and len(keys) > MAX_KEYS:
        yield path, NoArrayForm(f"its objects have over {MAX_KEYS:,} different keys")
        return
    for key in keys:
        name = column_names([key])[0]
        members = _members(values, key, depth)
        yield from json_columns(members, as_text, f"{path}.{name}" if path else name)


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
    if _NULL in types:
        raise NoArrayForm("its lists hold nulls")
    if list in types:
        raise NoArrayForm("it mixes lists with other values")
    shapes = np.stack(axes, axis=1) if axes else np.empty((len(counts), 0), np.int64)
    return Leaves(column, types, present, shapes)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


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
        if values:
            self.rank = min(
                leaves.shapes.shape[1], len(self.lengths) if self.rank is None else self.rank
            )
        if self.rank not in (None, len(self.lengths)):
            raise NoArrayForm("its lists are nested to different depths")
        self.only_strings &= types <= {str}
        # JSON spells numbers in one way only, so a few can stand for all.
        if self.missing or not (types <= {int, float} or types == {bool}):
            self.observe(json_cells(values), locate)
        elif float in types:
            self.observe([b"1e0"], locate)
        elif values:
            ends = [min(values), max(values)]
            self.observe(json_cells(ends), lambda index: locate(values.index(ends[index])))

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
