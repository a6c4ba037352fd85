"""AnnData, in HDF5 or Zarr, and the cells-by-genes workspace that it shares with loom."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tensorwell._sources.arrays.derived import categorical
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray
from tensorwell._sources.arrays.tree import Tree
from tensorwell._sources.arrays.workspaces import ArraySource
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.notes import plain_attrs
from tensorwell.errors import NotFoundError

#: The attr in which a tensor remembers its place in an AnnData object, such as "obsm/X_pca".
SLOT = "anndata"
CELLS, GENES, RAW_GENES = "cells", "genes", "raw_genes"
#: Each part of an AnnData object with its dimensions, in the order in which they claim names.
SLOTS = {
    "X": (CELLS, GENES),
    "obs": (CELLS,),
    "var": (GENES,),
    "layers": (CELLS, GENES),
    "obsm": (CELLS,),
    "varm": (GENES,),
    "obsp": (CELLS, CELLS),
    "varp": (GENES, GENES),
    "raw/X": (CELLS, RAW_GENES),
    "raw/var": (RAW_GENES,),
    "raw/varm": (RAW_GENES,),
}


class Part(NamedTuple):
    slot: str
    key: str
    name: str
    entry: ArrayEntry

    @property
    def place(self) -> str:
        return f"{self.slot}/{self.key}" if self.key else self.slot


def is_annotated(tree: Tree) -> bool:
    return tree.encoding(tree.root()) == "anndata"


def annotated_contents(tree: Tree, request: OpenRequest) -> Contents:
    top = tree.children(tree.root())
    if "obs" not in top or "var" not in top:
        raise ValueError("it has no obs and var")
    if "raw" in top and tree.is_group(top["raw"]):
        top |= {f"raw/{name}": node for name, node in tree.children(top["raw"]).items()}
    top |= {name.replace("raw.", "raw/"): node for name, node in top.items()}
    uns = _values(tree, top["uns"]) if "uns" in top else {}
    parts = [part for slot in SLOTS if slot in top for part in _parts(tree, slot, top[slot], uns)]
    note = tree.note(tree.root())
    # An export notes the names that its tensors had, and None for an index that it made up.
    names = note.get("names", {})
    parts = [part._replace(name=names.get(part.place, part.name)) for part in parts]
    parts = [part for part in parts if part.name is not None]
    attrs = plain_attrs(uns) | note.get("attrs", {})
    return cells_and_genes(request, tree.path, parts, attrs)


def cells_and_genes(
    request: OpenRequest, path: str, parts: Iterable[Part], attrs: dict[str, Any]
) -> Contents:
    entries: dict[str, tuple[str, ArrayEntry]] = {}
    for part in parts:
        slot, _, name, entry = part
        name = f"raw.{name.removeprefix('raw.')}" if slot.startswith("raw/") else name
        while name in entries:
            name = f"{slot.removeprefix('raw/')}.{name}"
        if isinstance(entry, StoredArray):
            entry.dims = SLOTS[slot]
            entry.attrs = {**entry.attrs, SLOT: part.place}
        entries[name] = SLOTS[slot][0], entry
    if request.fields is not None:
        with suppress(NotFoundError):
            wanted = set(request.fields([n for n, (dim, _) in entries.items() if dim == CELLS]))
            entries = {n: e for n, e in entries.items() if n in wanted or e[0] != CELLS}
    sources = {}
    for dim in (CELLS, GENES, RAW_GENES):
        found = {name: entry for name, (home, entry) in entries.items() if home == dim}
        columns = {name: entry for name, entry in found.items() if isinstance(entry, StoredArray)}
        if found or dim == CELLS:
            sources[dim] = ArraySource([path], columns, dim)
            # Rows come first in a tensor, even where the file has them last.
            sources[dim].row_axes = {}
            sources[dim].axes = {name: _further_axes(column) for name, column in columns.items()}
            sources[dim].unreadable = {n: why for n, why in found.items() if isinstance(why, str)}
    cells = sources.pop(CELLS)
    cells.annotations, cells.attrs = dict(sources), attrs
    if request.along in sources:
        return {"": _along_genes(cells, sources[request.along])}
    return {"": cells}


def _further_axes(column: StoredArray) -> tuple[str | None, ...]:
    named = (column.dims or ())[1:]
    return *named, *[None] * (len(column.field.shape) - len(named))


def _along_genes(cells: ArraySource, genes: ArraySource) -> ArraySource:
    """The genes' annotations and the matrices, with one row for each gene."""
    columns = {
        name: column.along(1 - column.axis)
        for name, column in cells.columns.items()
        if column.dims == (CELLS, genes.row_dim)
    }
    source = ArraySource(cells.files, {**columns, **genes.columns}, genes.row_dim)
    source.axes |= dict.fromkeys(columns, (CELLS,))
    source.row_axes |= dict.fromkeys(columns, 1)
    source.unreadable = genes.unreadable
    return source


