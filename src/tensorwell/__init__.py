"""Tensorwell: a transactional tensor database that training loops read directly."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from tensorwell._core.field import Field
from tensorwell._core.filters import Filter
from tensorwell._core.ragged import Ragged
from tensorwell._core.source import Source
from tensorwell._dataset import Dataset, concat, dataset, mix
from tensorwell._db import Commit, Database, Tensor, View, Workspace, open
from tensorwell._export import export
from tensorwell._kernel import kernel
from tensorwell._loader import Loader
from tensorwell._order import BlockShuffle
from tensorwell.errors import (
    CommitUnknownError,
    ConflictError,
    CorruptionError,
    ExpiredError,
    FormatError,
    MissingExtraError,
    NotFoundError,
    ReadOnlyError,
    SchemaError,
    StateError,
    StorageError,
    TensorwellError,
    WorkerError,
)

__version__ = "0.1.0"

__all__ = [
    "BlockShuffle",
    "Commit",
    "CommitUnknownError",
    "ConflictError",
    "CorruptionError",
    "Database",
    "Dataset",
    "ExpiredError",
    "Field",
    "Filter",
    "FormatError",
    "Loader",
    "MissingExtraError",
    "NotFoundError",
    "Ragged",
    "ReadOnlyError",
    "SchemaError",
    "Source",
    "StateError",
    "StorageError",
    "Tensor",
    "TensorwellError",
    "View",
    "WorkerError",
    "Workspace",
    "concat",
    "dataset",
    "export",
    "kernel",
    "mix",
    "open",
]


def __getattr__(name: str) -> _ModuleType:
    """The modules that need an extra are imported when first named."""
    if name in ("catalog", "jax", "ray", "tensorflow", "torch"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
