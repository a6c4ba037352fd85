"""Random rows from formats that decode a block at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from tensorwell._core.values.columns import Batch
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Field
from tensorwell._sources.files.common.gatherer import Gatherer
from tensorwell._sources.files.common.source import FileSource


class BlockSource(FileSource):
    """A subclass defines `load_block`. Decoded blocks stay in the active cache."""

    def __init__(self, files: Sequence[str], schema: Mapping[str, Field], edges: Ints) -> None:
        """`edges` ascend strictly from 0 to the length."""
        super().__init__(files, schema, int(edges[-1]))
        self.edges = edges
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

    def gatherer(self, fields: Sequence[str]) -> Gatherer:
        names = tuple(fields)
        if names not in self._gatherers:
            schema = {name: self.schema[name] for name in names}
            self._gatherers.setdefault(names, Gatherer(self.edges, schema))
        return self._gatherers[names]

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return self.gatherer(fields).read(rows, lambda index: self.load_block(index, fields))
