"""HDF5, through h5py. An array that lies in one piece is mapped instead, which is far faster."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tensorwell._model.field import BYTES, STRING, dtype_name, parse_dtype
from tensorwell._sources.arrays.anndata import annotated_contents, is_annotated
from tensorwell._sources.arrays.cf import UNWRITTEN
from tensorwell._sources.arrays.dense import DenseArray, FileArray, Mapped, dense_entries
from tensorwell._sources.arrays.elements import TreeWriter, chunks_for, write_tree
from tensorwell._sources.arrays.hdf5_datasets import enum_attrs, h5py, why_unreadable
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray, no_form
from tensorwell._sources.arrays.tenx import tenx_contents
from tensorwell._sources.arrays.tree import Tree
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import OpenFile, Stamp, map_file
from tensorwell._sources.joining import open_each
from tensorwell._sources.notes import NOTE
from tensorwell._sources.registry import format_by_name
from tensorwell._sources.writing import IN_HDF5, Export, Paths, cannot_hold, chosen_compression
from tensorwell._util.arrays import Array, DType
from tensorwell.errors import FormatError

_LARGEST_HDF5_ATTRIBUTE = 32 << 10

_NETCDF_OWN = (
    "_NCProperties",
    "_Netcdf4Dimid",
    "_Netcdf4Coordinates",
    "_nc3_strict",
    "CLASS",
    "NAME",
)
_BARE_NETCDF_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NETCDF_FILLS = {
    "i1": -127, "u1": 255, "i2": -32767, "u2": 65535, "i4": -(2**31) + 1, "u4": 2**32 - 1,
    "i8": -(2**63) + 2, "u8": 2**64 - 2, "f4": UNWRITTEN, "f8": UNWRITTEN,
}  # fmt: skip


def open_format(request: OpenRequest, *, like: str | None = None, decode: bool = True) -> Contents:
    def open_one(path: str) -> Contents:
        tree = Hdf5Tree(path)
        if is_annotated(tree):
            return annotated_contents(tree, request)
        if like is None and (counts := tenx_contents(tree, request)):
            return counts
        if "pandas_type" in {key for node in tree.root().values() if node for key in node.attrs}:
            raise FormatError(
                f"{path!r} holds a pandas table, part of which is pickled; load it with "
                "pandas.read_hdf if you trust it, and pass the table."
            )
        return tree.contents(request, like, decode=decode and tree.is_netcdf)

    return open_each(request, "hdf5", open_one)


class Hdf5Tree(Tree):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file = OpenFile(path, lambda name: h5py().File(name, "r"))
        self._map = OpenFile(path, map_file)
        self._lengths: dict[str, int] = {}
        attrs = self.raw_attrs(self.root())
        self.is_netcdf = (
            "_NCProperties" in attrs
            or "CF-" in str(attrs.get("Conventions"))
            or format_by_name(path) == "netcdf"
            or (NOTE not in attrs and any(_has_netcdf_mark(self.root(), n) for n in self.root()))
        )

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

    def attrs(self, node: Any) -> dict[str, Any]:
        own = _NETCDF_OWN if self.is_netcdf else ()
        return {key: value for key, value in super().attrs(node).items() if key not in own}

    def dense(self, name: str, node: Any, dtype: DType | None) -> dict[str, ArrayEntry]:
        if node.shape is None:
            return {name: no_form(name, self.path, "it has no shape and no values")}
        if node.external:
            return {name: no_form(name, self.path, "its values lie in another file")}
        sources: list[str] = []
        if reason := why_unreadable(node, sources):
            return {name: no_form(name, self.path, reason)}
        characters = self.is_netcdf and node.dtype == "S1"
        dtype, stamps = BYTES if characters else dtype, list(map(Stamp, sources))

        shape = self._whole_shape(node) if self.is_netcdf else node.shape
        fill = None if shape == node.shape else _unwritten(node)

        def opened() -> Any:
            for stamp in stamps:
                stamp.check()
            return file()[location] if fill is None else _Padded(file()[location], shape, fill)

        def element(stored: DType) -> tuple[DType, tuple[None, ...]]:
            return (dtype, ()) if dtype is not None else _element(stored, node)

        file, location, offset = self._file, node.name, _offset(node)
        kind = DenseArray if offset is None else Mapped
        array = opened if offset is None else FileArray(self._map, offset, node.shape, node.dtype)
        found = dense_entries(
            kind,
            name,
            self.path,
            array,
            shape,
            node.dtype,
            chunks=node.chunks,
            element=element,
        )
        dims = _dims(node)
        for key, stored in _members(name, node.dtype):
            if isinstance(entry := found.get(key), StoredArray):
                entry.attrs = enum_attrs(stored)
                if fill is not None and node.dtype.kind in "iu":
                    entry.attrs["_FillValue"] = fill
                if any(dims):
                    entry.dims, entry.characters = dims, characters
        return found

    def _whole_shape(self, dataset: Any) -> tuple[int, ...]:
        """In NetCDF, an unlimited dimension is as long as the longest variable on it."""
        shape = list(dataset.shape)
        for axis in (axis for axis, most in enumerate(dataset.maxshape) if most is None):
            is_own = dataset.is_scale and not axis
            for scale in [dataset] if is_own else dataset.dims[axis].values()[:1]:
                if scale.name not in self._lengths:
                    users = scale.attrs.get("REFERENCE_LIST", ())
                    sizes = (scale.file[user].shape[number] for user, number in users)
                    self._lengths[scale.name] = max([len(scale), *sizes])
                shape[axis] = max(shape[axis], self._lengths[scale.name])
        return tuple(shape)


class _Padded:
    """A variable whose last records were never written, and so are not in its dataset."""

    def __init__(self, dataset: Any, shape: tuple[int, ...], fill: Array) -> None:
        self._dataset, self._shape, self._fill = dataset, shape, fill

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        pairs = zip((*key, *[slice(None)] * len(self._shape)), self._shape, strict=False)
        cells = np.empty([len(range(size)[part]) for part, size in pairs], self._fill.dtype)
        cells[...] = self._fill
        written = self._dataset[key]
        cells[tuple(map(slice, written.shape))] = written
        return cells


def _unwritten(dataset: Any) -> Array:
    """What NetCDF's own library gives there."""
    dtype = dataset.dtype
    if dtype.kind == "O":
        cell, item = np.empty((), object), h5py().check_vlen_dtype(dtype)
        cell[()] = b"" if item in (str, bytes) else np.empty(0, item)
        return cell
    default = _NETCDF_FILLS.get(dtype.str[1:], np.zeros((), dtype))
    return np.array(dataset.attrs.get("_FillValue", default), dtype).reshape(())


