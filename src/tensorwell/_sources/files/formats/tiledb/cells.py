"""TileDB's cell types; and a sparse array that is not a matrix, as a table with a row per cell."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tensorwell._core.values.columns import Column, concat_rows, is_masked, zero_rows
from tensorwell._core.values.dtypes import STRING, Array, DType, Ints, parse_dtype
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged
from tensorwell._core.values.ranges import offsets_of
from tensorwell._sources.files.access.handles import Handle
from tensorwell._sources.files.access.scratch import Scratch
from tensorwell._sources.files.arrays.dense import as_dtype
from tensorwell._sources.files.arrays.derived import masked
from tensorwell._sources.files.arrays.stored import Entry, Stored

_CELLS_AT_ONCE = 1 << 16


def element_of(attribute: Any) -> tuple[DType, tuple[int | None, ...]]:
    """The dtype and the shape of one cell."""
    dtype = attribute.dtype
    if attribute.enum_label or attribute.isascii:
        return STRING, ()
    if dtype.names:
        return parse_dtype(dtype[0]), (len(dtype.names),)
    return parse_dtype(dtype), (None,) if attribute.isvar and dtype.kind not in "SU" else ()


def cells_of(raw: Array, field: Field) -> Column:
    """What a query gave, as a column of `field`."""
    cells = np.asarray(raw)
    missing: Any = np.ma.getmaskarray(raw) if is_masked(raw) else np.zeros(cells.shape, bool)
    if cells.dtype.names:
        missing = missing[missing.dtype.names[0]] if missing.dtype.names else missing
        cells = np.stack([cells[name] for name in cells.dtype.names], axis=-1)
    if field.ragged:
        return Ragged.from_rows(np.where(missing, np.array(None), cells), field.dtype)
    if field.dtype.kind == "O" and cells.dtype.kind in "biuf":
        cells = cells.astype(str)
    cells = as_dtype(cells, field.dtype)
    return masked(cells, missing) if field.nullable else cells


def cell_columns(path: str, handle: Handle) -> dict[str, Entry]:
    """Coordinates and attributes. A cell has no number to read it by, so all are unpacked now."""
    array, scratch = handle(), Scratch()
    fields = {dim.name: Field(STRING if dim.isvar else dim.dtype) for dim in array.schema.domain}
    for attribute in array.schema:
        fields[attribute.name] = Field(*element_of(attribute), nullable=bool(attribute.isnullable))
    pieces: dict[str, list[Any]] = {name: [] for name in fields}
    counts = []
    for found in _runs(array):
        counts.append(len(found[array.schema.domain.dim(0).name]))
        for name, field in fields.items():
            pieces[name].append(scratch.save(cells_of(found[name], field)))
    edges = offsets_of(np.array(counts, np.int64))
    return {
        name or "data": _Pieces(path, field, scratch, pieces[name], edges)
        for name, field in fields.items()
    }


def _runs(array: Any) -> Iterator[dict[str, Array]]:
    """Every cell once, a buffer at a time, in the order of the coordinates."""
    if array.nonempty_domain() is None:
        return
    indexer = array.query(order="C", return_incomplete=True).multi_index
    for found in indexer[:]:
        yield with_nulls(indexer, found)


def with_nulls(indexer: Any, found: dict[str, Array]) -> dict[str, Array]:
    """`multi_index` leaves out which cells are null, but its query knows."""
    for attribute in indexer.array.schema:
        if attribute.isnullable and attribute.name in found:
            cells = found[attribute.name]
            valid = indexer.pyquery.results()[attribute.name or "__attr"][2]
            found[attribute.name] = np.ma.MaskedArray(cells, valid.reshape(cells.shape) == 0)
    return found


class _Pieces(Stored):
    def __init__(self, path: str, field: Field, scratch: Scratch, pieces: list[Any], edges: Ints):
        super().__init__(path, field, int(edges[-1]))
        self._scratch, self._pieces, self._starts = scratch, pieces, edges.tolist()
        self.chunk_rows = _CELLS_AT_ONCE

    def _slab(self, start: int, stop: int) -> Column:
        parts = [
            self._scratch.load(piece)[max(0, start - first) : stop - first]
            for piece, (first, last) in zip(self._pieces, pairwise(self._starts), strict=True)
            if max(start, first) < min(stop, last)
        ]
        return concat_rows(parts or [zero_rows(self.field, 0)])
