"""The names that nodes and tags may have, and paths made of them."""

import re
from typing import Any

from tensorwell._core.support.limits import MAX_NAME_LENGTH, MAX_NESTING
from tensorwell.errors import SchemaError

FORBIDDEN = re.compile(r"[/\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_name(name: Any, what: str = "name") -> str:
    if isinstance(name, str) and len(name) > MAX_NAME_LENGTH:
        raise SchemaError(
            f"The {what} {name[:40]!r}... is over {MAX_NAME_LENGTH} characters; shorten it."
        )
    if not isinstance(name, str) or name in ("", ".", "..") or FORBIDDEN.search(name):
        raise SchemaError(
            f"{name!r:.80} cannot be a {what}; use text without '/' or control characters, "
            "other than '', '.' and '..'."
        )
    return str(name)


def split_path(path: Any) -> list[str]:
    if not isinstance(path, str):
        raise SchemaError(f"A path is a string such as 'train/image', not a {type(path).__name__}.")
    return path.split("/", MAX_NESTING + 1)
