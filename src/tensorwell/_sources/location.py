"""What counts as naming files."""

import os


def is_location(value: object) -> bool:
    """Whether `value` is a path, a URL, or a list of them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) for item in items)
