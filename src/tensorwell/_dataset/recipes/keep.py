"""`keep`: only some of the fields. The others are not read."""

from collections.abc import Sequence
from typing import Any

from tensorwell._core.values.dtypes import Ints
from tensorwell._dataset.naming import Name, listed
from tensorwell._dataset.node import Node, Request, Stage
from tensorwell._dataset.structure import Flat, Key, Slot, path_of
from tensorwell.errors import SchemaError


class Keep(Stage):
    def __init__(self, parent: Node, keys: Sequence[Key], names: Sequence[Name]) -> None:
        super().__init__(parent, {key: parent.schema[key] for key in keys})
        self._names = names

    def apply(self, batch: Flat, request: Request, keys: Sequence[Key]) -> Flat:
        return batch

    def read_runs(self, request: Request, length: int, keys: Sequence[Key]) -> Flat:
        return self.parent.read_runs(request, length, keys)

    def read_into(self, request: Request, outs: Flat, places: Ints) -> None:
        self.parent.read_into(request, outs, places)

    def over(self, *parents: Node) -> Node:
        return keep(parents[0], self._names)


def keep(parent: Node, fields: Any) -> Node:
    names = listed(fields, "keep")
    keys = parent.find(names, "keep")
    if any(isinstance(step, Slot) for key in keys for step in path_of(key)):
        raise SchemaError("keep needs batches that are dicts, not tuples; move the map last.")
    if not all(isinstance(key, str) for key in keys):
        kept = set(keys)
        keys = [key for key in parent.schema if key in kept]
    return Keep(parent, keys, names)
