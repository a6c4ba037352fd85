"""Finds the fields that names and patterns mean."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorwell._util.arguments import suggest
from tensorwell.errors import SchemaError, UnknownNameError

Name: TypeAlias = str | re.Pattern[str]
Names: TypeAlias = Name | Iterable[Name]
Picker: TypeAlias = Callable[[list[str]], list[str]]


def listed(names: Any, what: str) -> list[Name]:
    """One name or pattern, or several, as a list. `what` is the argument that they came in."""
    if isinstance(names, str | re.Pattern):
        return [names]
    if isinstance(names, bytes) or not isinstance(names, Iterable):
        raise SchemaError(f"{what} was given {names!r}; name fields by strings or re.Patterns.")
    return [name for entry in names for name in listed(entry, what)]


def match(
    wanted: Iterable[Name], known: Iterable[str], what: str, unreadable: Mapping[str, str]
) -> list[str]:
    """The names meant, each once, in the order asked for. A pattern must match a whole name."""
    names = dict.fromkeys(known)
    found: list[str] = []
    for name in wanted:
        if isinstance(name, re.Pattern):
            matches = [candidate for candidate in names if name.fullmatch(candidate)]
            if not matches:
                raise UnknownNameError(
                    f"{what}: the pattern {name.pattern!r} matches no field's whole name; "
                    f"{suggest(name.pattern, names)}"
                )
            found += matches
        elif name in names:
            found.append(name)
        elif name in unreadable:
            raise SchemaError(unreadable[name])
        else:
            raise UnknownNameError(f"{what}: no field is named {name!r}; {suggest(name, names)}")
    if not found:
        raise SchemaError(f"{what} names no field; give at least one.")
    return list(dict.fromkeys(found))


def picker(wanted: Sequence[Name] | None) -> Callable[[list[str]], list[str]] | None:
    """What a source picks its fields with."""
    return None if wanted is None else lambda names: match(wanted, names, "fields", {})


def picked(names: Iterable[Any], fields: Picker | None) -> list[str]:
    known = list(names)
    for name in known:
        if not isinstance(name, str):
            raise SchemaError(f"A field is named {name!r}; give every field a string for a name.")
    chosen = known if fields is None else fields(known)
    if not chosen:
        raise SchemaError("The source has no fields; give it at least one.")
    return chosen
