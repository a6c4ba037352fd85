"""Zarr, versions 2 and 3: one array, or a group."""

import base64
import json
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from math import isfinite
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorwell._model.field import BYTES, STRING, parse_dtype
from tensorwell._sources.arrays.anndata import annotated_contents, is_annotated
from tensorwell._sources.arrays.dense import DenseArray, dense_entries
from tensorwell._sources.arrays.elements import TreeWriter, chunks_for, write_tree
from tensorwell._sources.arrays.stored import PICKLED, ArrayEntry, StoredArray
from tensorwell._sources.arrays.tree import Tree
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import natural_key
from tensorwell._sources.joining import open_each
from tensorwell._sources.registry import ZARR_MARKS
from tensorwell._sources.writing import IN_ZARR, Export, Paths
from tensorwell._util.arrays import Array, DType
from tensorwell._util.extras import require
from tensorwell._util.ranges import offsets_of
from tensorwell.errors import FormatError

_LARGEST_TEXT_CHUNK = 4 << 20
_LARGEST_LIST = 64


def open_format(
    request: OpenRequest, *, name: str | None = None, like: str | None = None, decode: bool = True
) -> Contents:
    def open_one(path: str) -> Contents:
        tree = ZarrTree(path)
        if is_annotated(tree):
            return annotated_contents(tree, request)
        return tree.contents(request, like, name or request.stem, decode=decode)

    return open_each(request, "zarr", open_one)


class _Node:
    """An array or a group, opened by its own folder: listing through zarr would parse all."""

    def __init__(self, folder: str, name: str) -> None:
        zarr = require("zarr", "zarr", "A Zarr store")
        self.folder, self.name = folder, name
        store = zarr.storage.LocalStore(folder, read_only=True)
        self.value = zarr.open(store, mode="r")
        self.is_group = isinstance(self.value, zarr.Group)


def _refusal(folder: str) -> str | None:
    """Why the array in `folder` must not be opened, if so."""
    for mark in ("zarr.json", ".zarray"):
        if os.path.exists(path := os.path.join(folder, mark)):
            with open(path, "rb") as file:
                metadata = json.load(file)
            codecs = json.dumps([metadata.get(key) for key in ("codecs", "filters", "compressor")])
            if "pickle" in codecs.lower():
                return PICKLED
            if metadata.get("dtype") == "|O" and not (
                "vlen-utf8" in codecs or "vlen-bytes" in codecs
            ):
                return "it holds Python objects"
    return None


class ZarrTree(Tree):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        if not os.path.isdir(path):
            raise FormatError(f"{path!r} is a file, but a Zarr store is a folder; unpack it.")
        if reason := _refusal(path):
            raise FormatError(f"{path!r} cannot be read: {reason}; save it as numbers or strings.")
        self._root = _Node(path, "/")

    def root(self) -> _Node:
        return self._root

    def is_group(self, node: Any) -> bool:
        return bool(node.is_group)

    def children(self, group: Any) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        for name in sorted(os.listdir(group.folder), key=natural_key):
            folder = os.path.join(group.folder, name)
            if any(os.path.exists(os.path.join(folder, mark)) for mark in ZARR_MARKS):
                nodes[name] = _refusal(folder) or _Node(folder, f"{group.name.rstrip('/')}/{name}")
        return nodes

    def raw_attrs(self, node: Any) -> dict[str, Any]:
        return dict(node.value.attrs.asdict())

    def dense(self, name: str, node: Any, dtype: DType | None) -> dict[str, ArrayEntry]:
        array = node.value

        def element(stored: DType) -> tuple[DType, tuple[None, ...]]:
            if dtype is None and stored.kind == "O":
                declared = type(array.metadata.dtype).__name__
                return BYTES if "bytes" in declared.lower() else STRING, ()
            return parse_dtype(stored) if dtype is None else dtype, ()

        found = dense_entries(
            DenseArray, name, self.path, lambda: array, array.shape, array.dtype,
            chunks=array.chunks, element=element,
        )  # fmt: skip
        dims = getattr(array.metadata, "dimension_names", None)
        dims = dims or array.attrs.get("_ARRAY_DIMENSIONS")
        for entry in found.values():
            if isinstance(entry, StoredArray) and dims and any(dims):
                entry.dims = tuple(dims)
                # In version 2, xarray keeps the value that means missing as the array's own fill.
                is_number = array.dtype.kind in "iuf" and array.fill_value is not None
                if array.metadata.zarr_format == 2 and is_number:
                    entry.attrs = {"_FillValue": array.fill_value.item()}
        return found


def write(job: Export, path: Path) -> None:
    store = ZarrWriter(path.parent)
    with store.created(path) as root:
        write_tree(job, store, root, Paths(IN_ZARR, path.parent))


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
        if cells.size and isinstance(cells.flat[0], str):
            "".join(cells.flat).encode()  # Fails on half a surrogate pair while its field is known.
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


class ZarrWriter(TreeWriter):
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

    def nearest(self, key: str, value: Any, dtype: DType | None) -> Any:
        """So that xarray unpacks raw values as it would their source."""
        if key == "_FillValue" and dtype is not None and dtype.kind == "f":
            with suppress(ValueError, TypeError):
                return base64.b64encode(np.array(value, "<f8").reshape(()).tobytes()).decode()
        if isinstance(value, np.ndarray) and value.size <= _LARGEST_LIST:
            value = value.item() if value.size == 1 else value.tolist()
        return value if self.keeps(value) else None
