"""Restores the kinds that `export` noted in a Parquet file, because Arrow lacks them."""

from dataclasses import replace
from functools import partial
from typing import Any

from tensorwell._core.values.coerce import conformed
from tensorwell._core.values.field import Field
from tensorwell._sources.files.common.notes import NOTE, load_note
from tensorwell._sources.files.common.source import FileSource
from tensorwell._sources.files.tables.decoded import (
    DecodedSource,
    Decoder,
    cast_column,
    image_decoder,
    join_complex,
    join_sparse,
)
from tensorwell._sources.files.tables.row_groups import GroupedSource


def restore_export(table: GroupedSource) -> FileSource:
    """The table itself, unless `export` wrote it, and noted kinds that Arrow does not have."""
    note = load_note((table.arrow.metadata or {}).get(NOTE.encode()))
    if not note:
        return table
    notes: dict[str, dict[str, Any]] = note["fields"]
    decoders = {name: d for name in notes if (d := _export_decoder(table, name, notes[name]))}
    source = DecodedSource(table, decoders)
    source.row_dim, source.attrs = note.get("rows"), note.get("attrs", {})
    for name in set(notes) & set(source.schema):
        source.field_attrs[name] = notes[name].get("attrs", {})
        if "dims" in notes[name]:
            dims = notes[name]["dims"]
            source.row_axes[name] = dims.index(source.row_dim)
            source.axes[name] = tuple(d for a, d in enumerate(dims) if a != source.row_axes[name])
    return source


def _export_decoder(table: FileSource, name: str, note: dict[str, Any]) -> Decoder | None:
    field = Field(note["dtype"], note["shape"], sparse=note["sparse"], nullable=note["nullable"])
    values = f"{name}.values" if field.sparse else name
    parts = [f"{values}.real", f"{values}.imag"] if field.dtype.kind == "c" else [values]
    inputs = tuple([f"{name}.indices", *parts] if field.sparse else parts)
    # Another program may have dropped or changed the column, and left the note.
    if not set(inputs) <= set(table.schema):
        return None
    stored = table.schema[inputs[0]]
    if field.sparse:
        return Decoder(field, inputs, partial(join_sparse, field))
    if field.dtype.kind not in "mM":
        field = replace(field, nullable=field.nullable or stored.nullable)
    if note.get("codec") and stored.type_name == "bytes":
        return image_decoder(name, field, note["codec"])
    if stored.type_name != note["stored"] and field.dtype.kind not in "mM":
        return None
    decode = partial(join_complex if field.dtype.kind == "c" else cast_column, field)
    return Decoder(field, inputs, lambda *columns: conformed(decode(*columns), field))
