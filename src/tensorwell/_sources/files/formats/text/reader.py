"""What the source needs from a file in one of the text formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from tensorwell._core.values.columns import Batch
from tensorwell._core.values.field import Field
from tensorwell._sources.files.formats.text.cells.rule import Rule
from tensorwell._sources.files.formats.text.content import Content

BLOCK_BYTES = 1 << 20


class Reader(ABC):
    """One file, whose data lies from the byte `start`, which is on `line`, to the byte `stop`."""

    content: Content
    start: int
    line: int
    stop: int
    block_bytes = BLOCK_BYTES

    @abstractmethod
    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        """Note what the whole rows at the start of `data` hold. Returns their bytes and count."""

    @abstractmethod
    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Rule]]) -> Batch:
        """Convert rows that `survey` has seen. Several threads may call this at once."""
