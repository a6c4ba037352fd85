"""The schema of a map: declared, or learned from a few rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorwell._core.values.coerce import as_field, field_of
from tensorwell._core.values.columns import zero_rows
from tensorwell._core.values.field import Field
from tensorwell._dataset.node import Node, Request
from tensorwell._dataset.structure import Flat, Key, Slot, label
from tensorwell._order.shuffler import Shuffler
from tensorwell.errors import SchemaError

Transform: TypeAlias = Callable[[Flat, Request], tuple[Flat, dict[Key, Key]]]

_FURTHER_ROWS = 8


def probe(
    parent: Node, transform: Transform, count: int
) -> tuple[dict[Key, Field], dict[Key, Key]]:
    """The fields that `transform` makes, and the inputs that those it passes through came from."""
    samples = [np.arange(min(count, parent.length))]
    varies = any(field.row_bytes is None or field.nullable for field in parent.schema.values())
    if varies and parent.length > count:
        samples.append(np.arange(count, min(count + _FURTHER_ROWS, parent.length)))
    results = [transform(*_sample(parent, places)) for places in samples]
    columns, unchanged = results[0][0], dict(results[0][1].items() & results[-1][1].items())
    schema = {}
    for key in columns:
        try:
            found = [field_of(result[key]) for result, _ in results if key in result]
        except SchemaError as error:
            raise SchemaError(
                f"A map returned {label(key)}, which no field can hold. {error}"
            ) from None
        origin = parent.schema.get(unchanged.get(key))
        schema[key] = origin or _merged(found)
    return schema, unchanged


def _sample(parent: Node, places: Any) -> tuple[Flat, Request]:
    if not parent.length:
        rows = np.zeros(1, dtype=np.int64)
        return {key: zero_rows(field, 1) for key, field in parent.schema.items()}, Request(
            rows, rows
        )
    request = Request(parent.order(Shuffler()).rows(0, places), places)
    return parent.read(request, list(parent.schema)), request


def _merged(fields: Sequence[Field]) -> Field:
    """A sample of nulls says nothing of the dtype, and one that differs shows a ragged axis."""
    telling = [field for field in fields if field.type_name != "object"] or fields
    first, last = telling[0], telling[-1]
    shape = first.shape
    if len(shape) == len(last.shape):
        shape = tuple(a if a == b else None for a, b in zip(shape, last.shape, strict=True))
    nullable = any(field.nullable for field in fields)
    return Field(first.dtype, shape, sparse=first.sparse, nullable=nullable)


def declared_schema(schema: Any, name: str) -> dict[Key, Field]:
    """`schema` is nested as the results are, with a `Field` or (dtype, shape) for each array."""
    if not isinstance(schema, Mapping | tuple | list) or not schema:
        raise SchemaError(
            f"The schema of {name} is {schema!r}; give a dict or a tuple, as the function returns, "
            "of tw.Field or (dtype, shape) pairs."
        )
    return _declared(schema, ())


def _declared(tree: Any, path: tuple[Any, ...]) -> dict[Key, Field]:
    steps = tree if isinstance(tree, Mapping) else {Slot(n): item for n, item in enumerate(tree)}
    flat = {}
    for step, entry in steps.items():
        key = (*path, step) if path or not isinstance(step, str) else step
        nested = (
            isinstance(entry, tuple) and entry and isinstance(entry[0], Mapping | tuple | Field)
        )
        if nested or isinstance(entry, Mapping):
            flat.update(_declared(entry, (*path, step)))
        else:
            flat[key] = as_field(entry, key)
    return flat
