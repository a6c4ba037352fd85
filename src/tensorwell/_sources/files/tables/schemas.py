"""One Arrow schema for several files whose columns differ a little."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorwell._sources.arrow.types import arrow_leaves, dtype_of, is_coded_text, pyarrow
from tensorwell._sources.files.common.request import Request
from tensorwell.errors import FormatError, NotFoundError


def conform(table: Any, schema: Any, columns: Sequence[str]) -> Any:
    """`table` with each of `columns` in the type that `schema` has for it; null if absent."""
    pa, present = pyarrow(), set(table.schema.names)
    for name in columns:
        wanted = schema.field(name)
        kind = wanted.type
        if name not in present:
            table = table.append_column(wanted.with_nullable(True), pa.nulls(table.num_rows, kind))
        elif is_coded_text((found := table.schema.field(name)).type) and (
            dtype_of(found.type.value_type).metadata == getattr(dtype_of(kind), "metadata", None)  # type: ignore[union-attr]
        ):
            continue
        elif found.type != kind or found.metadata != wanted.metadata:
            try:
                column = table.column(name).cast(kind)
            except pa.ArrowException as error:
                raise FormatError(
                    f"The column {name!r} does not fit {kind}, its type in other files ({error}); "
                    "leave it out with fields=."
                ) from error
            table = table.set_column(table.schema.get_field_index(name), wanted, column)
    return table


def merge_schemas(paths: Sequence[str], schemas: Sequence[Any], request: Request) -> Any:
    """The wanted columns of every file, each in a type that holds all its values."""
    pa, first = pyarrow(), schemas[0]
    distinct = [
        (p, s) for p, s in zip(paths, schemas, strict=True) if s is first or not s.equals(first)
    ]
    wanted = _wanted_columns([schema for _, schema in distinct], request)
    merged = [column for column in first if wanted is None or column.name in wanted]
    places = {column.name: place for place, column in enumerate(merged)}
    for path, schema in distinct[1:]:
        if not set(schema.names) & set(first.names):
            raise FormatError(f"{paths[0]!r} and {path!r} share no column; open each on its own.")
        for column in schema:
            if column.name in places:
                merged[places[column.name]] = _wider(merged[places[column.name]], column, path)
            elif wanted is None or column.name in wanted:
                places[column.name] = len(merged)
                merged.append(column)
    return pa.schema(merged, metadata=first.metadata)


def _wanted_columns(schemas: Sequence[Any], request: Request) -> set[str] | None:
    homes = {".".join(leaf.path): leaf.path[0] for s in schemas for leaf in arrow_leaves(s)}
    if request.fields is not None:
        with suppress(NotFoundError):
            return {homes[name] for name in request.fields(list(homes))}
    return None


def _wider(known: Any, other: Any, path: str) -> Any:
    pa = pyarrow()
    if known.type == other.type:
        return known.with_nullable(known.nullable or other.nullable)
    plain = [
        c.with_type(c.type.value_type) if pa.types.is_dictionary(c.type) else c
        for c in (known, other)
    ]
    try:
        return pa.unify_schemas([pa.schema([c]) for c in plain], promote_options="permissive")[0]
    except pa.ArrowException:
        raise FormatError(
            f"The column {known.name!r} is {other.type} in {path!r}, but {known.type} in the files "
            "before it; leave it out with fields=, or write the files with one type."
        ) from None
