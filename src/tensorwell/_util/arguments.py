"""Checks of plain arguments, and help with mistyped ones."""

import math
import operator
import re
from collections.abc import Iterable
from typing import Any

from tensorwell.errors import SchemaError

_LARGEST = 2**62
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_MOST_LISTED = 12


def whole_number(value: Any, what: str, *, least: int = 0, most: int = _LARGEST) -> int:
    """`value` as an int. `what` names it, and starts the message."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise SchemaError(f"{what} is {value!r:.80}; give a whole number, {least} or more.")
    if number > most:
        raise SchemaError(f"{what} is {value!r:.80}; give a whole number from {least} to {most}.")
    return number


def proportions(values: Any, what: str) -> list[float]:
    """One or more finite numbers, none negative and not all zero."""
    try:
        numbers = [float(value) for value in values if not isinstance(value, str | bytes)]
        fine = len(numbers) == len(values) and min(numbers) >= 0 and 0 < sum(numbers) < math.inf
    except (TypeError, ValueError):
        fine = False
    if not fine:
        raise SchemaError(
            f"{what} are {values!r}; give a list of finite numbers, none negative and not all zero."
        )
    return numbers


def parse_size(value: Any, what: str, *, least: int = 1) -> int:
    """Bytes, from a number or from text such as "1GB" or "512 MiB". `what` starts the message."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return whole_number(value, what, least=least)
    if found := _SIZE.fullmatch(value):
        number, prefix, binary = found.groups()
        power = " kmgt".index((prefix or " ").lower())
        if (size := int(float(number) * (1024 if binary else 1000) ** power)) >= least:
            return size
    raise SchemaError(f'{what} is {value!r}; give a number of bytes, or a size such as "512MB".')


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about the unknown `name`: near matches, or else what there is."""
    from difflib import get_close_matches

    names = list(known)
    if not names:
        return "there are none"
    near = get_close_matches(str(name)[:256], names, n=3)
    if near:
        return f"did you mean {' or '.join(map(repr, near))}?"
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"choose from {', '.join(map(repr, names[:_MOST_LISTED]))}{more}"
