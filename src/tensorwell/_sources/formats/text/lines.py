"""Plain text: the field `text`, with a row for each line. An empty line is a row too."""

from collections.abc import Mapping

from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch
from tensorwell._sources.formats.text.content import Content, count_lines, whole_lines
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.source import BLOCK_BYTES, TextReader

FIELD = "text"


class LinesReader(TextReader):
    def __init__(self, content: Content) -> None:
        self.content, self.start, self.line, self.stop = content, 0, 1, content.size
        self.block_bytes = BLOCK_BYTES

    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        data = data if final else whole_lines(data)
        return len(data), count_lines(data) + (data[-1:] not in b"\r\n")

    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]) -> Batch:
        return {name: rule.convert(data.splitlines()) for name, (_, rule) in plan.items()}
