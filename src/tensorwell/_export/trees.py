"""HDF5 and Zarr: a group for each workspace, and an array or a small group for each tensor."""

from pathlib import Path
from typing import Any

from tensorwell._core.values.dtypes import dtype_name
from tensorwell._export.elements import Element, Nullable, Plain, RaggedRows, Sparse
from tensorwell._export.job import Job, dims_of, tables_of, whole_shape
from tensorwell._export.names import IN_HDF5, IN_ZARR, Paths
from tensorwell._export.stores import Hdf5Store, Store, ZarrStore
from tensorwell._sources.files.access.signatures import ZARR_MARKS
from tensorwell._sources.files.common.source import FileSource
from tensorwell.errors import SchemaError


def write_hdf5(job: Job, path: Path, *, compression: str | None = None) -> None:
    store = Hdf5Store(compression)
    with store.created(path, track_order=True) as file:
        _write_tree(job, store, file, Paths(IN_HDF5))


def write_zarr(job: Job, path: Path) -> None:
    for place, source in job.contents.items():
        for name in [*place.split("/"), *(n for table in tables_of(source) for n in table.schema)]:
            if name in {*ZARR_MARKS, ".zattrs"} or "\\" in name:
                raise SchemaError(f"Zarr does not allow the name {name!r}; rename it with move.")
    store = ZarrStore(path.parent)
    with store.created(path) as root:
        _write_tree(job, store, root, Paths(IN_ZARR, path.parent))


def _write_tree(job: Job, store: Store, root: Any, paths: Paths) -> None:
    groups = {place: paths.workspace(place) for place in job.contents}
    stored = {
        (place, name): paths.tensor(place, name).rpartition("/")[2]
        for place, source in job.contents.items()
        for table in tables_of(source)
        for name in table.schema
    }
    true_names: dict[str, Any] = {"paths": paths.respelled} if paths.respelled else {}
    if "" not in job.contents:
        store.set_attrs(root, {}, true_names)
    for place, source in job.contents.items():
        group = root.require_group(groups[place]) if place else root
        tables = tables_of(source)
        # Zarr lists its members in no order, and HDF5 keeps one only when asked.
        order = {"order": [stored[place, name] for table in tables for name in table.schema]}
        store.set_attrs(group, source.attrs, order if place else order | true_names)
        for table in tables:
            first = (source.row_dim or "rows") if table is source else table.row_dim
            elements = {
                name: _element(store, group, stored[place, name], table, name, first)
                for name in table.schema
            }
            for name, element in elements.items():
                note = _note(store, table, name, first)
                if table is source:
                    note["rows"] = first
                store.set_attrs(element.node, table.field_attrs.get(name, {}), note)
            for batch in job.batches(table):
                for name, element in elements.items():
                    element.add(batch[name])
            store.finish()


def _element(
    store: Store, group: Any, stored: str, table: FileSource, name: str, first: str | None
) -> Element:
    field, axis = table.schema[name], table.row_axes.get(name, 0)
    shape = whole_shape(table, name, axis)
    if field.ragged:
        return RaggedRows(store, group, stored, field, len(table))
    if field.sparse:
        return Sparse(store, group, stored, field.dtype, shape, axis)
    if field.nullable:
        return Nullable(store, group, stored, field, shape, axis)
    dims = [] if table.scalar else dims_of(table, name, first)
    return Plain(store, group, stored, field.dtype, shape, axis, dims)


def _note(store: Store, table: FileSource, name: str, first: str | None) -> dict[str, Any]:
    field = table.schema[name]
    note: dict[str, Any] = {"dims": [] if table.scalar else dims_of(table, name, first)}
    if field.type_name == "bytes" or dtype_name(store.stored_dtype(field.dtype)) != field.type_name:
        note["dtype"] = field.type_name
    return note | ({"shape": field.shape} if field.ragged else {})
