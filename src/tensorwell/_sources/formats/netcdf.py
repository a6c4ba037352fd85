"""NetCDF. Version 4 is HDF5; the classic kinds are mapped where SciPy finds their variables."""

from typing import Any

import numpy as np

from tensorwell._model.field import BYTES, parse_dtype
from tensorwell._sources.arrays.cf import decoded
from tensorwell._sources.arrays.dense import FileArray, Mapped
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray
from tensorwell._sources.arrays.workspaces import arrange
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import OpenFile, map_file
from tensorwell._sources.formats.hdf5 import Hdf5Tree
from tensorwell._sources.joining import open_each
from tensorwell._sources.notes import plain_attrs
from tensorwell._util.extras import require
from tensorwell.errors import FormatError


def open_format(request: OpenRequest, *, like: str | None = None, decode: bool = True) -> Contents:
    def open_one(path: str) -> Contents:
        with open(path, "rb") as file:
            magic = file.read(4)
        if magic == b"CDF\x05":
            raise FormatError(f"{path!r} is CDF-5; convert it with 'nccopy -k nc4'.")
        if not magic.startswith(b"CDF"):
            tree = Hdf5Tree(path)
            tree.is_netcdf = True
            return tree.contents(request, like, decode=decode)
        entries, attrs = _classic(path)
        entries = decoded(entries, netcdf=True) if decode else entries
        return arrange(request, [path], entries, {"": attrs}, like)

    return open_each(request, "netcdf", open_one)


def _classic(path: str) -> tuple[dict[str, ArrayEntry], dict[str, Any]]:
    scipy_io, handle = (
        require("scipy.io", "netcdf", "A classic NetCDF file"),
        OpenFile(path, map_file),
    )
    with scipy_io.netcdf_file(path, mmap=True) as file:
        entries: dict[str, ArrayEntry] = {
            name.encode("latin-1").decode(): _variable(handle, variable)
            for name, variable in file.variables.items()
        }
        return entries, _attrs(file)


def _attrs(owner: Any) -> dict[str, Any]:
    """Numbers as arrays, as NetCDF 4 gives them, so that they keep their types."""
    pairs = owner._attributes.items()
    return plain_attrs({k: v if isinstance(v, bytes) else np.atleast_1d(v) for k, v in pairs})


def _variable(handle: OpenFile, variable: Any) -> StoredArray:
    """It holds nothing of SciPy's, whose map keeps a descriptor."""
    data = whole = variable.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    offset, characters = data.ctypes.data - whole.ctypes.data, data.dtype.kind == "S"
    layout = FileArray(handle, offset, data.shape, data.dtype, strides=data.strides)
    array = Mapped(
        handle.stamp.path, layout, data.shape, BYTES if characters else parse_dtype(data.dtype)
    )
    array.dims = tuple(dim.encode("latin-1").decode() for dim in variable.dimensions)
    array.attrs, array.characters = _attrs(variable), characters
    return array
