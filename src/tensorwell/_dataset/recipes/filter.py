"""`filter`: the rows that meet a condition, found once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell._core.filters import Filter, as_filter
from tensorwell._core.support.pickling import UserFunction
from tensorwell._core.values.coerce import as_array
from tensorwell._core.values.columns import is_masked, row_count
from tensorwell._core.values.dtypes import Array
from tensorwell._core.values.rowset import RowSet
from tensorwell._dataset.naming import Name, listed
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.reindex import Reindex
from tensorwell._dataset.structure import Flat, nest
from tensorwell.errors import SchemaError


@dataclass(frozen=True)
class _ByTensors:
    condition: Filter

    def choose(self, parent: Node) -> RowSet:
        return RowSet.from_mask(parent.matching(self.condition))

    def describe(self) -> str:
        return "filter"


@dataclass(frozen=True)
class _ByFunction:
    function: UserFunction
    names: list[Name] | None

    def choose(self, parent: Node) -> RowSet:
        keys = list(parent.schema) if self.names is None else parent.find(self.names, "filter")
        masks = map(self._mask, parent.scan(keys)) if parent.length else [np.empty(0, bool)]
        return RowSet.from_mask(np.concatenate(list(masks)))

    def _mask(self, batch: Flat) -> Array:
        count = row_count(next(iter(batch.values())))
        result = self.function.call(nest(batch))
        mask = as_array(result.filled(False) if is_masked(result) else result)
        if mask.dtype != bool or mask.shape != (count,):
            raise SchemaError(
                f"The filter's function returned {mask.dtype} of the shape {mask.shape} for a "
                f"batch of {count} rows; return one boolean for each row."
            )
        return mask.copy()

    def describe(self) -> str:
        return "filter"


def filter_rows(parent: Node, condition: Any, fields: Any) -> Node:
    parent.check_rows_may_change("filter")
    names = None if fields is None else listed(fields, "filter")
    if isinstance(condition := as_filter(condition), Filter):
        if names is not None:
            parent.find(names, "filter")
        return Reindex(parent, _ByTensors(condition))
    if not callable(condition):
        raise SchemaError(
            f"filter was given a {type(condition).__name__}; give a tensor filter such as "
            'ws["label"] < 5, or a function from a batch to a mask. A ready mask goes to take.'
        )
    return Reindex(parent, _ByFunction(UserFunction(condition), names))
