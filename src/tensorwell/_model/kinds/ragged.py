"""Rows whose shapes differ. A row is one cell."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.columns import null_rows
from tensorwell._model.convert import is_missing, to_array, unwrap
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Kind,
    PackedCells,
    TensorSpec,
    require_whole_rows,
)
from tensorwell._model.kinds.text import BYTE, decode_text, encode_text, pack, text_array
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, Ints, is_masked
from tensorwell._util.ranges import offsets_of
from tensorwell.errors import SchemaError

SHAPES = "shapes"
"""The column of each row's ragged lengths, where its size in bytes does not give them."""


class RaggedKind(Kind):
    """A row of text is the length of each string, as int64, and then the strings."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(spec)
        self._text = self.dtype.kind == "O"
        self._ragged_axes = [axis for axis, size in enumerate(spec.inner) if size is None]
        self._empty_shape = tuple(size or 0 for size in spec.inner)
        self._keeps_shapes = self._text or len(self._ragged_axes) > 1

    def _formats(self) -> dict[str, CellFormat]:
        codec = "zstd" if self.spec.codec == "zstd" else "none"
        formats = {
            VALUES: CellFormat((BYTE if self._text else self.dtype,), "variable", b"", codec)
        }
        if self._keeps_shapes:
            formats[SHAPES] = CellFormat((np.dtype((np.void, 8 * len(self._ragged_axes))),))
        return formats

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Ragged:
        values = unwrap(values)
        if isinstance(values, Ragged):
            return values
        if type(values) is np.ndarray and values.dtype.kind != "O" and values.ndim > 1:
            return Ragged(values, np.tile(values.shape[1:], (len(values), 1)))
        rows = [self._accept_row(row) for row in rows_of(values)]
        if len({row.dtype for row in rows if row is not None and row.size}) > 1:
            # Joining them as they are could round large integers.
            rows = [None if row is None else self._common(row) for row in rows]
        return Ragged.from_rows(rows, rank=len(self.spec.inner))

    def _accept_row(self, row: Any) -> Array | None:
        if is_missing(row) or (is_masked(row) and row.size and np.ma.getmaskarray(row).all()):
            return None
        array = text_array(row) if self._text else to_array(row)
        if is_masked(array):
            require_whole_rows(~np.ma.getmaskarray(array))
        if array.shape == (0,):
            array = array.reshape(self._empty_shape)
        if array.ndim != len(self.spec.inner):
            raise wrong_row_shape(array.shape, self.spec.inner)
        return array

    def _common(self, row: Array) -> Array:
        return row.astype(object) if self._text else cast(row, self.dtype)

    def row_sizes(self, values: Ragged) -> Ints:
        width = 256 if self._text else max(self.dtype.itemsize, values.dtype.itemsize)
        return np.asarray(2 * (np.diff(values.offsets) * width + 8))

    def _lower(self, block: Ragged, nulls: Array | None) -> dict[str, Cells]:
        shapes, inner = block.shapes, self.spec.inner
        present = shapes[~null_rows(block)]
        if len(present):
            if shapes.shape[1] != len(inner):
                raise wrong_row_shape(tuple(present[0].tolist()), inner)
            for axis, size in enumerate(inner):
                if size is not None and (wrong := present[:, axis] != size).any():
                    raise wrong_row_shape(tuple(present[wrong][0].tolist()), inner)
        else:
            shapes = np.zeros((len(block), len(inner)), dtype=np.int64)
        cells: dict[str, Cells] = {}
        if self._text:
            texts = encode_text(block.values, self.spec.dtype)
            sizes = np.array([len(text) for text in texts], dtype=np.int64)
            ranges = pairwise(block.offsets.tolist())
            rows = [sizes[a:b].tobytes() + b"".join(texts[a:b]) for a, b in ranges]
            cells[VALUES] = pack(rows, (len(block),))
        else:
            cells[VALUES] = PackedCells(
                (len(block),), block.offsets, (cast(block.values, self.dtype),)
            )
        if self._keeps_shapes:
            lengths = np.ascontiguousarray(shapes[:, self._ragged_axes])
            cells[SHAPES] = lengths.view(self.formats[SHAPES].planes[0]).reshape(-1)
        return cells

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Ragged:
        (count,), offsets, (values,) = cells[VALUES]
        if len(self.spec.inner) == 1 and not self._text:
            return Ragged._trusted(values, (offsets[1:] - offsets[:-1])[:, None], offsets, nulls)
        shapes = np.tile(np.array(self._empty_shape, dtype=np.int64), (count, 1))
        if self._keeps_shapes:
            lengths = cells[SHAPES].view(np.int64).reshape(count, len(self._ragged_axes))
        else:
            lengths = np.diff(offsets)[:, None] // prod(size or 1 for size in self.spec.inner)
        shapes[:, self._ragged_axes] = lengths
        if self._text:
            texts: list[str | bytes] = []
            for start, strings in zip(offsets.tolist(), shapes.prod(axis=1).tolist(), strict=False):
                first = start + 8 * strings
                ends = offsets_of(values[start:first].view(np.int64))
                texts += decode_text(values[first:][: ends[-1]].tobytes(), ends, self.spec.dtype)
            values = np.array(texts, dtype=object)
        return Ragged(values, shapes, nulls=nulls)


def rows_of(values: Any) -> Iterable[Any]:
    single = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if single or not isinstance(values, Iterable):
        raise SchemaError(f"it needs a sequence of rows, not a {type(values).__name__}")
    rows: Iterable[Any] = values
    return rows


def wrong_row_shape(shape: tuple[int, ...], inner: tuple[int | None, ...]) -> SchemaError:
    return SchemaError(f"a row has the shape {shape}; give rows of the shape {inner}")
