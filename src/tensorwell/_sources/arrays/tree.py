"""What HDF5 and Zarr share: groups of arrays, some of which together encode one column.

The encodings are AnnData's, named by a group's "encoding-type", and "ragged" for exports.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tensorwell._model.field import parse_dtype
from tensorwell._sources.arrays.cf import decoded
from tensorwell._sources.arrays.derived import Derived, RaggedRows, categorical, masked, nullable
from tensorwell._sources.arrays.sparse import Csr, csc
from tensorwell._sources.arrays.stored import ArrayEntry, StoredArray, no_form
from tensorwell._sources.arrays.workspaces import arrange
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.notes import NOTE, load_note, plain_attrs
from tensorwell._util.arrays import DType
from tensorwell.errors import FormatError

STRUCTURAL = {
    NOTE, "encoding-type", "encoding-version", "h5sparse_format", "h5sparse_shape",
    "_ARRAY_DIMENSIONS", "DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST",
}  # fmt: skip
_SPARSE: dict[str, Callable[..., StoredArray]] = {"csr_matrix": Csr, "csc_matrix": csc}
_NULLABLE = {"nullable-integer", "nullable-boolean", "nullable-string-array", "nullable"}
_COLUMNS = {*_SPARSE, *_NULLABLE, "categorical", "ragged", "awkward-array"}


class Tree(ABC):
    """A file of groups and arrays. A node is the library's own object."""

    is_netcdf = False

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def root(self) -> Any: ...

    @abstractmethod
    def children(self, group: Any) -> dict[str, Any]:
        """Nodes by name, with a string for the reason why one cannot be opened."""

    @abstractmethod
    def is_group(self, node: Any) -> bool: ...

    @abstractmethod
    def raw_attrs(self, node: Any) -> dict[str, Any]: ...

    @abstractmethod
    def dense(self, name: str, node: Any, dtype: DType | None) -> dict[str, ArrayEntry]:
        """An array, or its records' fields, with `dims` set. `dtype` overrides the stored one."""

    def note(self, node: Any) -> dict[str, Any]:
        return load_note(self.raw_attrs(node).get(NOTE))

    def attrs(self, node: Any) -> dict[str, Any]:
        own = {key: v for key, v in self.raw_attrs(node).items() if key not in STRUCTURAL}
        return {**plain_attrs(own), **self.note(node).get("attrs", {})}

    def encoding(self, node: Any) -> str:
        attrs = plain_attrs(self.raw_attrs(node))
        legacy = attrs.get("h5sparse_format")
        return f"{legacy}_matrix" if legacy else str(attrs.get("encoding-type", ""))

    def is_column(self, node: Any) -> bool:
        return isinstance(node, str) or not self.is_group(node) or self.encoding(node) in _COLUMNS

    def entries(self, name: str, node: Any) -> dict[str, ArrayEntry]:
        """The column at `node`; several for an array of records."""
        if isinstance(node, str):
            return {name: no_form(name, self.path, node)}
        note, attrs = self.note(node), self.attrs(node)
        dtype = parse_dtype(note["dtype"]) if "dtype" in note else None
        if self.is_group(node):
            found = {name: self._encoded(name, node, dtype, note)}
            attrs.pop("shape", None)
            attrs.pop("ordered", None)
        else:
            found = self.dense(name, node, dtype)
            if note.get("nan_is_null") and isinstance(cells := found.get(name), StoredArray):
                field = replace(cells.field, nullable=True)
                found[name] = Derived(field, lambda slab: masked(slab, slab != slab), cells)
            elif "null" in note and isinstance(cells := found.get(name), StoredArray):
                field = replace(cells.field, nullable=True)
                found[name] = Derived(field, lambda slab: masked(slab, slab == note["null"]), cells)
        for entry in found.values():
            if isinstance(entry, StoredArray):
                entry.attrs = {**entry.attrs, **attrs}
                if "dims" in note:
                    entry.dims, entry.leads = tuple(note["dims"]), note.get("rows")
        return found

    def array(self, node: Any, dtype: DType | None = None) -> StoredArray:
        """A plain array that the format requires."""
        entry = self.dense(node.name, node, dtype).get(node.name)
        if not isinstance(entry, StoredArray):
            raise FormatError(entry or f"The array {node.name!r} holds records, not values.")
        return entry

    def _encoded(
        self, name: str, group: Any, dtype: DType | None, note: dict[str, Any]
    ) -> ArrayEntry:
        encoding, parts, attrs = self.encoding(group), self.children(group), self.raw_attrs(group)
        if encoding in _SPARSE:
            shape = [int(size) for size in attrs.get("shape", attrs.get("h5sparse_shape", ()))]
            arrays = [self.array(parts[part]) for part in ("data", "indices", "indptr")]
            return _SPARSE[encoding](shape, *arrays)
        if encoding == "categorical":
            labels = parts["categories"]
            labels = self.children(labels)["values"] if self.is_group(labels) else labels
            return categorical(
                self.array(parts["codes"]), self.array(labels).slab(), attrs.get("ordered")
            )
        if encoding in _NULLABLE:
            return nullable(self.array(parts["values"], dtype), self.array(parts["mask"]))
        if encoding == "ragged":
            mask = self.array(parts["mask"]) if "mask" in parts else None
            values = self.array(parts["values"], dtype)
            if "null_items" in parts:
                values = nullable(values, self.array(parts["null_items"]))
            return RaggedRows(values, self.array(parts["shapes"]), mask, note["shape"])
        return no_form(name, self.path, f"it is encoded as {encoding or 'a group'}")

    def walk(
        self, group: Any, place: str = "", above: tuple[Any, ...] = ()
    ) -> Iterator[tuple[str, Any]]:
        """The group and everything under it, by path. A link back up is passed over."""
        yield place, group
        children = self.children(group)
        noted = [name for name in self.note(group).get("order", ()) if name in children]
        for name, node in (dict.fromkeys(noted) | children).items():
            path = f"{place}/{name}" if place else name
            if self.is_column(node):
                yield path, node
            elif not any(node == ancestor for ancestor in (*above, group)):
                yield from self.walk(node, path, (*above, group))

    def contents(
        self, request: OpenRequest, like: str | None, name: str = "data", *, decode: bool = False
    ) -> Contents:
        """`name` is for a root that is itself an array. `decode` follows the CF conventions."""
        root = self.root()
        entries: dict[str, ArrayEntry] = {}
        attrs: dict[str, dict[str, Any]] = {}
        exported: set[str] = set()
        for path, node in [(name, root)] if self.is_column(root) else self.walk(root):
            if self.is_column(node):
                entries |= self.entries(path, node)
                exported.update([path] if not isinstance(node, str) and self.note(node) else [])
            else:
                attrs[path] = self.attrs(node)
        if decode:  # An export has the values as they were stored.
            entries |= decoded(
                {p: e for p, e in entries.items() if p not in exported}, netcdf=self.is_netcdf
            )
        return arrange(request, [self.path], entries, attrs, like, self.note(root).get("paths"))
