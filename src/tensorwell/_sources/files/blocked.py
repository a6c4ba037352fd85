"""Random rows from formats that decode a block at a time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from tensorwell._core.cache import active_cache
from tensorwell._core.columns import Batch, Column, column_bytes, concat_rows, zero_rows
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.field import Field
from tensorwell._kernel import Table
from tensorwell._sources.files.base import FileSource


class BlockSource(FileSource):
    """A subclass defines `load_block`. Decoded blocks stay in the active cache."""

    def __init__(self, files: Sequence[str], schema: Mapping[str, Field], edges: Ints) -> None:
        """`edges` ascend strictly from 0 to the length."""
        super().__init__(files, schema, int(edges[-1]))
        self.edges = edges
        self._token = object()

    @abstractmethod
    def load_block(self, index: int, fields: Sequence[str]) -> Batch:
        """The rows from `edges[index]` to `edges[index + 1]`. Several threads may call this."""

    @property
    def costly(self) -> bool:
        return True

    def blocks(self) -> Ints:
        return self.edges

    def stream(self, fields: Sequence[str]) -> Iterator[Batch]:
        return (self.load_block(index, fields) for index in range(len(self.edges) - 1))

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        names = tuple(fields)

        def block(index: int) -> Batch:
            return cached((self._token, index, names), lambda: self.load_block(index, names))

        return gather(rows, self.edges, block, {name: self.schema[name] for name in names})


def cached(key: tuple[object, ...], load: Callable[[], Batch]) -> Batch:
    return active_cache().load(key, load, lambda batch: sum(map(column_bytes, batch.values())))


def by_block(rows: Ints, edges: Ints) -> tuple[Ints, list[tuple[int, Ints, Ints]]]:
    """The order that sorts `rows` by block; then each block, its places in `rows`, and its rows."""
    owners = edges.searchsorted(rows, side="right") - 1
    # NumPy sorts 16-bit keys by radix, many times faster.
    order = np.argsort(owners.astype(np.uint16) if len(edges) < 1 << 16 else owners, kind="stable")
    owners = owners[order]
    inside = rows[order] - edges[owners]
    cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
    return order, [(owners.item(a), order[a:b], inside[a:b]) for a, b in pairwise(cuts)]


def restore_order(pieces: Sequence[Column], order: Ints) -> Column:
    """Undo `by_block` for the pieces of one field."""
    if len(pieces) == 1:
        return pieces[0]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return concat_rows(pieces)[back]


def gather(
    rows: Ints, edges: Ints, block: Callable[[int], Batch], fields: Mapping[str, Field]
) -> Batch:
    """`rows` of `fields`, holding one block at a time."""
    if not len(rows) or not fields:
        return {name: zero_rows(field, 0) for name, field in fields.items()}
    order, visits = by_block(rows, edges)
    batch: Batch = {
        name: np.empty((len(rows), *(size or 0 for size in field.shape)), field.dtype)
        for name, field in fields.items()
        if field.row_bytes is not None and not field.nullable
    }
    pieces: dict[str, list[Column]] = {name: [] for name in fields if name not in batch}
    for index, places, inside in visits:
        columns = block(index)
        for name, out in batch.items():
            _scatter(columns[name], inside, out, places)
        for name, taken in pieces.items():
            taken.append(columns[name][inside])
    return {
        name: batch[name] if name in batch else restore_order(pieces[name], order)
        for name in fields
    }


def _scatter(block: Array, rows: Ints, out: Array, places: Ints) -> None:
    if out.ndim == 1 or not out.size or not block.flags.c_contiguous or block.dtype != out.dtype:
        out[places] = block[rows]
        return
    table = Table(1)
    table.attach(0, block.reshape(-1).view(np.uint8))
    parts = np.zeros(len(rows), np.int64)
    table.copy(parts, rows, None, out.strides[0], out.reshape(-1).view(np.uint8), places)
