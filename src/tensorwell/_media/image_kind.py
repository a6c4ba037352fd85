"""Images kept as PNG or JPEG files. A row is one cell, which is empty if it was never written.

A cell that starts with a byte from 2 to 8 is turned by that EXIF orientation. Any other is read as
it is stored, whatever its file says, since format 1 gave its images so.

"""

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from tensorwell._media import images
from tensorwell._model.casting import cast
from tensorwell._model.cells import as_cells
from tensorwell._model.foreign import unwrap
from tensorwell._model.kinds.base import (
    VALUES,
    CellFormat,
    Cells,
    Kind,
    PackedCells,
    Rows,
    mask_rows,
    partly_missing,
)
from tensorwell._model.kinds.ragged import rows_of, wrong_row_shape
from tensorwell._model.kinds.text import BYTE, TextColumn, pack
from tensorwell._model.ragged import Ragged
from tensorwell._util import buffers
from tensorwell._util.arrays import Array, Ints, is_masked
from tensorwell._util.ranges import offsets_of
from tensorwell._util.stages import DECODE, Timed
from tensorwell.errors import FormatError, SchemaError

IMAGE_CODECS = ("png", "jpeg")
UPRIGHT = "upright"
_COLOUR_CHANNELS = 3


class _TurnedCells(PackedCells):
    feature = UPRIGHT


def opened_cell(cell: Any) -> tuple[Any, int]:
    """The file, and the orientation to read it in."""
    return (cell[1:], cell[0]) if cell and 2 <= cell[0] <= 8 else (cell, 1)


class _NotAnImageError(SchemaError, FormatError):
    """Bytes that were given as an image: a value that does not fit, and an unreadable file."""


class ImageKind(Kind):
    def _formats(self) -> dict[str, CellFormat]:
        return {VALUES: CellFormat((BYTE,), "variable")}

    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Array:
        rows = [self._accept_row(row) for row in rows_of(unwrap(values))]
        return np.fromiter(rows, dtype=object, count=len(rows))

    def _accept_row(self, row: Any) -> bytes | Array | None:
        if row is None or isinstance(row, bytes | bytearray | memoryview):
            return None if row is None else bytes(row)
        array = as_cells(row, self.dtype)
        if is_masked(array) and (missing := np.ma.getmaskarray(array)).any():
            if not missing.all():
                raise partly_missing()
            return None
        return np.asarray(array)

    def row_sizes(self, values: Array) -> Ints:
        sizes = [len(row) if isinstance(row, bytes) else getattr(row, "size", 0) for row in values]
        return 2 * np.array(sizes, dtype=np.int64) + 8

    def _nulls(self, block: Array) -> Array | None:
        return TextColumn(block).null_cells()

    def _lower(self, block: Array, nulls: Array | None) -> dict[str, Cells]:
        files = [b"" if row is None else self._file(row) for row in block]
        cells = pack(files, block.shape)
        is_turned = any(opened_cell(file[:1])[1] > 1 for file in files)
        return {VALUES: _TurnedCells(*cells) if is_turned else cells}

    def portable(self, cell: bytes) -> bytes | None:
        """The cell's file, if that would be read elsewhere as it is here."""
        file, orientation = opened_cell(cell)
        info = images.probe(file) if file else None
        return (
            file if info and (info.orientation, info.dtype) == (orientation, self.dtype) else None
        )

    def _file(self, row: bytes | Array) -> bytes:
        inner = self.spec.inner
        if isinstance(row, bytes):
            try:
                info = images.probe(row)
            except FormatError as error:
                raise _NotAnImageError(str(error)) from None
            if info.dtype.itemsize > self.dtype.itemsize:
                raise SchemaError(
                    "an image has 16 bits, and would lose 8; store it in a tensor of uint16"
                )
            shape, channels = self._shape_of(info), self._channels or info.channels
            if channels < _COLOUR_CHANNELS <= info.channels:
                raise wrong_row_shape((info.height, info.width, info.channels), inner)
        else:
            shape = row.shape
        if len(shape) != len(inner) or any(
            size not in (None, found) for size, found in zip(inner, shape, strict=True)
        ):
            raise wrong_row_shape(shape, inner)
        if isinstance(row, bytes):
            return row if info.orientation == 1 else bytes([info.orientation]) + row
        if not row.size and shape == tuple(size or 0 for size in inner):
            return b""
        return images.encode(cast(row, self.dtype), self.spec.codec)

    @property
    def _channels(self) -> int | None:
        return self.spec.inner[2] if len(self.spec.inner) == 3 else 1

    def _shape_of(self, info: images.ImageInfo) -> tuple[int, ...]:
        return (info.height, info.width, self._channels or info.channels)[: len(self.spec.inner)]

    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Rows:
        with Timed(DECODE):
            return self._decoded(cells, nulls)

    def _decoded(self, cells: Mapping[str, Any], nulls: Array | None) -> Rows:
        _, offsets, (data,) = cells[VALUES]
        files = [data.data[start:stop] for start, stop in pairwise(offsets.tolist())]
        blank = tuple(size or 0 for size in self.spec.inner)
        if None not in self.spec.inner:
            pixels = buffers.empty([len(files), *blank], self.dtype)
            planes = pixels.reshape(len(files), *blank[:2], self._channels or 1)
            for number in images.decode_plain_jpegs(files, planes):
                self._decode(files[number], pixels[number])
            return mask_rows(pixels, nulls)
        shapes = [
            self._shape_of(images.probe(*opened_cell(file))) if file else blank for file in files
        ]
        edges = offsets_of(np.array(list(map(prod, shapes)), dtype=np.int64))
        pixels = buffers.empty([edges.item(-1)], self.dtype)
        for file, (start, stop) in zip(files, pairwise(edges.tolist()), strict=True):
            self._decode(file, pixels[start:stop])
        sizes = np.array(shapes, dtype=np.int64).reshape(len(files), len(blank))
        return Ragged._trusted(pixels, sizes, edges, nulls)

    def _decode(self, cell: memoryview, out: Array) -> None:
        if cell:
            file, orientation = opened_cell(cell)
            images.decode(file, self._channels, out=out, orientation=orientation)
        else:
            out[...] = self.fill or 0
