"""`with_index`: each row's position in its stored dimension, as a field."""

from collections.abc import Sequence

import numpy as np

from tensorwell._dataset.node import Node, ReadRequest, Stage
from tensorwell._dataset.recipes.windows import Windows
from tensorwell._dataset.structure import FieldKey, Flat, added_keys, clashes, offsets_in
from tensorwell._model.field import Field
from tensorwell.errors import SchemaError


class WithIndex(Stage):
    def __init__(self, parent: Node, name: str) -> None:
        if not isinstance(name, str):
            raise SchemaError(f"with_index's name is {name!r}; give a string.")
        added = added_keys(parent.schema, name)
        if clashes(parent.schema, added):
            raise SchemaError(f"A field is named {name!r} already; give with_index another name.")
        # Under an offset goes the position of that offset's row alone.
        windows = [node for node in parent.walk() if isinstance(node, Windows)]
        offsets = windows[-1].offsets if windows else []
        wanted = offsets_in(parent.schema)
        by_offset = bool(wanted) and set(wanted) <= set(offsets)
        self._columns = {key: offsets.index(key[0]) if by_offset else None for key in added}
        field = Field("int64", parent.index_shape[by_offset:])
        super().__init__(parent, {**parent.schema, **dict.fromkeys(added, field)})
        self.indexes.update(added)
        self._name = name

    def needs(self, keys: Sequence[FieldKey]) -> Sequence[FieldKey]:
        return [key for key in keys if key not in self._columns]

    def makes(self, key: FieldKey) -> bool:
        return key in self._columns

    def apply(self, batch: Flat, request: ReadRequest, keys: Sequence[FieldKey]) -> Flat:
        if len(batch) < len(keys):
            positions = self.positions(request.rows)
            for key, column in self._columns.items():
                batch[key] = np.array(positions if column is None else positions[:, column])
        return {key: batch[key] for key in keys}

    def over(self, *parents: Node) -> Node:
        return WithIndex(parents[0], self._name)
