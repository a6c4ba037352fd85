"""Zarr, versions 2 and 3: one array, or a group."""

import json
import os
from typing import Any

from tensorwell._core.support.extras import require
from tensorwell._core.values.dtypes import BYTES, STRING, DType, parse_dtype
from tensorwell._sources.files.access.paths import natural_key
from tensorwell._sources.files.access.signatures import ZARR_MARKS
from tensorwell._sources.files.arrays.anndata import annotated_contents, is_annotated
from tensorwell._sources.files.arrays.dense import Dense, dense_entries
from tensorwell._sources.files.arrays.stored import PICKLED, Entry, Stored
from tensorwell._sources.files.arrays.tree import Tree
from tensorwell._sources.files.common.chain import open_each
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell.errors import FormatError


def open_format(request: Request, *, name: str | None = None, like: str | None = None) -> Contents:
    def open_one(path: str) -> Contents:
        tree = ZarrTree(path)
        if is_annotated(tree):
            return annotated_contents(tree, request)
        return tree.contents(request, like, name or request.stem)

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

    def dense(self, name: str, node: Any, dtype: DType | None) -> dict[str, Entry]:
        array = node.value

        def element(stored: DType) -> tuple[DType, tuple[None, ...]]:
            if dtype is None and stored.kind == "O":
                declared = type(array.metadata.dtype).__name__
                return BYTES if "bytes" in declared.lower() else STRING, ()
            return parse_dtype(stored) if dtype is None else dtype, ()

        found = dense_entries(
            Dense, name, self.path, lambda: array, array.shape, array.dtype,
            chunks=array.chunks, element=element,
        )  # fmt: skip
        dims = getattr(array.metadata, "dimension_names", None)
        dims = dims or array.attrs.get("_ARRAY_DIMENSIONS")
        for entry in found.values():
            if isinstance(entry, Stored) and dims and any(dims):
                entry.dims = tuple(dims)
        return found
