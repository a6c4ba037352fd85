"""Checks of plain arguments."""

import math
import operator
from typing import Any

from tensorwell.errors import SchemaError

_LARGEST = 2**62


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
