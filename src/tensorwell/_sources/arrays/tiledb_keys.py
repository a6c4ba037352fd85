"""Which keys of a TileDB array's domain are its positions. The rest is room to grow."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.labels import FIRST_KEYS
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.extras import require
from tensorwell.errors import FormatError

_READ_BUFFER = 8 << 20
# A longer axis was made to be practically endless, so its length says nothing.
_ENDLESS = 1 << 30
# With fewer than one in so many written, the keys are ids, and those between them are no rows.
_SCATTERED = 20
_UNNAMED = re.compile(r"(__dim_\d+)?")


def library() -> Any:
    return require("tiledb", "tiledb", "A TileDB array")


def context() -> Any:
    return _lasting_context(os.getpid(), _READ_BUFFER)


@cache
def _lasting_context(process: int, buffer: int) -> Any:
    """One per process, never freed: a context owns threads, which can outlast a query."""
    return library().Ctx({"py.init_buffer_bytes": str(buffer), "config.logging_level": "0"})


class KeyAxis:
    """Its keys are kept as integers, and come in the dimension's own type when sliced."""

    def __init__(self, dim: Any, keys: range | Ints) -> None:
        self.keys, self.dtype = keys, np.dtype(dim.dtype)
        is_count = isinstance(keys, range) and keys.start in {0, min(1, _number(dim.domain[0]))}
        self.is_telling = bool(len(keys)) and (self.dtype.kind in "mM" or not is_count)
        self.name: str | None = (
            dim.name if self.is_telling or not _UNNAMED.fullmatch(dim.name) else None
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, key: Any) -> Array:
        part: Any = self.keys[key[0] if isinstance(key, tuple) else key]
        is_range, kind = isinstance(part, range), self.dtype.kind
        cells = (
            np.arange(part.start, part.stop, dtype="u8" if kind == "u" else "i8")
            if is_range
            else part
        )
        return np.asarray(cells).astype(self.dtype)

    def same_keys(self, other: "KeyAxis") -> bool:
        ours, theirs = self.keys, other.keys
        if isinstance(ours, range) and isinstance(theirs, range):
            return ours == theirs and (self.dtype == other.dtype or self.dtype.kind in "iu")
        return np.array_equal(ours, theirs)

    def __str__(self) -> str:
        return f"{self[:1][0]} to {self[-1:][0]}" if len(self) else "none"


def first_keys(axes: Sequence[KeyAxis], rows: int, *, labelled: bool) -> dict[str, str]:
    """The attr by which a join tells an axis that counts from 0 from one that counts from 1.

    If `labelled`, keys that are more than a count travel as a field, and are compared there.
    """
    further = [axis for number, axis in enumerate(axes) if number != rows and len(axis)]
    further.sort(key=lambda axis: axis.name or "")  # The axes of another array may be turned.
    firsts = ["its own keys" if labelled and a.name and a.is_telling else a[:1][0] for a in further]
    return {FIRST_KEYS: ", ".join(map(str, firsts))} if firsts else {}


def _number(key: Any) -> int:
    return int(key.astype(np.int64) if isinstance(key, np.datetime64 | np.timedelta64) else key)


def key_number(schema: Any, along: str | int | None) -> int:
    """The axis of the rows: TileDB-ML's `key_dim`."""
    names = [dim.name for dim in schema.domain]
    number = names.index(along) if along in names else along if isinstance(along, int) else 0
    return number if 0 <= number < len(names) else 0


