"""Loom, versions 2 and 3: an HDF5 matrix of genes by cells, which is turned to cells by genes."""

import html
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwell._model.field import Field
from tensorwell._sources.arrays.anndata import Part, cells_and_genes
from tensorwell._sources.arrays.derived import Derived
from tensorwell._sources.arrays.sparse import ENTRIES_AT_ONCE, Scattered
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.formats.hdf5 import Hdf5Tree
from tensorwell._sources.joining import open_each
from tensorwell._sources.notes import plain_attrs
from tensorwell._util.arrays import Array, scipy_sparse

# Loom writes characters beyond ASCII as XML references.
_unescape = np.frompyfunc(html.unescape, 1, 1)


def open_format(request: OpenRequest, *, sparse: bool = False) -> Contents:
    def open_one(path: str) -> Contents:
        tree = Hdf5Tree(path)
        top = tree.children(tree.root())
        if "matrix" not in top:
            raise ValueError("it has no matrix")
        attrs = tree.attrs(tree.root())
        if "attrs" in top:
            attrs |= plain_attrs(
                {key: node[()] for key, node in tree.children(top["attrs"]).items()}
            )
        attrs.pop("last_modified", None)
        attrs = {k: html.unescape(v) if isinstance(v, str) else v for k, v in attrs.items()}
        return cells_and_genes(request, path, _parts(tree, top, sparse), attrs)

    return open_each(request, "loom", open_one)


def _parts(tree: Hdf5Tree, top: dict[str, Any], sparse: bool) -> Iterator[Part]:
    def members(group: str) -> dict[str, Any]:
        return tree.children(top[group]) if group in top else {}

    def matrix(node: Any) -> StoredArray:
        column = tree.array(node).along(1)
        if not sparse:
            return column
        dtype = np.dtype(np.float32) if column.field.dtype == np.float16 else column.field.dtype
        field = Field(dtype, column.field.shape, sparse=True)
        return Derived(field, lambda slab: scipy_sparse().csr_array(slab, dtype=dtype), column)

    genes, cells = top["matrix"].shape
    yield Part("X", "", "X", matrix(top["matrix"]))
    for group, slot in (("col_attrs", "obs"), ("row_attrs", "var")):
        for key, node in members(group).items():
            for name, entry in tree.entries(key, node).items():
                wide = isinstance(entry, StoredArray) and entry.field.shape
                yield Part(f"{slot}m" if wide else slot, name, name, _as_text(entry))
    for key, node in members("layers").items():
        yield Part("layers", key, key, matrix(node))
    for group, slot, size in (("col_graphs", "obsp", cells), ("row_graphs", "varp", genes)):
        for key, node in members(group).items():
            yield Part(
                slot, key, key, _graph(*(tree.array(node[part]) for part in "abw"), size=size)
            )


def _as_text(entry: ArrayEntry) -> ArrayEntry:
    if isinstance(entry, str):
        return entry
    entry.attrs.pop("last_modified", None)
    return Derived(entry.field, _unescape, entry) if entry.field.type_name == "string" else entry


def _graph(*parts: StoredArray, size: int) -> StoredArray:
    def triples() -> Iterator[tuple[Array, Array, Array]]:
        for a, b, w in zip(*(part.pieces(ENTRIES_AT_ONCE) for part in parts), strict=True):
            yield a.astype(np.int64), b.astype(np.int64), w

    weights = parts[-1]
    return Scattered(weights.path, (size, size), weights.field.dtype, weights.length, triples)