def _members(name: str, dtype: DType) -> Iterator[tuple[str, DType]]:
    """As `dense_entries` names them."""
    yield name, dtype
    for part in dtype.names or ():
        yield from _members(f"{name}.{part}" if name else part, dtype[part])


def _has_netcdf_mark(group: Any, name: str) -> bool:
    is_here = isinstance(group.get(name, getlink=True), h5py().HardLink)
    return is_here and "_Netcdf4Dimid" in group[name].attrs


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
    if dataset.is_scale and "_Netcdf4Coordinates" in dataset.attrs:  # It can have no scales itself.
        scales = {
            int(node.attrs["_Netcdf4Dimid"]): name
            for name, node in dataset.parent.items()
            if node and "_Netcdf4Dimid" in node.attrs and getattr(node, "is_scale", False)
        }
        return tuple(map(scales.get, dataset.attrs["_Netcdf4Coordinates"].tolist()))
    if not {"DIMENSION_LIST", "DIMENSION_LABELS"} & set(dataset.attrs):
        return ()
    return tuple(
        posixpath.basename(axis[0].name) if len(axis) else axis.label or None
        for axis in dataset.dims
    )


def write(job: Export, path: Path, *, compression: str | None = None) -> None:
    store = Hdf5Writer(compression)
    with store.created(path, track_order=True) as file:
        write_tree(job, store, file, Paths(IN_HDF5))


class Hdf5Writer(TreeWriter):
    def __init__(self, compression: str | None) -> None:
        self._compression = chosen_compression(compression, ("gzip", "lzf"))

    @contextmanager
    def created(self, path: Path, **options: Any) -> Iterator[Any]:
        # Without a cache of chunks, a failed write fails at once, and not again as objects close.
        file = h5py().File(path, "w", rdcc_nbytes=0, **options)
        try:
            try:
                yield file
            except BaseException:
                with suppress(OSError, RuntimeError):
                    file.close()
                raise
            file.close()
        except (RuntimeError, ValueError) as error:
            if found := re.search(r"errno = (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
            raise

    def stored_dtype(self, dtype: DType) -> DType:
        if dtype.kind in "mM":
            return np.dtype(np.int64)
        return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype

    def _type(self, dtype: DType) -> Any:
        if dtype.kind != "O":
            return self.stored_dtype(dtype)
        # HDF5's own byte strings end at the first zero byte.
        return (
            h5py().vlen_dtype(np.uint8) if dtype_name(dtype) == "bytes" else h5py().string_dtype()
        )

    def create(
        self,
        group: Any,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        axis: int,
        dims: Sequence[str | None],
    ) -> Any:
        layout = {}
        if shape and prod(shape) and (self._compression or axis):
            layout = {"chunks": chunks_for(shape, dtype, axis), "compression": self._compression}
        array = group.create_dataset(
            name, tuple(shape), self._type(dtype), track_order=True, **layout
        )
        for scale, dim in zip(array.dims, dims, strict=False):
            if dim:
                scale.label = dim
        return array

    def create_growing(self, group: Any, name: str, dtype: DType, expected: int) -> Any:
        chunks = chunks_for([max(1024, expected)], dtype, 0)
        return group.create_dataset(
            name,
            (0,),
            self._type(dtype),
            maxshape=(None,),
            chunks=chunks,
            compression=self._compression,
        )

    def write(self, array: Any, key: Any, cells: Array, dtype: DType) -> None:
        if dtype_name(dtype) == "bytes":
            runs = np.empty(cells.shape, array.dtype)
            for index, cell in np.ndenumerate(cells):
                runs[index] = np.frombuffer(cell, np.uint8)
            # Assignment would take runs of one length for a further axis.
            array.write_direct(runs, dest_sel=key)
        elif dtype.kind == "O" and any("\0" in cell for cell in cells.flat):
            raise cannot_hold("HDF5", array.name, "has a string with a NUL character")
        else:
            super().write(array, key, cells, dtype)

    def keeps(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            fits = value.ndim > 0 and 0 < value.nbytes < _LARGEST_HDF5_ATTRIBUTE
            return fits and value.dtype.kind in "biuf"
        if isinstance(value, list):
            fits = 0 < len(value) < _LARGEST_HDF5_ATTRIBUTE // 16
            return fits and all(isinstance(item, str) and self.keeps(item) for item in value)
        if isinstance(value, str):
            return value.isprintable()
        return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
