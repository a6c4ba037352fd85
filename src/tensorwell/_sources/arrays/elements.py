"""Writes tensors into groups and arrays, a batch at a time, for HDF5 and Zarr.

The groups follow AnnData's encodings where it has one.
"""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.columns import column_of, zero_rows
from tensorwell._model.field import STRING, Field, dtype_name
from tensorwell._model.kinds.base import Rows
from tensorwell._model.kinds.text import cells_column
from tensorwell._model.limits import MAX_NAME_LENGTH
from tensorwell._sources.arrays.tree import STRUCTURAL
from tensorwell._sources.base import FileSource, tables_of
from tensorwell._sources.notes import NOTE, dump_note
from tensorwell._sources.writing import (
    Export,
    Paths,
    dims_of,
    whole_shape,
    writing_field,
)
from tensorwell._util.arrays import Array, DType
from tensorwell._util.scratch import writing_scratch
from tensorwell.errors import SchemaError

_CHUNK_BYTES = 1 << 20
_TEXT_BYTES = 64
_MOST_INT32 = 2**31 - 1
_INT64, _BOOL = np.dtype(np.int64), np.dtype(bool)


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


def is_plain_key(key: Any) -> bool:
    is_text = isinstance(key, str) and key.isprintable() and 0 < len(key) <= MAX_NAME_LENGTH
    return is_text and key not in {*STRUCTURAL, "shape", "CLASS", "NAME", "pandas_type"}


class TreeWriter(ABC):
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

    def nearest(self, key: str, value: Any, dtype: DType | None) -> Any:
        """An attribute of an array of `dtype` as other programs should see it, if at all."""
        return value if self.keeps(value) else None

    def set_attrs(
        self,
        node: Any,
        attrs: Mapping[str, Any],
        note: Mapping[str, Any],
        dtype: DType | None = None,
    ) -> None:
        shown = {k: self.nearest(k, v, dtype) for k, v in attrs.items() if is_plain_key(k)}
        native = {key: value for key, value in shown.items() if value is not None}
        noted = {k: v for k, v in attrs.items() if k not in native or native[k] is not v}
        note = {**note, "attrs": noted} if noted else note
        node.attrs.update({**native, NOTE: dump_note(note)} if note else native)


def mark(node: Any, encoding: str, version: str = "0.1.0") -> Any:
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


class Element(ABC):
    """`node` is the array or group that takes the tensor's attrs."""

    node: Any

    @abstractmethod
    def add(self, rows: Rows) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Write what is known only after the last row."""


class PlainElement(Element):
    def __init__(
        self,
        store: TreeWriter,
        group: Any,
        name: str,
        dtype: DType,
        shape: Sequence[int],
        axis: int = 0,
        dims: Sequence[str | None] = (),
    ) -> None:
        """`shape` is the whole array's, whose rows run along `axis`."""
        self._store, self._dtype, self._shape, self._axis, self._done = store, dtype, shape, axis, 0
        self.node = store.create(group, name, shape, dtype, axis, dims)

    def add(self, rows: Array) -> None:
        if not self._shape:
            self._store.write(self.node, ..., rows.reshape(()), self._dtype)
            return
        if rows.size:
            key = (*[slice(None)] * self._axis, slice(self._done, self._done + len(rows)))
            self._store.write(self.node, key, np.moveaxis(rows, 0, self._axis), self._dtype)
        self._done += len(rows)


class GrowingElement(Element):
    def __init__(
        self, store: TreeWriter, group: Any, name: str, dtype: DType, expected: int
    ) -> None:
        self._store, self._dtype, self.length = store, dtype, 0
        self.node = store.create_growing(group, name, dtype, expected)

    def add(self, rows: Array) -> None:
        if len(rows):
            start, self.length = self.length, self.length + len(rows)
            self.node.resize((self.length,))
            self._store.write(self.node, slice(start, self.length), rows, self._dtype)


class NullableElement(Element):
    def __init__(
        self,
        store: TreeWriter,
        group: Any,
        name: str,
        field: Field,
        shape: Sequence[int],
        axis: int,
    ):
        kind = {"i": "-integer", "u": "-integer", "b": "-boolean"}.get(field.dtype.kind, "")
        self.node = mark(group.create_group(name), f"nullable{kind if len(shape) == 1 else ''}")
        self._empty = b"" if field.type_name == "bytes" else ""
        self._values = PlainElement(store, self.node, "values", field.dtype, shape, axis)
        self._mask = PlainElement(store, self.node, "mask", _BOOL, shape, axis)
        for part in (self._values, self._mask):
            mark(part.node, "array", "0.2.0")

    def add(self, rows: Rows) -> None:
        cells, missing = np.asarray(rows), cells_column(rows).null_cells()
        if cells.dtype.kind == "O":
            cells = np.where(missing, np.array(self._empty, object), cells)
        self._values.add(cells)
        self._mask.add(missing)


