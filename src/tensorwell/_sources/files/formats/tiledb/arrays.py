"""The attributes of one TileDB array, as stored arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorwell._core.values.columns import Column, scipy_sparse
from tensorwell._core.values.dtypes import DType
from tensorwell._core.values.field import Field
from tensorwell._sources.files.access.handles import Handle
from tensorwell._sources.files.access.locks import ProcessLock
from tensorwell._sources.files.arrays.dense import Dense
from tensorwell._sources.files.arrays.stored import Entry, Stored, no_form
from tensorwell._sources.files.formats.tiledb.cells import (
    cell_columns,
    cells_of,
    element_of,
    with_nulls,
)
from tensorwell._sources.files.formats.tiledb.context import context, library
from tensorwell.errors import FormatError, SchemaError

# A longer axis was made to be practically endless, so its length says nothing.
_ENDLESS = 1 << 30


def array_entries(path: str, handle: Handle, cells: bool) -> dict[str, Entry]:
    array = handle()
    schema, written = array.schema, array.nonempty_domain()
    attributes = list(schema)
    if schema.sparse:
        numbers = all(_is_plain_number(attribute) for attribute in attributes)
        grid = schema.ndim == 2 and all(np.dtype(dim.dtype).kind in "iu" for dim in schema.domain)
        if cells or not (numbers and grid):
            return cell_columns(path, handle)
        spans = [_span(dim, written and written[axis]) for axis, dim in enumerate(schema.domain)]
        turn = ProcessLock()
        return {a.name: _Matrix(path, handle, turn, a, spans) for a in attributes}
    entries: dict[str, Entry] = {}
    for attribute in attributes:
        try:
            dtype, cell = element_of(attribute)
        except SchemaError:
            entries[attribute.name] = no_form(
                attribute.name, path, f"its type is {attribute.dtype}"
            )
            continue
        if None in cell and schema.ndim > 1:
            entries[attribute.name] = no_form(attribute.name, path, "its cells differ in length")
        else:
            entries[attribute.name] = _Grid(path, handle, attribute, written, dtype, cell)
    return entries


def _is_plain_number(attribute: Any) -> bool:
    special = attribute.isvar or attribute.isnullable or attribute.enum_label
    return attribute.dtype.kind in "biufc" and not special


def _span(dim: Any, written: Any) -> range:
    first, last = map(int, dim.domain)
    if last - first < _ENDLESS:
        return range(first, last + 1)
    start = first if first in (0, 1) or not written else min(0, int(written[0]))
    return range(start, int(written[1]) + 1 if written else start)


class _Grid(Dense):
    """One attribute of a dense array, over the region that has been written."""

    def __init__(
        self,
        path: str,
        handle: Handle,
        attribute: Any,
        written: Any,
        dtype: DType,
        cell: tuple[int | None, ...],
    ) -> None:
        domain = list(handle().schema.domain)
        self._name = attribute.name
        self._corner = [low for low, _ in written] if written else [d.domain[0] for d in domain]
        shape = [_steps(high - low) + 1 for low, high in written] if written else [0] * len(domain)
        chunks = [max(1, _steps(dim.tile)) for dim in domain]
        super().__init__(path, handle, shape, dtype, chunks=chunks, cell=cell)
        self.field = replace(self.field, nullable=bool(attribute.isnullable))

    def _slab(self, start: int, stop: int) -> Column:
        spans = [
            (start, stop) if axis == self.axis else (0, n) for axis, n in enumerate(self.shape)
        ]
        corners = zip(self._corner, spans, strict=True)
        key = tuple(slice(low + a, low + b - 1) for low, (a, b) in corners)
        indexer = self._array().query(attrs=[self._name], dims=False).multi_index
        raw = with_nulls(indexer, indexer[key])[self._name].reshape([b - a for a, b in spans])
        return cells_of(np.moveaxis(raw, self.axis, 0), self.field)


def _steps(distance: Any) -> int:
    return int(np.asarray(distance).astype(np.int64))


class _Matrix(Stored):
    """One attribute of a sparse array on two integer axes.

    The array's attributes share `turn`. A sparse query frees the open array's R-trees once it has
    used them, so TileDB can crash when two run at once.
    """

    def __init__(
        self, path: str, handle: Handle, turn: ProcessLock, attribute: Any, spans: Sequence[range]
    ) -> None:
        self._handle, self._turn, (self._rows, self._columns) = handle, turn, spans
        self._name, dtype = attribute.name, attribute.dtype
        super().__init__(path, Field(dtype, (len(self._columns),), sparse=True), len(self._rows))
        stored = sum(
            fragment.cell_num for fragment in library().array_fragments(path, ctx=context())
        )
        self.row_bytes = 8 + stored * (dtype.itemsize + 16) // max(1, self.length)
        self.chunk_rows = max(1, handle().schema.capacity * self.length // max(1, stored))

    def _slab(self, start: int, stop: int) -> Column:
        array, first = self._handle(), self._rows.start + start
        with self._turn:
            query = array.query(attrs=[self._name], order="U")
            found = query.multi_index[first : first + stop - start - 1, :]
        rows, columns = (found[dim.name].astype(np.int64) for dim in array.schema.domain)
        places = rows - first, columns - self._columns.start
        matrix = scipy_sparse().csr_array(
            (found[self._name], places), shape=(stop - start, len(self._columns))
        )
        if matrix.nnz < len(rows):
            raise FormatError(
                "The array has two cells at one position; give cells=True for a row per cell."
            )
        return matrix
