"""HDF5, through h5py. An array that lies in one piece is mapped instead, which is far faster."""

import os
import posixpath
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tensorwell._core.support.extras import require
from tensorwell._core.values.dtypes import BYTES, STRING, DType, parse_dtype
from tensorwell._sources.files.access.handles import Handle, map_file
from tensorwell._sources.files.arrays.anndata import annotated_contents, is_annotated
from tensorwell._sources.files.arrays.dense import Dense, Layout, Mapped, dense_entries
from tensorwell._sources.files.arrays.stored import Entry, Stored, no_form
from tensorwell._sources.files.arrays.tree import Tree
from tensorwell._sources.files.common.chain import open_each
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell.errors import FormatError

_BARE_NETCDF_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"


@cache
def h5py() -> Any:
    module = require("h5py", "hdf5", "An HDF5 file")
    # A fork while another thread is inside HDF5 would leave h5py's lock held in the child.
    lock = module._objects.phil
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return module


def open_format(request: Request, *, like: str | None = None) -> Contents:
    def open_one(path: str) -> Contents:
        tree = Hdf5Tree(path)
        if is_annotated(tree):
            return annotated_contents(tree, request)
        if "pandas_type" in {key for node in tree.root().values() if node for key in node.attrs}:
            raise FormatError(
                f"{path!r} holds a pandas table, part of which is pickled; load it with "
                "pandas.read_hdf if you trust it, and pass the table."
            )
        return tree.contents(request, like)

    return open_each(request, "hdf5", open_one)


class Hdf5Tree(Tree):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file = Handle(path, lambda name: h5py().File(name, "r"))
        self._map = Handle(path, map_file)

    def root(self) -> Any:
        return self._file()

    def is_group(self, node: Any) -> bool:
        return isinstance(node, h5py().Group)

    def children(self, group: Any) -> dict[str, Any]:
        nodes = {}
        for name in group:
            link = group.get(name, getlink=True)
            if isinstance(link, h5py().ExternalLink):
                nodes[name] = (
                    f"it is a link to the file {link.filename!r}, which must be opened itself"
                )
            elif isinstance(link, h5py().SoftLink) and group.get(name) is None:
                nodes[name] = f"it is a link to {link.path!r}, which does not exist"
            elif not isinstance(node := group[name], h5py().Datatype):
                label = self.raw_attrs(node).get("NAME")
                if not (isinstance(label, bytes) and label.startswith(_BARE_NETCDF_DIMENSION)):
                    nodes[name] = node
        return nodes

    def raw_attrs(self, node: Any) -> dict[str, Any]:
        attrs = {}
        for key in node.attrs:
            with suppress(OSError, TypeError):  # a type that NumPy has no match for
                attrs[key] = node.attrs[key]
        return attrs

    def dense(self, name: str, node: Any, dtype: DType | None) -> dict[str, Entry]:
        if node.shape is None:
            return {name: no_form(name, self.path, "it has no shape and no values")}
        if node.external:
            return {name: no_form(name, self.path, "its values lie in another file")}

        def element(stored: DType) -> tuple[DType, tuple[None, ...]]:
            return (dtype, ()) if dtype is not None else _element(stored, node)

        file, location, offset = self._file, node.name, _offset(node)
        kind = Dense if offset is None else Mapped
        array = (
            (lambda: file()[location])
            if offset is None
            else Layout(self._map, offset, node.shape, node.dtype)
        )
        found = dense_entries(
            kind,
            name,
            self.path,
            array,
            node.shape,
            node.dtype,
            chunks=node.chunks,
            element=element,
        )
        dims = _dims(node)
        for entry in found.values():
            if isinstance(entry, Stored) and any(dims):
                entry.dims = dims
        return found


def _offset(dataset: Any) -> int | None:
    """Where the values start in the file, if they lie there just as NumPy would hold them."""
    if dataset.dtype.kind not in "biufc" or dataset.chunks or dataset.is_virtual:
        return None
    if dataset.id.get_storage_size() != dataset.nbytes or not dataset.nbytes:
        return None
    if dataset.id.get_type() != h5py().h5t.py_create(dataset.dtype, logical=True):
        return None
    offset: int | None = dataset.id.get_offset()
    return offset


def _element(stored: DType, dataset: Any) -> tuple[DType, tuple[None, ...]]:
    text = h5py().check_string_dtype(stored)
    if text is not None:
        return STRING if text.encoding == "utf-8" or _looks_like_text(dataset) else BYTES, ()
    item = h5py().check_vlen_dtype(stored)
    return (parse_dtype(stored), ()) if item is None else (parse_dtype(item), (None,))


def _looks_like_text(dataset: Any) -> bool:
    """Most writers mark UTF-8 as ASCII; some keep encoded images under that mark too."""
    if dataset.dtype.names:
        return True
    try:
        for cell in np.asarray(dataset[:64] if dataset.shape else dataset[...]).flat:
            cell.decode()
    except UnicodeDecodeError:
        return False
    return True


def _dims(dataset: Any) -> tuple[str | None, ...]:
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    if not {"DIMENSION_LIST", "DIMENSION_LABELS"} & set(dataset.attrs):
        return ()
    return tuple(
        posixpath.basename(axis[0].name) if len(axis) else axis.label or None
        for axis in dataset.dims
    )
