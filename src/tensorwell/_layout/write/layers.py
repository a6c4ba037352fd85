"""Turns blocks of cells into segments."""

from math import prod

import numpy as np

from tensorwell._core.support.limits import MAX_CHUNK_BYTES
from tensorwell._core.values.cells import CellFormat, Cells, Packed, as_bytes
from tensorwell._core.values.dtypes import Array
from tensorwell._layout.fetch.compression import compress
from tensorwell._layout.grid.ids import IdSet
from tensorwell._layout.grid.layers import Layer
from tensorwell._layout.grid.paged import Paged
from tensorwell._layout.grid.segments import SEGMENT, Stream, pack_segment
from tensorwell._layout.grid.tiling import fit_tile, tiles_of
from tensorwell._layout.summaries import SMALLEST_INDEXED, bounds_of, build_index, key_dtype
from tensorwell._layout.write.files import FileWriter

_CHUNK_BYTES = 8 << 10
_LARGEST_DEFAULT_CHUNK = 16 << 10
_NARROW_ROW_BYTES = 1 << 10


class LayerWriter:
    """Builds a layer from blocks of rows in ascending order, one segment per block."""

    def __init__(self, writer: FileWriter, format: CellFormat, *, indexed: bool = False) -> None:
        self._writer = writer
        self._format = format
        self._indexed = indexed
        self._records: list[bytes] = []

    def add(self, start: int, cells: Cells) -> None:
        """Store a block whose first row has the rank `start`."""
        if not prod(cells.shape):
            return
        rows, index, bounds = cells.shape[0], Stream(), bytes(16)
        if len(cells.shape) == 1:
            if not isinstance(cells, Packed) and key_dtype(cells.dtype):
                bounds = bounds_of(cells)
            if self._indexed and rows >= SMALLEST_INDEXED:
                buffers = build_index(cells)
                index = self._writer.write(buffers, sum(map(len, buffers)))
        self._records.append(pack_segment(start, rows, self._write_data(cells), index, bounds))

    def reuse(self, record: bytes) -> None:
        self._records.append(record)

    def layer(self, axes: tuple[IdSet, ...], name: str = "") -> Layer:
        return Layer(axes, Paged(SEGMENT.itemsize, b"".join(self._records)), name)

    def _write_data(self, cells: Cells) -> Stream:
        buffers: list[Array]
        if isinstance(cells, Packed):
            buffers = [as_bytes(part) for part in (cells.offsets, *cells.planes)]
        else:
            buffers = [as_bytes(tile) for tile in tiles_of(cells, self._format.chunks[1:])]
        size, codec = sum(map(len, buffers)), self._format.codec
        if codec == "zstd" or (codec == "auto" and size >= _NARROW_ROW_BYTES * cells.shape[0]):
            chunk = self._chunk_bytes(cells)
            if stored := compress(buffers, chunk, always=codec == "zstd"):
                return self._writer.write(stored, size, chunk)
        return self._writer.write(buffers, size)

    def _chunk_bytes(self, cells: Cells) -> int:
        if not isinstance(cells, np.ndarray):
            return _CHUNK_BYTES
        if chunks := self._format.chunks:
            return min(prod(fit_tile(chunks, cells.shape)) * cells.itemsize, MAX_CHUNK_BYTES)
        row = cells.nbytes // len(cells)
        return row * max(_CHUNK_BYTES // row, 1) if row <= _LARGEST_DEFAULT_CHUNK else _CHUNK_BYTES
