"""The few things that an export asks of HDF5 and of Zarr."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from math import isfinite, prod
from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import BYTES, Array, DType, dtype_name
from tensorwell._export.job import cannot_hold, chosen_compression
from tensorwell._sources.files.arrays.tree import STRUCTURAL
from tensorwell._sources.files.common.notes import NOTE, dump_note
from tensorwell._sources.files.formats.hdf5 import h5py

_CHUNK_BYTES = 1 << 20
_TEXT_BYTES = 64
_LARGEST_HDF5_ATTRIBUTE = 32 << 10


def chunks_for(
    shape: Sequence[int], dtype: DType, axis: int, size: int = _CHUNK_BYTES
) -> tuple[int, ...]:
    """Whole rows along `axis`, unless one row is itself too large."""
    chunks = [1 if index == axis else max(1, length) for index, length in enumerate(shape)]
    cell = _TEXT_BYTES if dtype.kind == "O" else dtype.itemsize
    while prod(chunks) * cell > 16 * size:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    chunks[axis] = max(1, min(shape[axis], size // (prod(chunks) * cell)))
    return tuple(chunks)


class Store(ABC):
    @abstractmethod
    def stored_dtype(self, dtype: DType) -> DType:
        """The dtype itself, or one of the format's that holds all its values."""

    @abstractmethod
    def create(
        self,
        group: Any,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        axis: int,
        dims: Sequence[str | None],
    ) -> Any:
        """An array that is to be written in runs along `axis`."""

    @abstractmethod
    def create_growing(self, group: Any, name: str, dtype: DType, expected: int) -> Any:
        """An empty array of one axis, which will hold about `expected` values, or more."""

    @abstractmethod
    def keeps(self, value: Any) -> bool:
        """Whether an attribute comes back from the format just as it went in."""

    def write(self, array: Any, key: Any, cells: Array, dtype: DType) -> None:
        stored = self.stored_dtype(dtype)
        array[key] = cells.view(stored) if dtype.kind in "mM" else cells.astype(stored, copy=False)

    def set_attrs(self, node: Any, attrs: Mapping[str, Any], note: Mapping[str, Any]) -> None:
        native = {
            k: v
            for k, v in attrs.items()
            if k and k not in {*STRUCTURAL, "shape"} and self.keeps(v)
        }
        noted = {key: value for key, value in attrs.items() if key not in native}
        note = {**note, "attrs": noted} if noted else note
        node.attrs.update({**native, NOTE: dump_note(note)} if note else native)


class Hdf5Store(Store):
    def __init__(self, compression: str | None) -> None:
        self._compression = chosen_compression(compression, ("gzip", "lzf"))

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


@cache
def _zarr_bytes() -> Any:
    from zarr.dtype import VariableLengthBytes

    class Bytes(VariableLengthBytes):  # type: ignore[misc]
        """zarr's own warns, whenever its name is written, that the type has no standard yet."""

        def to_json(self, zarr_format: int) -> str:
            return "variable_length_bytes"

    return Bytes()


class ZarrStore(Store):
    def stored_dtype(self, dtype: DType) -> DType:
        return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype

    def _create(self, group: Any, name: str, dtype: DType, **layout: Any) -> Any:
        text = _zarr_bytes() if dtype.metadata == BYTES.metadata else str
        return group.create_array(
            name, dtype=text if dtype.kind == "O" else self.stored_dtype(dtype), **layout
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
        chunks = chunks_for(shape, dtype, axis) if shape else ()
        names = list(dims) if any(dims) else None
        return self._create(
            group, name, dtype, shape=tuple(shape), chunks=chunks, dimension_names=names
        )

    def create_growing(self, group: Any, name: str, dtype: DType, expected: int) -> Any:
        return self._create(group, name, dtype, shape=(0,), chunks=chunks_for([1 << 30], dtype, 0))

    def keeps(self, value: Any) -> bool:
        if isinstance(value, dict):
            return all(isinstance(key, str) and self.keeps(item) for key, item in value.items())
        if isinstance(value, list):
            return all(map(self.keeps, value))
        return isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
