"""The count matrices of 10x Genomics, under the names that scanpy gives their parts."""

from collections.abc import Iterator
from typing import Any

from tensorwell._sources.arrays.anndata import Part, cells_and_genes
from tensorwell._sources.arrays.sparse import Csr
from tensorwell._sources.arrays.tree import Tree
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.notes import plain_attrs

_MATRIX = {"barcodes", "data", "indices", "indptr", "shape"}
_NAMES = {
    "name": "var_names",
    "id": "gene_ids",
    "feature_type": "feature_types",
    "gene_names": "var_names",
    "genes": "gene_ids",
}


def tenx_contents(tree: Tree, request: OpenRequest) -> Contents:
    """Empty for any other file. Cell Ranger 2 has a group for each genome, and later ones one."""
    groups = tree.children(tree.root())
    if not all(tree.is_group(node) and set(node) >= _MATRIX for node in groups.values()):
        return {}
    contents = {}
    for name, group in groups.items():
        attrs = tree.attrs(tree.root())
        parts = list(_parts(tree, tree.children(group), attrs))
        contents[name if len(groups) > 1 else ""] = cells_and_genes(
            request, tree.path, parts, attrs
        )[""]
    return contents


def _parts(tree: Tree, members: dict[str, Any], attrs: dict[str, Any]) -> Iterator[Part]:
    genes, cells = tree.array(members["shape"]).slab().tolist()
    arrays = (tree.array(members[part]) for part in ("data", "indices", "indptr"))
    yield Part("X", "", "X", Csr((cells, genes), *arrays))
    yield Part("obs", "_index", "obs_names", tree.array(members["barcodes"]))
    others = {name: node for name, node in members.items() if name not in _MATRIX}
    found = [
        item
        for key, node in others.items()
        for item in ([(key, node)] if tree.is_column(node) else tree.walk(node))
    ]
    for path, node in sorted(found, key=lambda item: _NAMES.get(item[0]) != "var_names"):
        if not tree.is_column(node):
            continue
        array, name = tree.array(node), _NAMES.get(path, path)
        if array.length == genes and path != "_all_tag_keys" and "/" not in path:
            yield Part("var", "_index" if name == "var_names" else name, name, array)
        elif array.length == cells and path in others:
            yield Part("obs", name, name, array)
        elif path != "_all_tag_keys":
            attrs |= plain_attrs({path.replace("/", "."): array.slab()})
