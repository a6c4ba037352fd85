"""One tensor as an array, or as a group of arrays, written a batch at a time.

The groups follow AnnData's encodings where it has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._core.values.coerce import as_ragged
from tensorwell._core.values.columns import Column, null_rows
from tensorwell._core.values.dtypes import STRING, Array, DType
from tensorwell._core.values.field import Field
from tensorwell._export.stores import Store

_INT64, _BOOL = np.dtype(np.int64), np.dtype(bool)


def mark(node: Any, encoding: str, version: str = "0.1.0") -> Any:
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


class Element(ABC):
    """`node` is the array or group that takes the tensor's attrs."""

    node: Any

    @abstractmethod
    def add(self, rows: Column) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Write what is known only after the last row."""


class Plain(Element):
    def __init__(
        self,
        store: Store,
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


class Growing(Element):
    def __init__(self, store: Store, group: Any, name: str, dtype: DType, expected: int) -> None:
        self._store, self._dtype, self.length = store, dtype, 0
        self.node = store.create_growing(group, name, dtype, expected)

    def add(self, rows: Array) -> None:
        if len(rows):
            start, self.length = self.length, self.length + len(rows)
            self.node.resize((self.length,))
            self._store.write(self.node, slice(start, self.length), rows, self._dtype)


class Nullable(Element):
    def __init__(
        self, store: Store, group: Any, name: str, field: Field, shape: Sequence[int], axis: int
    ):
        kind = {"i": "-integer", "u": "-integer", "b": "-boolean"}.get(field.dtype.kind, "")
        self.node = mark(group.create_group(name), f"nullable{kind if len(shape) == 1 else ''}")
        self._empty = b"" if field.type_name == "bytes" else ""
        self._values = Plain(store, self.node, "values", field.dtype, shape, axis)
        self._mask = Plain(store, self.node, "mask", _BOOL, shape, axis)
        for part in (self._values, self._mask):
            mark(part.node, "array", "0.2.0")

    def add(self, rows: Column) -> None:
        cells = np.asarray(rows)
        if cells.dtype.kind == "O":
            missing = np.array([cell is None for cell in cells.flat], bool).reshape(cells.shape)
            cells = np.where(missing, np.array(self._empty, object), cells)
        else:
            missing = np.ma.getmaskarray(rows)
        self._values.add(cells)
        self._mask.add(missing)


class Sparse(Element):
    def __init__(
        self, store: Store, group: Any, name: str, dtype: DType, shape: Sequence[int], axis: int
    ):
        self.node = mark(group.create_group(name), "csc_matrix" if axis else "csr_matrix")
        self.node.attrs["shape"] = list(shape)
        index = np.dtype(np.int32 if shape[1 - axis] < 2**31 else np.int64)
        self._data = Growing(store, self.node, "data", dtype, 16 * shape[axis])
        self._indices = Growing(store, self.node, "indices", index, 16 * shape[axis])
        self._offsets = Plain(store, self.node, "indptr", _INT64, [shape[axis] + 1])
        self._offsets.add(np.zeros(1, np.int64))

    def add(self, rows: Column) -> None:
        self._offsets.add(rows.indptr[1:].astype(np.int64) + self._data.length)
        self._data.add(rows.data)
        self._indices.add(rows.indices)


class RaggedRows(Element):
    def __init__(self, store: Store, group: Any, name: str, field: Field, length: int) -> None:
        self.node = mark(group.create_group(name), "ragged")
        self._values = Growing(store, self.node, "values", field.dtype, 16 * length)
        self._shapes = Plain(store, self.node, "shapes", _INT64, [length, len(field.shape)])
        self._mask = Plain(store, self.node, "mask", _BOOL, [length]) if field.nullable else None

    def add(self, rows: Column) -> None:
        ragged = as_ragged(rows)
        self._values.add(ragged.values)
        self._shapes.add(ragged.shapes)
        if self._mask is not None:
            self._mask.add(null_rows(ragged))


class Categorical(Element):
    def __init__(self, store: Store, group: Any, name: str, length: int, known: Sequence[str]):
        self.node = mark(group.create_group(name), "categorical", "0.2.0")
        self.node.attrs["ordered"] = False
        self._store = store
        self._numbers = {label: number for number, label in enumerate(dict.fromkeys(known))}
        self._codes = Plain(store, self.node, "codes", np.dtype(np.int32), [length])
        mark(self._codes.node, "array", "0.2.0")

    def add(self, rows: Array) -> None:
        numbers = self._numbers
        codes = [-1 if cell is None else numbers.setdefault(cell, len(numbers)) for cell in rows]
        self._codes.add(np.array(codes, np.int32))

    def finish(self) -> None:
        labels = Plain(self._store, self.node, "categories", STRING, [len(self._numbers)])
        labels.add(np.array(list(self._numbers), object))
        mark(labels.node, "string-array", "0.2.0")
