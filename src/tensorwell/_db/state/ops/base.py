"""What every operation can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tensorwell._db.state.footprint import Footprint
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._layout.grid.segments import Stream


class Op(ABC):
    @abstractmethod
    def apply(self, snapshot: Snapshot) -> Snapshot: ...

    @abstractmethod
    def footprint(self, snapshot: Snapshot) -> Footprint:
        """What applying it to `snapshot` changes."""

    def streams(self) -> Iterator[Stream]:
        """The stored data that it brings into the database."""
        return iter(())
