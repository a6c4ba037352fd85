"""Imports of optional packages."""

from importlib import import_module
from typing import Any

from tensorwell.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it. `purpose` starts the message."""
    try:
        return import_module(module)
    except ImportError as error:
        # By path, as the name on PyPI is not ours.
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"it comes with the extra tensorwell[{extra}]. In a clone of Tensorwell, run: "
            f"pip install '.[{extra}]'"
        ) from error
