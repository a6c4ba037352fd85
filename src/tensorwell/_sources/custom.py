"""Users' own sources, subclassed or duck-typed, with what they return checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorwell._core.source import Source
from tensorwell._core.support.arguments import whole_number
from tensorwell._core.values.coerce import (
    as_field,
    as_ragged,
    conformed,
    misfit,
    stack_rows,
    to_column,
)
from tensorwell._core.values.columns import Batch, Column, row_count, zero_rows
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Schema
from tensorwell._sources import public
from tensorwell._sources.picking import Picker, picked
from tensorwell.errors import SchemaError


def _value(owner: Any, name: str, default: Any = None) -> Any:
    """A member that users may write as an attribute, a property or a method."""
    member = getattr(owner, name, default)
    return member() if callable(member) else member


class CheckedSource(Source):
    """Looks only at the members of `tw.Source`: a `positions` of the user's is their own."""

    def __init__(self, inner: Any, fields: Picker | None = None) -> None:
        self._inner, self._name = inner, type(inner).__qualname__
        declared = _value(inner, "schema")
        if not isinstance(declared, Mapping):
            raise SchemaError(
                f"The schema of {self._name} is {declared!r}; give it a dict from each field's "
                "name to a tw.Field or a (dtype, shape) pair."
            )
        self._schema = {name: as_field(declared[name], name) for name in picked(declared, fields)}
        self._length = len(inner)

    @property
    def schema(self) -> Schema:
        return self._schema

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        if not len(rows):
            return {name: zero_rows(self._schema[name], 0) for name in fields}
        batch = self._inner.read(rows.copy(), list(fields))
        if not isinstance(batch, Mapping):
            raise SchemaError(
                f"{self._name}.read returned a {type(batch).__name__}; return a dict of arrays."
            )
        return {name: self._checked(batch, name, len(rows)) for name in fields}

    def _checked(self, batch: Mapping[str, Any], name: str, count: int) -> Column:
        if name not in batch:
            raise SchemaError(f"{self._name}.read left out {name!r}; return every field asked for.")
        field, value = self._schema[name], batch[name]
        column = stack_rows(value, field) if isinstance(value, list | tuple) else to_column(value)
        found = row_count(column) if getattr(column, "ndim", 1) else "no"
        if found != count:
            raise SchemaError(
                f"{self._name}.read returned {found} rows of {name!r} when asked for {count}; "
                "return one for each position, in the order given, repeats included."
            )
        if difference := misfit(column, field):
            raise SchemaError(
                f"{self._name}.read returned {name!r} as {difference}; make it match the schema."
            )
        column = conformed(column, field)
        return as_ragged(column) if field.ragged else column

    @property
    def identity(self) -> str:
        name = str(_value(self._inner, "identity", self._name))
        # With no way back to another version, that is simply other data.
        return name if self.version is None or self._moves else f"{name} {self.version}"

    @property
    def _moves(self) -> bool:
        inherited = getattr(type(self._inner), "at", None) is public.Source.at
        return callable(getattr(self._inner, "at", None)) and not inherited

    @property
    def version(self) -> int | None:
        version: int | None = _value(self._inner, "version")
        return version

    @property
    def pin(self) -> Any:
        return self.version if self._moves else None

    @property
    def costly(self) -> bool:
        return bool(_value(self._inner, "costly"))

    def blocks(self) -> int | Ints | None:
        blocks = _value(self._inner, "blocks")
        if blocks is None:
            return None
        if not np.ndim(blocks):
            return whole_number(blocks, f"The block size of {self._name}", least=1)
        edges = np.asarray(blocks)
        well_formed = edges.ndim == 1 and edges.dtype.kind in "iu" and len(edges)
        if not well_formed or edges[0] or edges[-1] != len(self) or (edges[1:] < edges[:-1]).any():
            raise SchemaError(
                f"{self._name}.blocks returned {edges}; return the rows per block, ascending "
                f"edges from 0 to {len(self)}, or None."
            )
        return edges.astype(np.int64)

    def at(self, version: Any) -> Source:
        if not self._moves:
            raise public.no_versions(self._inner, version)
        return CheckedSource(self._inner.at(version))

    def read_ahead(self, rows: Ints, fields: Sequence[str]) -> None:
        if hint := getattr(self._inner, "read_ahead", None):
            hint(rows.copy(), list(fields))
