"""`keep` and `fill_nulls`: the same rows, with fewer fields or without nulls."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from tensorwell._dataset.node import Node, ReadRequest, Stage, Unchanged
from tensorwell._dataset.structure import FieldKey, Flat, Slot, label, path_of
from tensorwell._model.casting import cast
from tensorwell._model.cells import as_cells
from tensorwell._model.columns import column_of, misfit
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Rows
from tensorwell._model.naming import Name, listed
from tensorwell._util.arrays import Array, is_masked
from tensorwell.errors import SchemaError


class Keep(Unchanged):
    def __init__(self, parent: Node, keys: Sequence[FieldKey], names: Sequence[Name]) -> None:
        super().__init__(parent, {key: parent.schema[key] for key in keys})
        self._names = names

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


class FillNulls(Stage):
    def __init__(
        self, parent: Node, values: Mapping[FieldKey, Array], given: Mapping[Any, Any]
    ) -> None:
        filled = {key: Field(parent.schema[key].dtype, parent.schema[key].shape) for key in values}
        super().__init__(parent, {**parent.schema, **filled})
        self._values, self._given = values, given

    def makes(self, key: FieldKey) -> bool:
        return key in self._values

    def apply(self, batch: Flat, request: ReadRequest, keys: Sequence[FieldKey]) -> Flat:
        values = self._values
        return {
            k: _filled(k, column, self.schema[k], values[k]) if k in values else column
            for k, column in batch.items()
        }

    def over(self, *parents: Node) -> Node:
        return fill_nulls(parents[0], self._given)


def _filled(key: FieldKey, rows: Rows, field: Field, value: Array) -> Rows:
    column = column_of(rows)
    # A map may have made this batch of a ragged field dense.
    try:
        return column_of(column.as_ragged() if field.ragged else rows).filled(value)
    except SchemaError as error:
        raise SchemaError(f"fill_nulls cannot fill {label(key)}: {error}.") from None


def _exactly(value: Any, field: Field) -> Array | None:
    """`value` in the field's dtype and shape, or None if it does not fit."""
    if field.dtype.kind == "O":
        cells = np.array(value, dtype=object)
        text = {"string": str, "bytes": bytes}.get(field.type_name, object)
        if not all(isinstance(cell, text) and cell is not None for cell in cells.flat):
            return None
    else:
        cells = as_cells(value, field.dtype)
        if is_masked(cells):
            return None
        cells = cast(cells, field.dtype)
    shape = [size or 0 for size in field.shape]
    if not field.ragged:
        return np.broadcast_to(cells, shape)
    if field.nullable and not cells.ndim:
        return cells
    cells = cells if cells.size else cells.reshape(shape)
    return None if misfit(cells[None], field) else cells


def held_exactly(value: Any, field: Field) -> Array | None:
    """`value` in the field's dtype and shape, or None if it does not fit."""
    try:
        return _exactly(value, field)
    except (TypeError, ValueError, OverflowError):
        return None


def fill_nulls(parent: Node, values: Any) -> Node:
    if not isinstance(values, Mapping):
        raise SchemaError(f"fill_nulls was given {values!r}; give a dict from fields to values.")
    checked = {}
    for name, value in values.items():
        for key in parent.find(name, "fill_nulls"):
            field = parent.schema[key]
            if field.sparse:
                continue
            if field.ragged:
                parent.check_unpadded(f"fill_nulls of {label(key)}")
            if (cells := held_exactly(value, field)) is None:
                raise SchemaError(
                    f"fill_nulls cannot put {value!r} in {label(key)}, which is {field}; "
                    "give a value that its dtype holds, and for a ragged field a whole row, or a "
                    "single value if it has nulls inside its rows."
                )
            checked[key] = cells
    return FillNulls(parent, checked, deepcopy(dict(values)))
