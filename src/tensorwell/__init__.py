"""Tensorwell: a transactional tensor database that training loops read directly."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "TensorwellError SchemaError NotFoundError ReadOnlyError ConflictError "
    "CommitUnknownError ExpiredError CorruptionError FormatError StateError MissingExtraError "
    "StorageError",
    "_kernel": "kernel",
    "_core.field": "Field",
    "_core.filters": "Filter",
    "_core.ragged": "Ragged",
    "_core.source": "Source",
    "_db": "open Database Workspace Tensor View",
    "_order": "BlockShuffle",
    "_dataset": "dataset Dataset concat mix",
    "_loader": "Loader",
    "_export": "export",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"tensorwell.{home}"), name)
    raise AttributeError(name)
