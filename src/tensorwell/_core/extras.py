"""Imports of optional packages."""

from importlib import import_module
from typing import Any

from tensorwell.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it. `purpose` starts the message."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"install the '{extra}' extra: pip install 'tensorwell[{extra}]'"
        ) from error
