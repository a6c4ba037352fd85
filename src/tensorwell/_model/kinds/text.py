"""Strings, as UTF-8, and bytes."""

import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise, repeat
from math import prod
from operator import is_
from types import NoneType
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.cells import as_cells
from tensorwell._model.field import BYTES, STRING, Field
from tensorwell._model.kinds.base import VALUES, CellFormat, Cells, Kind, PackedCells, Rows
from tensorwell._model.kinds.dense import DenseColumn
from tensorwell._util.arrays import Array, DType, Ints, is_masked
from tensorwell._util.ranges import offsets_of, split_by_size
from tensorwell.errors import SchemaError

BYTE = np.dtype(np.uint8)
_PYTHON_OVERHEAD = 32
_SLAB_BYTES = 1 << 20


class TextColumn(DenseColumn):
    """An array of objects, where a null is None. Outside a database they need not be text."""

    __slots__ = ()

    @staticmethod
    def holds(rows: Rows) -> bool:
        return bool(rows.dtype.kind == "O")

    @staticmethod
    def describes(field: Field) -> bool:
        return field.dtype.kind == "O"

    @staticmethod
    def zeros(field: Field, count: int) -> Rows:
        shape = (count, *(size or 0 for size in field.shape))
        return np.full(shape, b"" if field.type_name == "bytes" else "", dtype=object)

    def _types(self) -> set[type]:
        return set(map(type, np.asarray(self.rows).ravel().tolist()))

    def field(self) -> Field:
        types = self._types()
        found = types - {NoneType}
        texts = (
            d for t, d in ((str, STRING), (bytes, BYTES)) if all(issubclass(f, t) for f in found)
        )
        dtype = next(texts, np.dtype(object)) if found else self.rows.dtype
        return Field(dtype, self.rows.shape[1:], nullable=NoneType in types or is_masked(self.rows))

    def nbytes(self) -> int:
        cells = np.asarray(self.rows).ravel().tolist()
        try:  # Several times quicker than `getsizeof`.
            size = sum(map(str.__sizeof__, cells))
        except TypeError:
            size = sum(map(sys.getsizeof, cells))
        return int(self.rows.nbytes) + size

    def null_cells(self) -> Array:
        flags = np.fromiter(
            map(is_, np.asarray(self.rows).flat, repeat(None)), bool, self.rows.size
        )
        return flags.reshape(self.rows.shape) | super().null_cells()

    def has_null(self) -> bool:
        return super().has_null() or NoneType in self._types()

    def cast(self, dtype: DType) -> Rows:
        return self.rows if dtype.kind == "O" else cast(as_cells(self.rows, dtype), dtype)

    def cells_fit(self, field: Field) -> bool:
        text = {"string": str, "bytes": bytes | bytearray | memoryview}.get(field.type_name, object)
        types = self._types()
        if not field.nullable and (NoneType in types or super().has_null()):
            return False
        return field.dtype.kind == "O" and all(issubclass(t, text) for t in types - {NoneType})

    def conformed(self, field: Field) -> Rows:
        return self.rows


def cells_column(cells: Array) -> DenseColumn:
    return TextColumn(cells) if cells.dtype.kind == "O" else DenseColumn(cells)


class TextKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        return {
            VALUES: CellFormat((BYTE,), "variable", self.fill_bytes, self.spec.codec, is_text=True)
        }

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Array:
        return as_cells(values, self.dtype, row_shape)

    def _nulls(self, block: Array) -> Array | None:
        return cells_column(block).whole_null_rows()

    def row_sizes(self, values: Array) -> int | Ints:
        if values.dtype.kind in "SU" or not values.size:
            return prod(values.shape[1:]) * (values.itemsize + _PYTHON_OVERHEAD)
        sizes = [len(cell) if isinstance(cell, str | bytes) else 0 for cell in values.flat]
        cells = np.array(sizes, dtype=np.int64).reshape(len(values), -1)
        return np.asarray((2 * cells + _PYTHON_OVERHEAD).sum(axis=1))

    def _lower(self, block: Array, nulls: Array | None) -> dict[str, Cells]:
        if nulls is not None:
            block = block.copy()
            block[nulls] = self.fill or ("" if self.spec.dtype == "string" else b"")
        return {VALUES: pack(encode_text(block, self.spec.dtype), block.shape)}

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Array:
        shape, offsets, (data,) = cells[VALUES]
        array = np.empty(shape, dtype=object)
        # In slabs, since decoding holds two more copies of the text.
        large = len(data) > _SLAB_BYTES
        for slab in split_by_size(np.diff(offsets), _SLAB_BYTES) if large else [slice(array.size)]:
            edges = offsets[slab.start : slab.stop + 1]
            text = data[edges[0] : edges[-1]].tobytes()
            array.reshape(-1)[slab] = decode_text(text, edges - edges[0], self.spec.dtype)
        if nulls is not None:
            array[nulls] = None
        return array


def encode_text(array: Array, type_name: str) -> list[bytes]:
    cells = array.ravel().tolist()
    allowed = str if type_name == "string" else bytes | bytearray | memoryview
    if wrong := [kind for kind in set(map(type, cells)) if not issubclass(kind, allowed)]:
        value = next(cell for cell in cells if type(cell) is wrong[0])
        raise SchemaError(
            f"it holds {type_name} values, but {value!r:.80} is of type {wrong[0].__name__}; "
            "convert it first"
        )
    if type_name == "string":
        return [cell.encode(errors="surrogatepass") for cell in cells]
    return list(map(bytes, cells))


def decode_text(data: bytes, offsets: Ints, type_name: str) -> Sequence[str | bytes]:
    ranges = pairwise(offsets.tolist())
    if type_name == "bytes":
        return [data[start:stop] for start, stop in ranges]
    if data.isascii():
        text = data.decode()
        return [text[start:stop] for start, stop in ranges]
    return [data[start:stop].decode(errors="surrogatepass") for start, stop in ranges]


def pack(cells: Sequence[bytes], shape: tuple[int, ...]) -> PackedCells:
    offsets = offsets_of(np.fromiter(map(len, cells), dtype=np.int64, count=len(cells)))
    return PackedCells(shape, offsets, (np.frombuffer(b"".join(cells), dtype=BYTE),))
