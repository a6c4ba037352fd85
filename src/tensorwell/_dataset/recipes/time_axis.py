"""Consecutive rows stacked into windows, for every kind of field."""

from collections.abc import Mapping

import numpy as np

from tensorwell._core.values.coerce import as_ragged
from tensorwell._core.values.columns import Column, null_rows, zero_rows
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged
from tensorwell._core.values.ranges import expand_ranges, offsets_of
from tensorwell._dataset.structure import Key, label
from tensorwell.errors import SchemaError


class TimeAxis:
    """A window is one array, so sparse rows become dense, and ragged ones are padded.

    `<field>_shapes` then holds each ragged row's own shape, and is null where the row is.
    """

    def __init__(self, rows: Mapping[Key, Field], span: int) -> None:
        self._rows, self._span = rows, span
        self.schema: dict[Key, Field] = {}
        # For each field of a window, the field of the rows that it is made from.
        self.origins: dict[Key, Key] = {}
        for key, field in rows.items():
            nullable = field.nullable and not field.ragged
            self.schema[key] = Field(field.dtype, (span, *field.shape), nullable=nullable)
            self.origins[key] = key
            if field.ragged:
                shapes = self._shapes_key(key)
                shape = span, len(field.shape)
                self.schema[shapes] = Field("int64", shape, nullable=field.nullable)
                self.origins[shapes] = key

    def _shapes_key(self, key: Key) -> str:
        if not isinstance(key, str):
            raise SchemaError(
                f"{label(key)} is ragged, so windows needs a flat dict to add its shapes to; move "
                "the map last."
            )
        if (name := f"{key}_shapes") in self._rows:
            raise SchemaError(
                f"windows adds {name!r} for the ragged field {key!r}, but a field has that name "
                "already; rename it with map, or leave it out with keep."
            )
        return name

    def stacked(self, key: Key, rows: Column) -> Column:
        """The field `key`, from its origin's rows for window after window."""
        field = self._rows[self.origins[key]]
        if field.ragged:
            if self.origins[key] == key:
                return _padded(as_ragged(rows), field, self._span)
            rows = _shapes(as_ragged(rows), field)
        elif field.sparse:
            rows = rows.toarray()
        return rows.reshape(len(rows) // self._span, self._span, *rows.shape[1:])


def _shapes(rows: Ragged, field: Field) -> Column:
    if not field.nullable:
        return rows.shapes
    missing = null_rows(rows)[:, None].repeat(len(field.shape), axis=1)
    return np.ma.MaskedArray(rows.shapes, mask=missing)


def _padded(rows: Ragged, field: Field, span: int) -> Ragged:
    largest = rows.shapes.reshape(-1, span, len(field.shape)).max(axis=1)
    largest = np.maximum(largest, [size or 0 for size in field.shape])
    shapes = np.insert(largest, 0, span, axis=1)
    targets = largest.repeat(span, axis=0)
    starts, sizes = offsets_of(targets.prod(axis=1)), np.diff(rows.offsets)
    if starts[-1] == len(rows.values):
        return Ragged(rows.values, shapes)
    values = zero_rows(Field(field.dtype), int(starts[-1]))
    if len(field.shape) == 1:
        values[expand_ranges(starts[:-1], sizes)] = rows.values
    else:
        for number in np.flatnonzero(sizes).tolist():
            place = values[starts[number] : starts[number + 1]].reshape(targets[number])
            place[tuple(map(slice, rows.shapes[number]))] = rows[number]
    return Ragged(values, shapes)