def axes_of(
    arrays: Mapping[str, Any], along: str | int | None, *, empty_rows: bool = False
) -> dict[str, list[KeyAxis]]:
    """For arrays that lie side by side. They keep their axes' names only if those agree."""
    found = {n: _dense(n, a, empty_rows) for n, a in arrays.items() if not a.schema.sparse}
    numbers = {name: key_number(array.schema, along) for name, array in arrays.items()}
    beside = [axes[numbers[name]].keys for name, axes in found.items()]
    for name in arrays.keys() - found.keys():
        found[name] = _sparse(arrays[name], numbers[name], beside, empty_rows)
    rows = {name: found[name][numbers[name]] for name in arrays}
    every = [axis for axes in found.values() for axis in axes]
    further = {axis.name for axis in every if axis not in rows.values()} - {None}
    first = {axis.name: axis for axis in reversed(every)}
    agree = len({axis.name for axis in rows.values()} - further) <= 1 and all(
        axis.same_keys(first[axis.name]) for axis in every if axis.name
    )
    by_length: dict[int, str] = {}
    for name, axis in rows.items():
        other = name if agree and axis.name in further else by_length.setdefault(len(axis), name)
        if not axis.same_keys(rows[other]):
            raise FormatError(
                f"The TileDB arrays {other!r} and {name!r} have other keys, {rows[other]} and "
                f"{axis}, so their rows do not belong together; read each on its own."
            )
    for axis in () if agree else every:
        axis.name = None
    return found


def _dense(name: str, array: Any, empty_rows: bool) -> list[KeyAxis]:
    written, domain = array.nonempty_domain(), list(array.schema.domain)
    if not written:
        return [KeyAxis(dim, range(0)) for dim in domain]
    spans = list(map(_span, written))
    fragments = library().array_fragments(array.uri, ctx=context()) if not empty_rows else ()
    boxes = [list(map(_span, fragment.nonempty_domain)) for fragment in fragments]
    if boxes and _has_holes(spans, boxes):
        raise FormatError(
            f"The TileDB array {name or array.uri!r} has cells that were never written among those "
            "that were; give its path, with empty_rows=True to read them as its fill value."
        )
    return list(map(KeyAxis, domain, spans))


def _span(ends: Any) -> range:
    return range(_number(ends[0]), _number(ends[1]) + 1)


def _has_holes(spans: list[range], boxes: list[list[range]]) -> bool:
    if sum(prod(map(len, box)) for box in boxes) < prod(map(len, spans)):
        return True
    for axis, span in enumerate(spans):
        reach = span.start
        for part in sorted((box[axis] for box in boxes), key=lambda part: part.start):
            if reach < min(part.start, span.stop):
                return True
            reach = max(reach, part.stop)
    return False


def _sparse(array: Any, number: int, beside: Sequence[Any], empty_rows: bool) -> list[KeyAxis]:
    """A row without entries looks like one that was never written, so their share decides."""
    domain, ends = list(array.schema.domain), array.nonempty_domain()
    written = list(map(_span, ends)) if ends else [range(0)] * 2
    keys: list[Any] = list(map(_whole_axis, domain, written))
    rows, whole = written[number], _span(domain[number].domain)
    fitting = (s for s in beside if s and s[0] in whole and s[-1] in whole)
    if shared := next((s for s in fitting if not rows or (rows[0] in s and rows[-1] in s)), None):
        keys[number] = shared
    elif not empty_rows:
        if 2 * len(rows) <= len(keys[number]):
            keys[number] = rows
        count = sum(f.cell_num for f in library().array_fragments(array.uri, ctx=context()))
        if rows and count < _SCATTERED * len(keys[number]):
            listed = _written_keys(array, domain[number].name)
            keys[number] = listed if _SCATTERED * len(listed) < len(keys[number]) else keys[number]
    return list(map(KeyAxis, domain, keys))


def _whole_axis(dim: Any, written: range) -> range:
    whole = _span(dim.domain)
    if whole.stop - whole.start <= _ENDLESS:
        return whole
    start = whole.start if whole.start in (0, 1) or not written else min(0, written.start)
    return range(start, written.stop if written else start)


def _written_keys(array: Any, dim: str) -> Ints:
    query = array.query(attrs=[], dims=[dim], order="U", return_incomplete=True)
    return np.unique(np.concatenate([np.unique(found[dim]) for found in query.multi_index[:]]))
