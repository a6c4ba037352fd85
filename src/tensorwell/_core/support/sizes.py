"""Sizes in bytes, as users write them."""

import re
from typing import Any

from tensorwell._core.support.arguments import whole_number
from tensorwell.errors import SchemaError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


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
