"""Values that have no array form, as JSON."""

import base64
import datetime
import json
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np


def json_text(value: Any) -> str:
    """Times are in ISO 8601, bytes in base64, and decimal fractions strings, so as to be exact."""
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        return value.tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:
        return int(value)
    if isinstance(value, Decimal | datetime.timedelta | UUID):
        return str(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
