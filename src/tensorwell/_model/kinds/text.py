"""Strings, as UTF-8, and bytes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.convert import unwrap
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Kind,
    PackedCells,
    require_whole_rows,
)
from tensorwell._util.arrays import Array, Ints, is_masked
from tensorwell._util.ranges import offsets_of, split_by_size
from tensorwell.errors import SchemaError

BYTE = np.dtype(np.uint8)
_PYTHON_OVERHEAD = 32
_SLAB_BYTES = 1 << 20


class TextKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        return {VALUES: CellFormat((BYTE,), "variable", self.fill_bytes, self.spec.codec)}

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Array:
        return text_array(values, row_shape)

    def row_sizes(self, values: Array) -> int | Ints:
        if values.dtype.kind in "SU" or not values.size:
            return prod(values.shape[1:]) * (values.itemsize + _PYTHON_OVERHEAD)
        sizes = [len(cell) if isinstance(cell, str | bytes) else 0 for cell in values.flat]
        cells = np.array(sizes, dtype=np.int64).reshape(len(values), -1)
        return np.asarray((2 * cells + _PYTHON_OVERHEAD).sum(axis=1))

    def _lower(self, block: Array, nulls: Array | None) -> dict[str, Cells]:
        if nulls is not None:
            require_whole_rows(np.array([cell is None for cell in block[nulls].flat]))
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


def text_array(values: Any, row_shape: tuple[int, ...] = ()) -> Array:
    """An array of text, with None for what is missing. Python strings keep trailing NULs."""
    values = unwrap(values)
    if is_masked(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    if isinstance(values, np.ndarray):
        return values.astype(object) if values.dtype.kind == "T" else values
    if isinstance(values, bytearray | memoryview):
        values = bytes(values)
    elif isinstance(values, list | tuple):
        if not set(map(type, values)) <= {str, bytes, type(None)}:
            return _stack([text_array(row, row_shape[1:]) for row in values])
        if all(row is None for row in values):
            return np.full((len(values), *row_shape), None, dtype=object)
    return np.array(values, dtype=object)


def _stack(rows: list[Array]) -> Array:
    shapes = {row.shape for row in rows if row.ndim or row.item() is not None}
    if len(shapes) > 1:
        raise SchemaError("its rows differ in shape; give rows of one shape, or use a ragged axis")
    stacked = np.empty((len(rows), *next(iter(shapes), ())), dtype=object)
    for index, row in enumerate(rows):
        stacked[index, ...] = row
    return stacked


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
