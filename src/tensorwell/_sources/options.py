"""The options of a format are the keyword-only parameters of its reader or writer."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tensorwell.errors import SchemaError


def check_options(
    subject: str, function: Callable[..., Any], given: Iterable[str], common: Iterable[str]
) -> None:
    """Refuse an option that `function` lacks. Every format also has the `common` ones."""
    parameters = inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    if unknown := set(given) - set(known):
        listed = ", ".join(f"{name}=" for name in sorted([*known, *common]))
        raise SchemaError(f"{subject} has no option {min(unknown)!r}; it takes {listed}.")
