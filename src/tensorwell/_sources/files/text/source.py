"""Text files as a source: one pass finds the blocks and the types, and each read parses a block."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from tensorwell._core.columns import Batch, is_masked
from tensorwell._core.field import Field
from tensorwell._core.ranges import offsets_of
from tensorwell._sources.files.base import reading
from tensorwell._sources.files.blocked import BlockSource
from tensorwell._sources.files.text.content import MAX_ROW_BYTES, count_lines, row_too_long
from tensorwell._sources.files.text.reader import Reader
from tensorwell._sources.files.text.rule import Rule
from tensorwell.errors import StateError


class Block(NamedTuple):
    reader: Reader
    start: int
    stop: int
    line: int
    rows: int
    checksum: int


def survey_blocks(reader: Reader) -> Iterator[Block]:
    """Read the whole file once, in blocks of whole rows."""
    start, line, size = reader.start, reader.line, reader.block_bytes
    while start < reader.stop:
        stop = min(start + size, reader.stop)
        data = reader.content.read(start, stop)
        consumed, rows = reader.survey(data, line, final=stop == reader.stop)
        if not consumed:
            if size >= MAX_ROW_BYTES:
                raise row_too_long(reader.content.path, line)
            size = min(size * 4, MAX_ROW_BYTES)
            continue
        data = data[:consumed]
        if rows:
            yield Block(reader, start, start + consumed, line, rows, xxhash.xxh3_64_intdigest(data))
        start, line, size = start + consumed, line + count_lines(data), reader.block_bytes


class TextSource(BlockSource):
    def __init__(
        self, files: Sequence[str], blocks: list[Block], plan: Mapping[str, tuple[Field, Rule]]
    ) -> None:
        schema = {name: field for name, (field, _) in plan.items()}
        super().__init__(files, schema, offsets_of(np.array([b.rows for b in blocks], np.int64)))
        self._blocks, self._plan = blocks, plan
        self.field_attrs = {
            name: dict(rule.attrs) for name, (_, rule) in plan.items() if rule.attrs
        }

    def fingerprint(self) -> str:
        checksums = np.array([block.checksum for block in self._blocks], "<u8")
        return xxhash.xxh3_64_hexdigest(checksums.tobytes())

    def load_block(self, index: int, fields: Sequence[str]) -> Batch:
        block = self._blocks[index]
        content = block.reader.content
        with reading(content.path):
            data = content.read(block.start, block.stop)
            if xxhash.xxh3_64_intdigest(data) != block.checksum:
                raise StateError(f"{content.path!r} changed after it was opened; open it again.")
            batch = block.reader.load(data, block.line, {name: self._plan[name] for name in fields})
        for name, column in batch.items():
            field = self.schema[name]
            maskable = field.nullable and not field.ragged and field.dtype.kind != "O"
            if maskable and not is_masked(column):
                batch[name] = np.ma.MaskedArray(column, np.zeros(column.shape, bool))
        return batch