class FilledElement(PlainElement):
    """Nulls as the value that stood for them in a NetCDF file, which other programs understand."""

    fill: int

    def add(self, rows: Rows) -> None:
        if np.ma.filled(rows == self.fill, False).any():
            raise SchemaError(f"it holds {self.fill}, its attr '_FillValue'; delete that attr")
        super().add(np.ma.filled(rows, self.fill))


def _fill_of(table: FileSource, name: str) -> int | None:
    field, fill = table.schema[name], table.field_attrs.get(name, {}).get("_FillValue")
    if not (field.nullable and field.dtype.kind in "iu" and not field.ragged and type(fill) is int):
        return None
    return fill if np.iinfo(field.dtype).min <= fill <= np.iinfo(field.dtype).max else None


class SparseElement(Element):
    def __init__(
        self,
        store: TreeWriter,
        group: Any,
        name: str,
        dtype: DType,
        shape: Sequence[int],
        axis: int,
    ):
        self.node = mark(group.create_group(name), "csc_matrix" if axis else "csr_matrix")
        self.node.attrs["shape"] = list(shape)
        self._store, self._expected = store, 16 * shape[axis]
        self._data = GrowingElement(store, self.node, "data", dtype, self._expected)
        # SciPy's and scanpy's kernels need one type for both.
        self._index = np.dtype(np.int32) if max(shape) <= _MOST_INT32 else _INT64
        self._parts = {
            "indices": GrowingElement(store, self.node, "indices", self._index, self._expected),
            "indptr": GrowingElement(store, self.node, "indptr", self._index, shape[axis] + 1),
        }
        self._parts["indptr"].add(np.zeros(1, np.int64))

    def add(self, rows: Rows) -> None:
        if self._data.length + len(rows.data) > _MOST_INT32 and self._index != _INT64:
            self._index = _INT64
            self._parts = {name: self._widened(name, part) for name, part in self._parts.items()}
        self._parts["indptr"].add(rows.indptr[1:].astype(np.int64) + self._data.length)
        self._data.add(rows.data)
        self._parts["indices"].add(rows.indices)

    def _widened(self, name: str, narrow: GrowingElement) -> GrowingElement:
        with writing_scratch(), tempfile.TemporaryFile(prefix="tensorwell-") as spool:
            for start in range(0, narrow.length, _CHUNK_BYTES):
                spool.write(narrow.node[start : start + _CHUNK_BYTES].tobytes())
            spool.seek(0)
            del self.node[name]
            wide = GrowingElement(self._store, self.node, name, _INT64, self._expected)
            while piece := spool.read(4 * _CHUNK_BYTES):
                wide.add(np.frombuffer(piece, np.int32))
        return wide


class RaggedElement(Element):
    def __init__(self, store: TreeWriter, group: Any, name: str, field: Field, length: int) -> None:
        self.node = mark(group.create_group(name), "ragged")
        self._values = GrowingElement(store, self.node, "values", field.dtype, 16 * length)
        self._blank = zero_rows(Field(field.dtype), 1)
        self._items: GrowingElement | None = None
        self._new_items = partial(
            GrowingElement, store, self.node, "null_items", _BOOL, 16 * length
        )
        self._shapes = PlainElement(store, self.node, "shapes", _INT64, [length, len(field.shape)])
        self._mask = (
            PlainElement(store, self.node, "mask", _BOOL, [length]) if field.nullable else None
        )

    def add(self, rows: Rows) -> None:
        ragged = column_of(rows).as_ragged()
        cells = cells_column(ragged.values)
        if self._items is None and cells.has_null():
            self._items = self._new_items()
            for start in range(0, self._values.length, _CHUNK_BYTES):
                self._items.add(np.zeros(min(_CHUNK_BYTES, self._values.length - start), bool))
        if self._items is not None:
            self._items.add(cells.null_cells())
        self._values.add(cells.filled(self._blank) if cells.has_null() else np.asarray(cells.rows))
        self._shapes.add(ragged.shapes)
        if self._mask is not None:
            self._mask.add(column_of(ragged).null_rows())


