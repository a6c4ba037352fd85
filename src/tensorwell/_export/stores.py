"""The few things that an export asks of HDF5 and of Zarr."""

import os
import pickle
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from math import isfinite, prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorwell._core.support.extras import require
from tensorwell._core.support.limits import MAX_NAME_LENGTH
from tensorwell._core.values.dtypes import BYTES, Array, DType, dtype_name
from tensorwell._core.values.ranges import offsets_of
from tensorwell._export.job import cannot_hold, chosen_compression
from tensorwell._sources.files.arrays.tree import STRUCTURAL
from tensorwell._sources.files.common.notes import NOTE, dump_note
from tensorwell._sources.files.formats.hdf5 import h5py

_CHUNK_BYTES = 1 << 20
_TEXT_BYTES = 64
_LARGEST_TEXT_CHUNK = 4 << 20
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


def _is_plain_key(key: Any) -> bool:
    is_text = isinstance(key, str) and key.isprintable() and 0 < len(key) <= MAX_NAME_LENGTH
    return is_text and key not in {*STRUCTURAL, "shape", "CLASS", "NAME", "pandas_type"}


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

    def finish(self) -> None:  # noqa: B027
        """Write what had to wait for the last row."""

    def write(self, array: Any, key: Any, cells: Array, dtype: DType) -> None:
        stored = self.stored_dtype(dtype)
        array[key] = cells.view(stored) if dtype.kind in "mM" else cells.astype(stored, copy=False)

    def set_attrs(self, node: Any, attrs: Mapping[str, Any], note: Mapping[str, Any]) -> None:
        native = {k: v for k, v in attrs.items() if _is_plain_key(k) and self.keeps(v)}
        noted = {key: value for key, value in attrs.items() if key not in native}
        note = {**note, "attrs": noted} if noted else note
        node.attrs.update({**native, NOTE: dump_note(note)} if note else native)


class Hdf5Store(Store):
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


@cache
def _zarr_bytes() -> Any:
    from zarr.dtype import VariableLengthBytes

    class Bytes(VariableLengthBytes):  # type: ignore[misc]
        """zarr's own warns, whenever its name is written, that the type has no standard yet."""

        def to_json(self, zarr_format: int) -> str:
            return "variable_length_bytes"

    return Bytes()


class _LateText:
    """A Zarr array of text, made after its last row: a chunk's rows depend on their lengths."""

    def __init__(
        self, create: Callable[..., Any], spool: IO[bytes], layout: dict[str, Any], axis: int
    ) -> None:
        self.attrs: dict[str, Any] = {}
        self._create, self._spool, self._layout, self._axis = create, spool, layout, axis
        self._rows = layout["chunks"][axis]
        self._recent_sizes = np.empty(0, np.int64)
        self._offsets: list[int] = []

    def resize(self, shape: tuple[int, ...]) -> None:
        self._layout["shape"] = shape

    def __setitem__(self, key: Any, cells: Array) -> None:
        lengths = np.fromiter(map(len, cells.flat), np.int64, cells.size).reshape(cells.shape)
        sizes = np.moveaxis(lengths, self._axis, 0).reshape(cells.shape[self._axis], -1).sum(axis=1)
        sizes = np.append(self._recent_sizes, sizes)
        ends, most = offsets_of(sizes), max(_LARGEST_TEXT_CHUNK, 2 * sizes.max())
        while (ends[(rows := min(self._rows, len(sizes))) :] - ends[:-rows]).max() > most:
            self._rows //= 2
        self._recent_sizes = sizes[-self._rows :]
        self._offsets.append(self._spool.seek(0, os.SEEK_END))
        pickle.dump((key, cells), self._spool, pickle.HIGHEST_PROTOCOL)

    def write(self) -> None:
        chunks = list(self._layout["chunks"])
        chunks[self._axis] = self._rows
        array = self._create(**self._layout | {"chunks": tuple(chunks), "attributes": self.attrs})
        for offset in self._offsets:
            self._spool.seek(offset)
            key, cells = pickle.load(self._spool)
            array[key] = cells


class ZarrStore(Store):
    def __init__(self, stage: Path) -> None:
        self._spool = stage / "text"
        self._late: list[_LateText] = []

    @contextmanager
    def created(self, path: Path) -> Iterator[Any]:
        zarr = require("zarr", "zarr", "Writing Zarr")
        writing, ended = set[object](), threading.Event()

        class Folder(zarr.storage.LocalStore):  # type: ignore[name-defined,misc]
            """zarr's threads go on writing after an error or Ctrl-C, into a folder that must go."""

            async def set(self, *arguments: Any) -> None:
                await self._unless_ended(super().set, arguments)

            async def set_if_not_exists(self, *arguments: Any) -> None:
                await self._unless_ended(super().set_if_not_exists, arguments)

            async def _unless_ended(self, write: Any, arguments: tuple[Any, ...]) -> None:
                writing.add(token := object())
                try:
                    if not ended.is_set():
                        await write(*arguments)
                finally:
                    writing.discard(token)

        try:
            with self._spool.open("w+b") as self._spooled:
                yield zarr.open_group(Folder(path), mode="w")
        finally:
            ended.set()
            while writing:
                time.sleep(0.001)

    def finish(self) -> None:
        while self._late:
            self._late.pop().write()
        self._spooled.truncate(0)

    def stored_dtype(self, dtype: DType) -> DType:
        return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype

    def _create(self, group: Any, name: str, dtype: DType, axis: int, **layout: Any) -> Any:
        if dtype.kind != "O":
            return group.create_array(name, dtype=self.stored_dtype(dtype), **layout)
        text = _zarr_bytes() if dtype.metadata == BYTES.metadata else str
        create = partial(group.create_array, name, dtype=text)
        if not layout["shape"]:
            return create(**layout)
        self._late.append(_LateText(create, self._spooled, layout, axis))
        return self._late[-1]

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
            group, name, dtype, axis, shape=tuple(shape), chunks=chunks, dimension_names=names
        )

    def create_growing(self, group: Any, name: str, dtype: DType, expected: int) -> Any:
        return self._create(
            group, name, dtype, 0, shape=(0,), chunks=chunks_for([1 << 30], dtype, 0)
        )

    def keeps(self, value: Any) -> bool:
        if isinstance(value, dict):
            return all(isinstance(key, str) and self.keeps(item) for key, item in value.items())
        if isinstance(value, list):
            return all(map(self.keeps, value))
        return isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
