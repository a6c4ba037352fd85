"""`sort`: rows in the order of their values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Ints
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.reindex import Reindex
from tensorwell._dataset.sorting import check_scalars, ranks
from tensorwell._dataset.structure import Key, spelled


@dataclass(frozen=True)
class _Sort:
    keys: list[Key]
    descending: bool

    def choose(self, parent: Node) -> Ints:
        columns = parent.whole(self.keys)
        return np.lexsort([ranks(c, descending=self.descending) for c in reversed(columns)])

    def describe(self) -> str:
        return f"sort([{spelled(self.keys)}], descending={self.descending})"


def sort(parent: Node, fields: Any, descending: bool) -> Node:
    parent.check_rows_may_change("sort")
    keys = parent.find(fields, "sort")
    check_scalars(parent, keys, "sort")
    return Reindex(parent, _Sort(keys, bool(descending)))
