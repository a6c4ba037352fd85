"""`fill_nulls`: a value in place of each null."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from tensorwell._core.values.casting import cast
from tensorwell._core.values.coerce import misfit
from tensorwell._core.values.columns import Column, concat_rows, is_masked
from tensorwell._core.values.convert import to_array
from tensorwell._core.values.dtypes import Array
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged
from tensorwell._dataset.node import Node, Request, Stage
from tensorwell._dataset.structure import Flat, Key, label
from tensorwell.errors import SchemaError


class FillNulls(Stage):
    def __init__(self, parent: Node, values: Mapping[Key, Array], given: Mapping[Any, Any]) -> None:
        filled = {key: Field(parent.schema[key].dtype, parent.schema[key].shape) for key in values}
        super().__init__(parent, {**parent.schema, **filled})
        self._values, self._given = values, given

    def apply(self, batch: Flat, request: Request, keys: Sequence[Key]) -> Flat:
        values = self._values
        return {
            k: _filled(column, values[k]) if k in values else column for k, column in batch.items()
        }

    def over(self, *parents: Node) -> Node:
        return fill_nulls(parents[0], self._given)


def _filled(column: Column, value: Array) -> Column:
    if isinstance(column, Ragged):
        rows = Ragged(column.values, column.shapes)
        if column.nulls is None or not column.nulls.any():
            return rows
        picks = np.where(column.nulls, len(rows), np.arange(len(rows)))
        return concat_rows([rows, Ragged(value, [value.shape])])[picks]
    if column.dtype.kind == "O":
        missing = np.array([cell is None for cell in column.flat], bool).reshape(column.shape)
    else:
        missing = np.ma.getmaskarray(column)
    return np.where(missing, value, np.asarray(column))


def _exactly(value: Any, field: Field) -> Array | None:
    """`value` in the field's dtype and shape, or None if it does not fit."""
    if field.dtype.kind == "O":
        cells = np.array(value, dtype=object)
        text = {"string": str, "bytes": bytes}.get(field.type_name, object)
        if not all(isinstance(cell, text) and cell is not None for cell in cells.flat):
            return None
    else:
        cells = to_array(value)
        if is_masked(cells):
            return None
        cells = cast(cells, field.dtype)
    shape = [size or 0 for size in field.shape]
    if not field.ragged:
        return np.broadcast_to(cells, shape)
    cells = cells if cells.size else cells.reshape(shape)
    return None if misfit(cells[None], field) else cells


def fill_nulls(parent: Node, values: Any) -> Node:
    if not isinstance(values, Mapping):
        raise SchemaError(f"fill_nulls was given {values!r}; give a dict from fields to values.")
    checked = {}
    for name, value in values.items():
        for key in parent.find(name, "fill_nulls"):
            field = parent.schema[key]
            if field.sparse:
                continue
            try:
                cells = _exactly(value, field)
            except (TypeError, ValueError, OverflowError):
                cells = None
            if cells is None:
                raise SchemaError(
                    f"fill_nulls cannot put {value!r} in {label(key)}, which is {field}; "
                    "give a value that its dtype holds, and for a ragged field a whole row."
                )
            checked[key] = cells
    return FillNulls(parent, checked, deepcopy(dict(values)))
