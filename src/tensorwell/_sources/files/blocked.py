"""Random rows from formats that decode a block at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorwell._core.cache import active_cache
from tensorwell._core.columns import Batch, Column, column_bytes, concat_rows, zero_rows
from tensorwell._core.dtypes import Ints
from tensorwell._core.field import Field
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

    def _block(self, index: int, fields: Sequence[str]) -> Batch:
        return active_cache().load(
            (self._token, index, tuple(fields)),
            lambda: self.load_block(index, fields),
            lambda batch: sum(map(column_bytes, batch.values())),
        )

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        if not len(rows):
            return {name: zero_rows(self.schema[name], 0) for name in fields}
        owners = self.edges.searchsorted(rows, side="right") - 1
        order = np.argsort(owners, kind="stable")
        cuts = np.flatnonzero(np.diff(owners[order])) + 1
        pieces: dict[str, list[Column]] = {name: [] for name in fields}
        for places in np.split(order, cuts):
            index = int(owners[places[0]])
            block, inside = self._block(index, fields), rows[places] - self.edges[index]
            for name in fields:
                pieces[name].append(block[name][inside])
        back = np.argsort(order)
        return {name: concat_rows(parts)[back] for name, parts in pieces.items()}
