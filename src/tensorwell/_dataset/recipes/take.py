"""`take`: the given rows, in the given order."""

from dataclasses import dataclass
from typing import Any

from tensorwell._core.values.dtypes import Ints
from tensorwell._dataset.node import Node
from tensorwell._dataset.positions import as_positions
from tensorwell._dataset.recipes.reindex import Reindex
from tensorwell.errors import SchemaError


@dataclass(frozen=True)
class _Take:
    rows: slice | Ints

    def choose(self, parent: Node) -> Ints | range:
        if isinstance(self.rows, slice):
            return range(parent.length)[self.rows]
        try:
            return as_positions(self.rows, parent.length)
        except IndexError as error:
            raise SchemaError(f"take cannot move to that version. {error}") from None

    def describe(self) -> str:
        return "take"


def take(parent: Node, selector: Any) -> Node:
    parent.check_rows_may_change("take")
    if isinstance(selector, range) and selector and min(selector[0], selector[-1]) >= 0:
        # As a slice, a billion rows take no memory.
        as_positions([selector[0], selector[-1]], parent.length)
        stop = selector.stop if selector.stop >= 0 else None
        selector = slice(selector.start, stop, selector.step)
    if isinstance(selector, slice):
        return Reindex(parent, _Take(selector))
    rows = as_positions(selector, parent.length)
    return Reindex(parent, _Take(rows), rows)
