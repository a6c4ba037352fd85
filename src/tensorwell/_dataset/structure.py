"""Batches are flat inside, and nested only where user code sees them.

A flat key is a field's name, or the path to a leaf: `(-1, "a")` in an offset window, and
`(Slot(0),)` for the first item of a tuple. So the keys alone give the structure.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorwell._model.naming import listed, match
from tensorwell.errors import SchemaError

FieldKey: TypeAlias = Any
Flat: TypeAlias = dict[FieldKey, Any]


@dataclass(frozen=True)
class Slot:
    """A place in a tuple."""

    number: int

    def __repr__(self) -> str:
        return str(self.number)


def flatten(tree: Mapping[Any, Any] | tuple[Any, ...], path: tuple[Any, ...] = ()) -> Flat:
    """A tuple inside a dict is a value, not structure."""
    in_tuple = isinstance(tree, tuple)
    steps: Iterable[tuple[Any, Any]]
    if isinstance(tree, tuple):
        steps = [(Slot(number), value) for number, value in enumerate(tree)]
    else:
        steps = tree.items()
    flat: Flat = {}
    for step, value in steps:
        if isinstance(value, (Mapping, tuple) if in_tuple else Mapping):
            flat.update(flatten(value, (*path, step)))
        else:
            flat[(*path, step) if path or not isinstance(step, str) else step] = value
    return flat


def builder(keys: Iterable[FieldKey]) -> Callable[[Sequence[Any]], Any]:
    """A function that nests values, given in the order of `keys`."""
    listed = list(keys)
    if all(isinstance(key, str) for key in listed):
        return lambda values: dict(zip(listed, values, strict=False))
    return _builder([(path_of(key), place) for place, key in enumerate(listed)])


def _builder(paths: list[tuple[tuple[Any, ...], int]]) -> Callable[[Sequence[Any]], Any]:
    path, place = paths[0]
    if not path:
        return lambda values: values[place]
    below: dict[Any, list[tuple[tuple[Any, ...], int]]] = {}
    for (step, *rest), place in paths:
        below.setdefault(step, []).append((tuple(rest), place))
    parts = {step: _builder(inner) for step, inner in below.items()}
    if isinstance(path[0], Slot):
        return lambda values: tuple([part(values) for part in parts.values()])
    return lambda values: {step: part(values) for step, part in parts.items()}


def nest(flat: Mapping[FieldKey, Any]) -> Any:
    return builder(flat)(list(flat.values()))


def path_of(key: FieldKey) -> tuple[Any, ...]:
    return (key,) if isinstance(key, str) else key


def label(key: FieldKey) -> str:
    """The key as messages show it."""
    return repr(key) if isinstance(key, str) else "".join(f"[{step!r}]" for step in key)


def spelled(keys: Iterable[FieldKey]) -> str:
    """The keys as saved states name them: without a repr, which Python or NumPy may change."""
    return ", ".join("/".join(map(str, path_of(key))) for key in keys)


def name_of(key: FieldKey) -> str | None:
    """The name by which recipes know the field. In offset windows several fields share it."""
    last = path_of(key)[-1]
    return last if isinstance(last, str) else None


def offsets_in(keys: Iterable[FieldKey]) -> list[int]:
    """The offsets of `{offset: {field: ...}}`, or none for any other structure."""
    paths = [path_of(key) for key in keys]
    if all(len(path) == 2 and isinstance(path[0], int) for path in paths):
        return list(dict.fromkeys(path[0] for path in paths))
    return []


def added_keys(keys: Iterable[FieldKey], name: str) -> list[FieldKey]:
    """Where a new field goes: last in a tuple, under each offset of a window, or else by name."""
    listed = list(keys)
    last = path_of(listed[-1])[0]
    if isinstance(last, Slot):
        return [(Slot(last.number + 1),)]
    return [(offset, name) for offset in offsets_in(listed)] or [name]


def clashes(keys: Iterable[FieldKey], added: Sequence[FieldKey]) -> bool:
    new = {path_of(key) for key in added}
    return any(path_of(key)[:depth] in new for key in keys for depth in (1, 2))


def match_keys(
    names: Any, keys: Iterable[FieldKey], what: str, unreadable: Mapping[str, str]
) -> list[FieldKey]:
    by_name: dict[str, list[FieldKey]] = {}
    for key in keys:
        if (name := name_of(key)) is not None:
            by_name.setdefault(name, []).append(key)
    if not by_name:
        raise SchemaError(
            f"{what} needs named fields, but a map has made the batches tuples; move that map last."
        )
    found = match(listed(names, what), by_name, what, unreadable)
    return [key for name in found for key in by_name[name]]