class CategoricalElement(Element):
    def __init__(
        self, store: TreeWriter, group: Any, name: str, length: int, attrs: dict[str, Any]
    ) -> None:
        """It takes what describes the categories out of `attrs`."""
        self.node = mark(group.create_group(name), "categorical", "0.2.0")
        self.node.attrs["ordered"] = bool(attrs.pop("ordered", False))
        self._store, self._dtype = store, attrs.pop("category_dtype", None)
        known = dict.fromkeys(attrs.pop("categories", ()))
        self._numbers = {label: number for number, label in enumerate(known)}
        self._codes = PlainElement(store, self.node, "codes", np.dtype(np.int32), [length])
        mark(self._codes.node, "array", "0.2.0")

    def add(self, rows: Array) -> None:
        numbers = self._numbers
        codes = [-1 if cell is None else numbers.setdefault(cell, len(numbers)) for cell in rows]
        self._codes.add(np.array(codes, np.int32))

    def finish(self) -> None:
        values = np.array(list(self._numbers), STRING)
        with suppress(ValueError, TypeError, OverflowError):  # Later rows have brought words.
            typed = values == "True" if self._dtype == "bool" else values.astype(self._dtype or "O")
            values = typed if self._dtype and list(map(str, typed)) == list(values) else values
        labels = PlainElement(self._store, self.node, "categories", values.dtype, [len(values)])
        labels.add(values)
        mark(labels.node, "string-array" if values.dtype.kind == "O" else "array", "0.2.0")


def write_tree(job: Export, store: TreeWriter, root: Any, paths: Paths) -> None:
    groups = {place: paths.workspace(place) for place in job.contents}
    stored = {
        (place, name): paths.tensor(place, name).rpartition("/")[2]
        for place, source in job.contents.items()
        for table in tables_of(source)
        for name in table.schema
    }
    true_names: dict[str, Any] = {"paths": paths.respelled} if paths.respelled else {}
    if "" not in job.contents:
        store.set_attrs(root, {}, true_names)
    for place, source in job.contents.items():
        group = root.require_group(groups[place]) if place else root
        tables = tables_of(source)
        # Zarr lists its members in no order, and HDF5 keeps one only when asked.
        order = {"order": [stored[place, name] for table in tables for name in table.schema]}
        store.set_attrs(group, source.attrs, order if place else order | true_names)
        for table in tables:
            first = (source.row_dim or "rows") if table is source else table.row_dim
            elements = {
                name: _element(store, group, stored[place, name], table, name, first)
                for name in table.schema
            }
            for name, element in elements.items():
                note = _note(store, table, name, first)
                if table is source:
                    note["rows"] = first
                store.set_attrs(
                    element.node, table.field_attrs.get(name, {}), note, table.schema[name].dtype
                )
            for batch in job.batches(table):
                for name, element in elements.items():
                    with writing_field(name, "an array"):
                        element.add(batch[name])
            store.finish()


def _element(
    store: TreeWriter, group: Any, stored: str, table: FileSource, name: str, first: str | None
) -> Element:
    field, axis = table.schema[name], table.row_axes.get(name, 0)
    shape = whole_shape(table, name, axis)
    if field.ragged:
        return RaggedElement(store, group, stored, field, len(table))
    if field.sparse:
        return SparseElement(store, group, stored, field.dtype, shape, axis)
    dims = [] if table.scalar else dims_of(table, name, first)
    if (fill := _fill_of(table, name)) is not None:
        filled = FilledElement(store, group, stored, field.dtype, shape, axis, dims)
        filled.fill = fill
        return filled
    if field.nullable:
        return NullableElement(store, group, stored, field, shape, axis)
    return PlainElement(store, group, stored, field.dtype, shape, axis, dims)


def _note(store: TreeWriter, table: FileSource, name: str, first: str | None) -> dict[str, Any]:
    field = table.schema[name]
    note: dict[str, Any] = {"dims": [] if table.scalar else dims_of(table, name, first)}
    if field.type_name == "bytes" or dtype_name(store.stored_dtype(field.dtype)) != field.type_name:
        note["dtype"] = field.type_name
    if (fill := _fill_of(table, name)) is not None:
        note["null"] = fill
    return note | ({"shape": field.shape} if field.ragged else {})
