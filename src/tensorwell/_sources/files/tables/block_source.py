"""Random rows from formats that decode a block at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorwell._core.values.columns import Batch
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Field
from tensorwell._sources.files.common.gatherer import Gatherer
from tensorwell._sources.files.common.source import FileSource


class BlockSource(FileSource):
    """A subclass defines `load_block`. Decoded blocks stay in the active cache."""

    def __init__(
        self,
        files: Sequence[str],
        schema: Mapping[str, Field],
        edges: Ints,
        row_bytes: Sequence[int],
    ) -> None:
        """`edges` ascend strictly from 0 to the length. `row_bytes` are each block's average."""
        super().__init__(files, schema, int(edges[-1]))
        self.edges, self._row_bytes = edges, np.array(row_bytes, np.int64)
        self._gatherers: dict[tuple[str, ...], Gatherer] = {}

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

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        if all(self.schema[name].row_bytes is not None for name in fields):
            return super().weigh(rows, fields)
        return int(self._row_bytes[self.edges.searchsorted(rows, side="right") - 1].sum())

    def gatherer(self, fields: Sequence[str]) -> Gatherer:
        names = tuple(fields)
        if names not in self._gatherers:
            schema = {name: self.schema[name] for name in names}
            self._gatherers.setdefault(names, Gatherer(self.edges, schema))
        return self._gatherers[names]

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return self.gatherer(fields).read(rows, lambda index: self.load_block(index, fields))
