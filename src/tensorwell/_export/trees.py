"""HDF5 and Zarr: a group for each workspace, and an array or a small group for each tensor."""

from pathlib import Path
from typing import Any

from tensorwell._core.support.extras import require
from tensorwell._core.values.dtypes import dtype_name
from tensorwell._export.elements import Element, Nullable, Plain, RaggedRows, Sparse
from tensorwell._export.job import Job, dims_of, tables_of, whole_shape
from tensorwell._export.stores import Hdf5Store, Store, ZarrStore
from tensorwell._sources.files.access.signatures import ZARR_MARKS
from tensorwell._sources.files.common.source import FileSource
from tensorwell._sources.files.formats.hdf5 import h5py
from tensorwell.errors import SchemaError


def write_hdf5(job: Job, path: Path, *, compression: str | None = None) -> None:
    store = Hdf5Store(compression)
    with h5py().File(path, "w", track_order=True) as file:
        _write_tree(job, store, file)


def write_zarr(job: Job, path: Path) -> None:
    zarr = require("zarr", "zarr", "Writing Zarr")
    for place, source in job.contents.items():
        for name in [*place.split("/"), *(n for table in tables_of(source) for n in table.schema)]:
            if name in {*ZARR_MARKS, ".zattrs"} or "\\" in name:
                raise SchemaError(f"Zarr does not allow the name {name!r}; rename it with move.")
    _write_tree(job, ZarrStore(), zarr.open_group(zarr.storage.LocalStore(path), mode="w"))


def _write_tree(job: Job, store: Store, root: Any) -> None:
    for place, source in job.contents.items():
        group = root.require_group(place) if place else root
        tables = tables_of(source)
        # Zarr lists its members in no order, and HDF5 keeps one only when asked.
        store.set_attrs(group, source.attrs, {"order": [n for t in tables for n in t.schema]})
        for table in tables:
            first = (source.row_dim or "rows") if table is source else table.row_dim
            elements = {name: _element(store, group, table, name, first) for name in table.schema}
            for name, element in elements.items():
                note = _note(store, table, name, first)
                if table is source:
                    note["rows"] = first
                store.set_attrs(element.node, table.field_attrs.get(name, {}), note)
            for batch in job.batches(table):
                for name, element in elements.items():
                    element.add(batch[name])


def _element(store: Store, group: Any, table: FileSource, name: str, first: str | None) -> Element:
    field, axis = table.schema[name], table.row_axes.get(name, 0)
    shape = whole_shape(table, name, axis)
    if field.ragged:
        return RaggedRows(store, group, name, field, len(table))
    if field.sparse:
        return Sparse(store, group, name, field.dtype, shape, axis)
    if field.nullable:
        return Nullable(store, group, name, field, shape, axis)
    dims = [] if table.scalar else dims_of(table, name, first)
    return Plain(store, group, name, field.dtype, shape, axis, dims)


def _note(store: Store, table: FileSource, name: str, first: str | None) -> dict[str, Any]:
    field = table.schema[name]
    note: dict[str, Any] = {"dims": [] if table.scalar else dims_of(table, name, first)}
    if field.type_name == "bytes" or dtype_name(store.stored_dtype(field.dtype)) != field.type_name:
        note["dtype"] = field.type_name
    return note | ({"shape": field.shape} if field.ragged else {})
