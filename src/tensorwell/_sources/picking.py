"""The choice of a source's fields."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensorwell.errors import SchemaError

Picker: TypeAlias = Callable[[list[str]], list[str]]


def picked(names: Iterable[Any], fields: Picker | None) -> list[str]:
    known = list(names)
    for name in known:
        if not isinstance(name, str):
            raise SchemaError(f"A field is named {name!r}; give every field a string for a name.")
    chosen = known if fields is None else fields(known)
    if not chosen:
        raise SchemaError("The source has no fields; give it at least one.")
    return chosen
