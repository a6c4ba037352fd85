"""Text files as a source: one pass finds the blocks and the types, and each read parses a block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tensorwell._model.field import STRING, Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.labels import JSON_TEXT
from tensorwell._sources.base import FileSource
from tensorwell._sources.files import changed, reading
from tensorwell._sources.formats.text.content import (
    MAX_ROW_BYTES,
    Content,
    count_lines,
    row_too_long,
)
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.json_values import parents_of
from tensorwell._sources.tables.blocks import BlockSource
from tensorwell._util.arrays import Ints, is_masked
from tensorwell._util.ranges import offsets_of
from tensorwell._util.threads import ahead

BLOCK_BYTES = 1 << 20


class TextReader(ABC):
    """One file, whose data lies from the byte `start`, which is on `line`, to the byte `stop`."""

    content: Content
    start: int
    line: int
    stop: int
    block_bytes: int

    @abstractmethod
    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        """Note what the whole rows at the start of `data` hold. Returns their bytes and count."""

    def regular_bytes(self, data: bytes, *, final: bool) -> int:
        """The bytes that `survey` would take, if that is quick to tell; else 0."""
        return 0

    def glance(self, data: bytes) -> Any:
        """What pyarrow makes of so many bytes, or None. Several threads may call this at once."""
        return None

    def absorb(self, glance: Any, line: int) -> int | None:
        """The count of rows, if the glance shows nothing that `survey` has not seen before."""
        return None

    @abstractmethod
    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]) -> Batch:
        """Convert rows that `survey` has seen. Several threads may call this at once."""


class TextBlock(NamedTuple):
    reader: TextReader
    start: int
    stop: int
    line: int
    rows: int
    checksum: int


def survey_blocks(reader: TextReader) -> Iterator[TextBlock]:
    """Read the whole file once, in blocks of whole rows."""
    start, line, size = reader.start, reader.line, reader.block_bytes

    def regular_reads(at: int) -> Iterator[tuple[bytes, int]]:
        while at < reader.stop and size == reader.block_bytes:
            stop = min(at + size, reader.stop)
            data = reader.content.read(at, stop)
            if not (consumed := reader.regular_bytes(data, final=stop == reader.stop)):
                return
            yield data, consumed
            at += consumed

    def looked_at(read: tuple[bytes, int]) -> tuple[bytes, bytes, Any]:
        return read[0], (whole := read[0][: read[1]]), reader.glance(whole)

    def block_of(data: bytes, rows: int) -> Iterator[TextBlock]:
        nonlocal start, line
        if rows:
            checksum = xxhash.xxh3_64_intdigest(data)
            yield TextBlock(reader, start, start + len(data), line, rows, checksum)
        start, line = start + len(data), line + count_lines(data)

    while start < reader.stop:
        with closing(ahead(looked_at, regular_reads(start))) as looks:
            for data, whole, glance in looks:
                if glance is None or (rows := reader.absorb(glance, line)) is None:
                    consumed, rows = reader.survey(
                        data, line, final=start + len(data) == reader.stop
                    )
                    if consumed != len(whole):  # The blocks that follow begin elsewhere.
                        yield from block_of(data[:consumed], rows)
                        break
                yield from block_of(whole, rows)
        if start < reader.stop:
            data = reader.content.read(start, stop := min(start + size, reader.stop))
            consumed, rows = reader.survey(data, line, final=stop == reader.stop)
            if not consumed and size >= MAX_ROW_BYTES:
                raise row_too_long(reader.content.path, line)
            size = reader.block_bytes if consumed else min(size * 4, MAX_ROW_BYTES)
            yield from block_of(data[:consumed], rows)


class TextSource(BlockSource):
    #: For JSON, opens the same files with further keys as JSON text.
    again: Callable[[set[str]], "TextSource"] | None = None

    def __init__(
        self,
        files: Sequence[str],
        blocks: list[TextBlock],
        plan: Mapping[str, tuple[Field, Conversion]],
        inferred: Container[str],
    ) -> None:
        """`inferred` are the fields that are text in the files, and were given no type."""
        schema = {name: field for name, (field, _) in plan.items()}
        edges = offsets_of(np.array([block.rows for block in blocks], np.int64))
        super().__init__(files, schema, edges, [(b.stop - b.start) // b.rows for b in blocks])
        self._blocks, self._plan, self._inferred = blocks, dict(plan), inferred
        self._keys: dict[str, dict[str, Any]] = {}
        self.field_attrs = {
            name: dict(rule.attrs) for name, (_, rule) in plan.items() if rule.attrs
        }

    def add_partitions(self, keys: Mapping[str, tuple[Field, list[Any]]]) -> None:
        """Add a field for each key in the files' folders, as in year=2024."""
        for key, (field, values) in keys.items():
            self.schema[key] = field
            self._keys[key] = dict(zip(self.files, values, strict=True))

    def keep_as_text(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._keys:
                self.schema[name] = replace(self.schema[name], dtype=STRING)
            elif name in self._inferred:
                field, rule = self._plan[name]
                self.schema[name] = replace(field, dtype=STRING)
                self._plan[name] = self.schema[name], Conversion(name, STRING, rule.nulls)
                self.field_attrs.get(name, {}).pop("timezone", None)

    def fingerprint(self) -> str:
        checksums = np.array([block.checksum for block in self._blocks], "<u8")
        return xxhash.xxh3_64_hexdigest(checksums.tobytes())

    def rows_by_file(self) -> tuple[Sequence[str], Ints]:
        return [block.reader.content.path for block in self._blocks], self.edges

    def as_json(self, names: Iterable[str]) -> FileSource:
        homes = {home for name in self.schema for home in (name, *parents_of(name))}
        new = {n for n in names if n in homes and JSON_TEXT not in self.field_attrs.get(n, {})}
        if not new or self.again is None:
            return self
        source = self.again(new)
        for name in source.schema.keys() - self.schema.keys() - new:
            del source.schema[name]
        source.origin_of = self.origin_of
        return source

    def stream(self, fields: Sequence[str]) -> Iterator[Batch]:
        return ahead(lambda index: self.load_block(index, fields), range(len(self._blocks)))

    def load_block(self, index: int, fields: Sequence[str]) -> Batch:
        block = self._blocks[index]
        content = block.reader.content
        plan = {name: self._plan[name] for name in fields if name not in self._keys}
        with reading(content.path):
            data = content.read(block.start, block.stop)
            if xxhash.xxh3_64_intdigest(data) != block.checksum:
                raise changed(content.path)
            batch = block.reader.load(data, block.line, plan)
        for name in filter(self._keys.__contains__, fields):
            batch[name] = _repeated(self._keys[name][content.path], self.schema[name], block.rows)
        for name, column in batch.items():
            field = self.schema[name]
            maskable = field.nullable and not field.ragged and field.dtype.kind != "O"
            if maskable and not is_masked(column):
                batch[name] = np.ma.MaskedArray(column, np.zeros(column.shape, bool))
        return batch


def _repeated(value: Any, field: Field, count: int) -> Rows:
    if field.dtype.kind == "O":
        return np.full(count, None if value is None else str(value), STRING)
    return (
        np.ma.MaskedArray(np.zeros(count, np.int64), True)
        if value is None
        else np.full(count, value)
    )
