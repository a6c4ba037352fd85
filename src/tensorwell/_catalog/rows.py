"""A split of a catalog's database as a dataset that is known by its contents."""

from collections.abc import Sequence

import numpy as np

from tensorwell._core.source import Source
from tensorwell._core.support.lazy import cached_property
from tensorwell._core.values.columns import Batch
from tensorwell._core.values.digest import digest
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Schema
from tensorwell._dataset import Dataset
from tensorwell._dataset.leaf import Leaf
from tensorwell._db import Workspace
from tensorwell._sources import as_source

_SAMPLED_INPUTS = 64


class _CachedRows(Source):
    """The database is only a cache, which each machine builds with an id of its own.

    A state that named that id would be refused by the machine that a job is resumed on.
    """

    def __init__(self, stored: Source, name: str) -> None:
        self._stored, self._name = stored, name

    def __len__(self) -> int:
        return len(self._stored)

    @property
    def schema(self) -> Schema:
        return self._stored.schema

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return self._stored.read(rows, fields)

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        return self._stored.weigh(rows, fields)

    @cached_property
    def identity(self) -> str:
        rows = np.arange(len(self), dtype=np.int64)
        labels = self.read(rows, ["label"])["label"]
        inputs = self.read(rows[:: len(rows) // _SAMPLED_INPUTS + 1].copy(), ["inputs"])["inputs"]
        return f"catalog {self._name} {digest(labels)}{digest(inputs)}"


def rows_of(split: Workspace, name: str) -> Dataset:
    return Dataset(Leaf(_CachedRows(as_source(split), name), None))