def _parts(tree: Tree, slot: str, node: Any, uns: dict[str, Any]) -> Iterator[Part]:
    kind = slot.removeprefix("raw/")
    if tree.encoding(node) == "null":
        return
    if kind == "X":
        yield Part(slot, "", "X", tree.entries("X", node)["X"])
    elif kind in ("obs", "var"):
        columns, index = _frame(tree, node, uns)
        for key, entry in columns.items():
            unnamed = key == index and key in ("_index", "index")
            yield Part(
                slot, "_index" if key == index else key, f"{kind}_names" if unnamed else key, entry
            )
    elif tree.is_column(node):  # before AnnData 0.7, one array of records
        yield from (Part(slot, key, key, entry) for key, entry in tree.entries("", node).items())
    else:
        for key, child in tree.children(node).items():
            if tree.is_column(child):
                found = tree.entries(key, child)
            else:
                columns, index = _frame(tree, child, {})
                found = {f"{key}.{n}": entry for n, entry in columns.items() if n != index}
            yield from (Part(slot, name, name, entry) for name, entry in found.items())


def _frame(tree: Tree, node: Any, uns: dict[str, Any]) -> tuple[dict[str, ArrayEntry], str]:
    """A data frame's columns, and which of them is the index."""
    if tree.is_column(node):  # before AnnData 0.7: records, with their categories in uns
        columns = tree.entries("", node)
        for key, codes in columns.items():
            if f"{key}_categories" in uns and isinstance(codes, StoredArray):
                columns[key] = categorical(codes, uns[f"{key}_categories"])
        return columns, next(iter(columns))
    attrs, children = plain_attrs(tree.raw_attrs(node)), tree.children(node)
    index = attrs.get("_index", "_index")
    legacy = tree.children(children.pop("__categories")) if "__categories" in children else {}
    columns = {}
    for key in dict.fromkeys([index, *attrs.get("column-order", children)]):
        child = node
        for step in key.split("/"):  # a slash in a column's name made groups
            child = (children if child is node else tree.children(child))[step]
        if key in legacy:
            columns[key] = categorical(tree.array(child), tree.array(legacy[key]).slab())
        else:
            columns |= tree.entries(key, child)
    return columns, index


def _values(tree: Tree, group: Any) -> dict[str, Any]:
    """`uns` as nested dicts. A data frame becomes a dict of its columns."""
    values: dict[str, Any] = {}
    for key, node in tree.children(group).items():
        if isinstance(node, str):
            continue
        if not tree.is_column(node):
            values[key] = _values(tree, node)
        elif tree.encoding(node) == "null":
            values[key] = None
        else:
            found = {
                n: _value(e)
                for n, e in tree.entries("", node).items()
                if isinstance(e, StoredArray)
            }
            values[key] = found.get("", found)
    return values


def _value(column: StoredArray) -> Any:
    cells = column.slab()
    if column.field.sparse:
        return {
            "data": cells.data,
            "indices": cells.indices,
            "indptr": cells.indptr,
            "shape": cells.shape,
        }
    return cells[0] if column.scalar else cells.tolist() if column.field.nullable else cells
