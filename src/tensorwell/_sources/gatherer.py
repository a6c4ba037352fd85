"""Copies rows out of decoded blocks, loading into the cache those that are not there."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np

from tensorwell._kernel import Table
from tensorwell._model.columns import column_of, restore_order, zero_rows
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, DType, Ints, is_sparse, scipy_sparse
from tensorwell._util.cache import active_cache
from tensorwell._util.ranges import sorted_runs

_LOADS_AT_ONCE = min(4, os.cpu_count() or 1)
_FEWEST_PACKED = 4
_FULL = 0.9
_MOST_GUESSES = 1 << 16
_TILE_BYTES = 128 << 10


class DecodedBlock(NamedTuple):
    planes: list[Array]
    others: Batch

    def size(self) -> int:
        return sum(plane.nbytes for plane in self.planes) + sum(
            column_of(rows).nbytes() for rows in self.others.values()
        )


class _Plane(NamedTuple):
    """Rows of one width: one field, or several single numbers side by side."""

    names: tuple[str, ...]
    dtype: DType
    shape: tuple[int, ...]


class Gatherer:
    """Reads one set of fields from blocks with the given edges."""

    def __init__(self, edges: Ints, fields: Mapping[str, Field]) -> None:
        self._key, self._edges, self._fields = object(), edges, fields
        # A table of guesses finds most rows' blocks several times faster than a search does.
        length = int(edges[-1])
        self._shift = (length // min(32 * len(edges), _MOST_GUESSES)).bit_length()
        self._guesses = edges.searchsorted(np.arange(0, length, 1 << self._shift), "right") - 1
        self._planes: list[_Plane] = []
        numbers: dict[DType, list[str]] = {}
        for name, field in fields.items():
            if field.row_bytes and not field.nullable and field.shape:
                self._planes.append(
                    _Plane((name,), field.dtype, tuple(n or 0 for n in field.shape))
                )
            elif field.row_bytes and not field.nullable:
                numbers.setdefault(field.dtype, []).append(name)
        for dtype, names in numbers.items():
            # A random row then costs one miss of the processor's cache, not one a column.
            if len(names) >= _FEWEST_PACKED:
                self._planes.append(_Plane(tuple(names), dtype, (len(names),)))
            else:
                self._planes += [_Plane((name,), dtype, ()) for name in names]
        flat = {name for plane in self._planes for name in plane.names}
        self._others = [name for name in fields if name not in flat]

    def _owners(self, rows: Ints) -> Ints:
        owners: Ints = self._guesses[rows >> self._shift]
        wrong = np.flatnonzero(rows >= self._edges[1:][owners])
        owners[wrong] = self._edges.searchsorted(rows[wrong], side="right") - 1
        return owners

    def offer(self, index: int, batch: Batch) -> None:
        """Cache a block that was decoded on the way to another, if that pushes nothing out."""
        cache = active_cache()
        if cache.used < cache.budget * _FULL:
            block = self._block_of(batch)
            if cache.used + block.size() < cache.budget * _FULL:
                cache.put((self._key, index), block, block.size())

    def _block_of(self, batch: Batch) -> DecodedBlock:
        planes = [
            # A decoder's own buffers are oversized, and quicker to fill when it can reuse them.
            np.require(batch[names[0]], dtype, ["C", "O"])
            if len(names) == 1
            else _interleaved([batch[name] for name in names], dtype)
            for names, dtype, _ in self._planes
        ]
        flat = [plane.reshape(-1).view(np.uint8) for plane in planes]
        return DecodedBlock(flat, {name: _as_entries(batch[name]) for name in self._others})

    def read(self, rows: Ints, load: Callable[[int], Batch]) -> Batch:
        if not len(rows) or not self._fields:
            return {name: zero_rows(field, 0) for name, field in self._fields.items()}
        owners = self._owners(rows)
        inside = rows - self._edges[owners]
        if len(self._edges) <= 4 * len(rows):
            touched = np.bincount(owners) > 0
            indices, slots = np.flatnonzero(touched).tolist(), (touched.cumsum() - 1)[owners]
        else:
            distinct, slots = np.unique(owners, return_inverse=True)
            indices = distinct.tolist()
        outs = [np.empty((len(rows), *plane.shape), plane.dtype) for plane in self._planes]
        order, runs = sorted_runs(slots) if self._others else (slots, [])
        pieces: dict[str, list[Rows]] = {name: [None] * len(indices) for name in self._others}

        def copy_from(blocks: dict[int, DecodedBlock]) -> None:
            for plane, out in enumerate(outs):
                table = Table(len(indices))
                for slot, block in blocks.items():
                    table.attach(slot, block.planes[plane])
                table.copy(
                    slots, inside, None, out.nbytes // len(out), out.reshape(-1).view(np.uint8)
                )
            for slot, block in blocks.items() if pieces else ():
                wanted = inside[order[runs[slot]]]
                for name, taken in pieces.items():
                    taken[slot] = block.others[name][wanted]

        cache = active_cache()
        found = {
            slot: b for slot, index in enumerate(indices) if (b := cache.get((self._key, index)))
        }
        missing = [slot for slot in range(len(indices)) if slot not in found]
        copy_from(found)
        del found

        def fetch(slot: int) -> None:
            index = indices[slot]
            block = cache.load(
                (self._key, index), lambda: self._block_of(load(index)), DecodedBlock.size
            )
            copy_from({slot: block})

        _each(fetch, missing)
        batch = {name: restore_order(taken, order) for name, taken in pieces.items()}
        for name in (name for name in batch if self._fields[name].sparse):
            batch[name] = _as_matrix(batch[name], self._fields[name])
        for (names, _, _), out in zip(self._planes, outs, strict=True):
            batch.update(zip(names, [out] if len(names) == 1 else _separated(out), strict=True))
        return {name: batch[name] for name in self._fields}


def _each(job: Callable[[int], None], items: Sequence[int]) -> None:
    """Decoders release the GIL, so a few blocks load at once."""
    if len(items) < 2 or _LOADS_AT_ONCE < 2:
        for item in items:
            job(item)
        return
    pool = ThreadPoolExecutor(_LOADS_AT_ONCE, thread_name_prefix="tensorwell-decode")
    try:
        for future in [pool.submit(copy_context().run, job, item) for item in items]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _as_entries(column: Rows) -> Rows:
    """A sparse column as ragged rows of entries. SciPy takes far longer to pick a few rows."""
    if not is_sparse(column):
        return column
    index = np.int32 if column.shape[1] < 2**31 else np.int64
    entries = np.empty(column.nnz, [("column", index), ("value", column.dtype)])
    entries["column"], entries["value"] = column.indices, column.data
    return Ragged(entries, np.diff(column.indptr))


def _as_matrix(rows: Ragged, field: Field) -> Rows:
    entries: Any = rows.values
    offsets = rows.offsets.astype(entries.dtype["column"] if len(entries) < 2**31 else np.int64)
    parts = entries["value"].copy(), entries["column"].copy(), offsets
    return scipy_sparse().csr_array(parts, shape=(len(rows), *field.shape))


def _tiles(rows: Array) -> list[slice]:
    """Runs of rows that stay in the processor's cache while they are turned."""
    step = max(512, _TILE_BYTES // rows.strides[0])
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _interleaved(columns: Sequence[Array], dtype: DType) -> Array:
    rows = np.empty((len(columns[0]), len(columns)), dtype)
    for tile in _tiles(rows):
        rows[tile] = np.array([column[tile] for column in columns]).T
    return rows


def _separated(rows: Array) -> Array:
    columns = np.empty(rows.shape[::-1], rows.dtype)
    for tile in _tiles(rows):
        columns[:, tile] = rows[tile].T
    return columns
