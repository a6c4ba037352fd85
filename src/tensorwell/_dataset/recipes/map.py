"""`map`: a user's function from a batch to a batch."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorwell._core.support.pickling import UserFunction
from tensorwell._core.values.coerce import conformed, misfit, stack_rows, to_column
from tensorwell._core.values.columns import Column, row_count, zero_rows
from tensorwell._core.values.dtypes import Ints
from tensorwell._dataset.node import Node, Request, Stage
from tensorwell._dataset.probe import declared_schema, probe
from tensorwell._dataset.structure import Flat, Key, builder, flatten, label, nest
from tensorwell._order.hashing import derive
from tensorwell.errors import SchemaError

_MOST_ROWS_NAMED = 1024


def _names_rng(function: Callable[..., Any]) -> bool:
    """Whether it has a parameter `rng` that a second argument would miss."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    if (rng := parameters.get("rng")) is None or rng.kind is rng.POSITIONAL_ONLY:
        return False
    return rng.kind is rng.KEYWORD_ONLY or list(parameters).index("rng") > 1


def _generator(key: bytes, stage: int, position: int) -> "np.random.Generator":
    """PCG64 by name: NumPy promises its stream for ever, but not that of `default_rng`."""
    seed = int.from_bytes(derive(key, "map", stage, position), "little")
    return np.random.Generator(np.random.PCG64(seed))


class Map(Stage):
    recipe = "map"
    probed_rows = 3

    def __init__(self, parent: Node, function: Callable[..., Any], rng: bool, schema: Any) -> None:
        if not callable(function):
            raise SchemaError(f"{self.recipe} was given {function!r}; give a function.")
        super().__init__(parent, {})
        self._function, self._rng = UserFunction(function), bool(rng)
        self._name = f"{self.recipe}({getattr(function, '__name__', type(function).__name__)})"
        self._rng_by_name = self._rng and _names_rng(function)
        self.plain = False
        self.random_maps += self._rng
        self._declared = schema is not None
        unchanged: dict[Key, Key] = {}
        if schema is None:
            self.schema, unchanged = probe(parent, self.transform, self.probed_rows)
        else:
            self.schema = declared_schema(schema, self._name)
        self.indexes = {
            key
            for key, field in self.schema.items()
            if {key, unchanged.get(key)} & parent.indexes and field.dtype.kind in "iu"
        }

    def over(self, *parents: Node) -> Node:
        if parents[0].schema != self.parent.schema:
            schema = nest(self.schema) if self._declared else None
            return type(self)(parents[0], self._function.call, self._rng, schema)
        moved = copy.copy(self)
        (moved.parent,) = moved.parents = parents
        moved.length, moved.stored_length = parents[0].length, parents[0].stored_length
        return moved

    def needs(self, keys: Sequence[Key]) -> Sequence[Key]:
        return list(self.parent.schema)

    def apply(self, batch: Flat, request: Request, keys: Sequence[Key]) -> Flat:
        if not len(request.rows):
            return {key: zero_rows(self.schema[key], 0) for key in keys}
        columns, _ = self.transform(batch, request)
        if columns.keys() != self.schema.keys():
            found, expected = (", ".join(map(label, flat)) for flat in (columns, self.schema))
            raise self.mistake(f"returned {found}, not {expected}", request.rows)
        return {key: self._checked(key, columns[key], request.rows) for key in keys}

    def _checked(self, key: Key, column: Column, rows: Ints) -> Column:
        field = self.schema[key]
        if difference := misfit(column, field):
            origin = "its schema says" if self._declared else "its first rows gave"
            raise self.mistake(
                f"returned {label(key)} as {difference} as {origin}; return one dtype and shape, "
                "or declare them with schema=, where None marks an axis that varies",
                rows,
            )
        return conformed(column, field)

    def transform(self, batch: Flat, request: Request) -> tuple[Flat, dict[Key, Key]]:
        """The function's columns, and for those that it passed through, their keys in `batch`."""
        given = builder(batch)(list(batch.values()))
        outputs = self.call(given, request, slice(None))
        columns = {key: self._column(key, value, request.rows) for key, value in outputs.items()}
        return columns, self.passed_through(batch, outputs)

    def passed_through(self, inputs: Flat, outputs: Flat) -> dict[Key, Key]:
        if self.schema:
            return {}
        # Nulls are all one object, so they show nothing unless the name is the same.
        nulls = id(None), id(np.ma.masked)
        origins = {id(value): key for key, value in inputs.items() if id(value) not in nulls}
        found = {key: origins[id(value)] for key, value in outputs.items() if id(value) in origins}
        return found | {key: key for key in inputs.keys() & outputs if inputs[key] is outputs[key]}

    def _column(self, key: Key, value: Any, rows: Ints) -> Column:
        listed = isinstance(value, list | tuple)
        column = stack_rows(value, self.schema.get(key)) if listed else to_column(value)
        count = row_count(column) if getattr(column, "ndim", 1) else "a single value, not"
        if count != len(rows):
            raise self.mistake(
                f"returned {count} rows of {label(key)} for a batch of {len(rows)}; a map must "
                "keep the row count, so drop rows with filter",
                rows,
            )
        return column

    def call(self, given: Any, request: Request, which: slice) -> Flat:
        """The function's result, flattened. `which` are the rows of `request` that it is given."""
        try:
            if self._rng:
                generator = _generator(request.key, self.random_maps, request.positions[which][0])
                if self._rng_by_name:
                    result = self._function.call(given, rng=generator)
                else:
                    result = self._function.call(given, generator)
            else:
                result = self._function.call(given)
        except Exception as error:
            error.add_note(f"In {self._name}, {self._on(request.rows[which])}.")
            raise
        flat = flatten(result) if isinstance(result, Mapping | tuple) else None
        if not flat:
            found = f"a {type(result).__name__}" if flat is None else "no field"
            raise self.mistake(f"returned {found}; return a dict or a tuple", request.rows[which])
        return flat

    def mistake(self, what: str, rows: Ints) -> SchemaError:
        error = SchemaError(f"{self._name} {what}.")
        error.add_note(f"That was {self._on(rows)}.")
        return error

    def _on(self, rows: Ints) -> str:
        if not self.length:
            return "on made-up rows, as the dataset is empty; schema= avoids that"
        positions = self.positions(rows[:_MOST_ROWS_NAMED]).tolist()
        more = f" and {len(rows) - len(positions)} more" if len(rows) > len(positions) else ""
        return f"on the source's rows {positions}{more}"
