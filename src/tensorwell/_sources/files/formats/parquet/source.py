"""The row groups of some Parquet files, as a source."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import xxhash

from tensorwell._core.memory.cache import active_cache
from tensorwell._core.support.extras import require
from tensorwell._core.values.compare import same_values
from tensorwell._core.values.dtypes import STRING
from tensorwell._core.values.ragged import Ragged
from tensorwell._sources.arrow.columns import arrow_columns, arrow_fields
from tensorwell._sources.arrow.types import (
    arrow_leaves,
    pyarrow,
)
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.locations import File, Files
from tensorwell._sources.files.common.notes import NOTE
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import STREAM_BYTES, sampling_step
from tensorwell._sources.files.formats.parquet.footers import Footer
from tensorwell._sources.files.tables.hive import partitions
from tensorwell._sources.files.tables.row_groups import Group, GroupedSource
from tensorwell._sources.files.tables.schemas import conform, merge_schemas
from tensorwell.errors import FormatError

# Columns up to this size are read at once if their statistics leave their kind open.
_MOST_INSPECTED = 64 << 20
_LARGEST_FOOTER = 1 << 30
_LARGEST_DICTIONARY = 2 << 20


@contextmanager
def opened_parquet(
    store: Files,
    file: File,
    int96: str,
    metadata: Any = None,
    buffer: int = 0,
    coded: Sequence[str] = (),
) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "parquet", "A Parquet file")
    with store.open(file) as stream:
        yield parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=buffer,
            read_dictionary=coded,
            # Saves a round trip for each column, but holds the whole row group in memory.
            pre_buffer=store.remote and not buffer,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96,
            thrift_string_size_limit=_LARGEST_FOOTER,
        )


class ParquetSource(GroupedSource):
    """Holds no file open between reads. The folders under `root` may be hive partitions."""

    def __init__(
        self,
        store: Files,
        files: list[File],
        footers: dict[int, Footer],
        root: str | None,
        int96: str,
        request: Request,
    ) -> None:
        self._store, self._files, self._int96 = store, [files[index] for index in footers], int96
        self._footers, self._process = list(footers.values()), os.getpid()
        self._token = object()
        paths = [file.path for file in self._files]
        schemas = [footer.schema for footer in self._footers]
        stored = {name for schema in {id(s): s for s in schemas}.values() for name in schema.names}
        self._keys = {
            key: pyarrow().array(values, field.type_name)
            for key, (field, values) in partitions(paths, root).items()
            if key not in stored
        }
        for key, values in self._keys.items():
            longer = {
                id(schema): schema.append(pyarrow().field(key, values.type)) for schema in schemas
            }
            schemas = [longer[id(schema)] for schema in schemas]
        exported = NOTE.encode() in (schemas[0].metadata or {})
        arrow = merge_schemas(
            paths, schemas, replace(request, fields=None) if exported else request
        )
        fields, unreadable = self._fields(arrow)
        groups = [
            g._replace(file=i) for i, footer in enumerate(self._footers) for g in footer.groups
        ]
        super().__init__(paths, arrow, fields, groups)
        where = request.paths[0]
        self.unreadable = {name: f"{why} (in {where!r})" for name, why in unreadable.items()}

    def _fields(self, arrow: Any) -> tuple[dict[str, Any], dict[str, str]]:
        names = {".".join(leaf.path) for leaf in arrow_leaves(arrow)} - set(self._keys)
        nulls = {key for key, values in self._keys.items() if values.null_count}
        readable, columns = arrow_fields(arrow)[0], set(arrow.names)
        columns &= {leaf.path[0] for leaf in arrow_leaves(arrow) if ".".join(leaf.path) in readable}
        doubts = [{c: n for c, n in f.doubtful.items() if c in columns} for f in self._footers]
        inspect = sum(sum(doubt.values()) for doubt in doubts) <= _MOST_INSPECTED
        refused: dict[str, str] = {}
        absent: dict[int, set[str]] = {}
        for file, footer, doubt in zip(self._files, self._footers, doubts, strict=True):
            if id(footer.schema) not in absent:
                leaves = (
                    x for x in arrow_leaves(footer.schema) if not pyarrow().types.is_null(x.type)
                )
                absent[id(footer.schema)] = names - {".".join(leaf.path) for leaf in leaves}
            found = footer.nulls
            if doubt and inspect:
                with (
                    reading(file.path, "Parquet"),
                    opened_parquet(self._store, file, self._int96) as parquet,
                ):
                    table = parquet.read(list(doubt), use_threads=False)
                    single = [name for name in doubt if table.schema.names.count(name) == 1]
                    seen, reasons = arrow_fields(conform(table, footer.schema, single))
                found = (found - set(seen)) | {name for name in seen if seen[name].nullable}
                refused |= reasons
            nulls |= found | absent[id(footer.schema)]
        fields, unreadable = arrow_fields(arrow, nulls)
        return {n: field for n, field in fields.items() if n not in refused}, unreadable | refused

    def keep_as_text(self, names: Iterable[str]) -> None:
        for key in (name for name in names if name in self._keys):
            values = self._keys[key] = self._keys[key].cast("string")
            place = self.arrow.get_field_index(key)
            self.arrow = self.arrow.set(place, self.arrow.field(place).with_type(values.type))
            self.schema[key] = replace(self.schema[key], dtype=STRING)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(repr([file.size for file in self._files]).encode())
        for file in (*self._files[: -1 : sampling_step(len(self._files))], self._files[-1]):
            with reading(file.path), self._store.open(file) as stream:
                for start in (0, max(0, file.size - 4096)):
                    stream.seek(start)
                    digest.update(stream.read(min(4096, file.size)))
        return digest.hexdigest()

    def _metadata(self, index: int) -> Any:
        def load() -> Any:
            with opened_parquet(self._store, self._files[index], self._int96) as parquet:
                return parquet.metadata

        return active_cache().load(
            (self._token, index), load, lambda found: 8 * found.serialized_size
        )

    def tables(self, group: Group, columns: Sequence[str], step: int) -> Iterator[Any]:
        footer = self._footers[group.file]
        present = set(footer.schema.names)
        stored = [name for name in columns if name in present]
        tables = self._read(group, stored, step, self._int96)
        # Spark's times reach the year 9999, which nanoseconds cannot, and Arrow lets them wrap.
        times = [name for name in stored if name in footer.int96 and self._int96 == "ns"]
        coarse = self._read(group, times, step, "ms") if times else None
        for table in tables:
            if coarse is not None:
                _check_times(table.select(times), next(coarse))
            for key in (name for name in columns if name in self._keys):
                value = self._keys[key][group.file]
                table = table.append_column(key, pyarrow().repeat(value, table.num_rows))
            yield table

    def _read(self, group: Group, columns: list[str], step: int, int96: str) -> Iterator[Any]:
        pa, file, metadata = pyarrow(), self._files[group.file], self._metadata(group.file)
        # Arrow's threads do not survive a fork.
        threads = len(columns) > 1 and self._process == os.getpid()
        buffer = 0 if step >= group.rows else min(1 << 20, STREAM_BYTES // max(1, len(columns)))
        coded = _repeating_texts(
            metadata.row_group(group.number), self._footers[group.file].texts, columns
        )
        with opened_parquet(self._store, file, int96, metadata, buffer, coded) as parquet:
            for batch in parquet.iter_batches(step, [group.number], columns, use_threads=threads):
                yield pa.Table.from_batches([batch])


def _repeating_texts(group: Any, texts: dict[str, int], columns: Sequence[str]) -> list[str]:
    """Those stored as little more than a dictionary. Spelled out, they could be of any size."""
    chunks = {name: group.column(texts[name]) for name in columns if name in texts}
    return [
        name
        for name, chunk in chunks.items()
        if chunk.has_dictionary_page
        and chunk.total_uncompressed_size <= _LARGEST_DICTIONARY + 4 * chunk.num_values
    ]


def _check_times(fine: Any, coarse: Any) -> None:
    ours, theirs = (arrow_columns(table, arrow_fields(table)[0]) for table in (fine, coarse))
    for name, column in ours.items():
        pair = [c.values if isinstance(c, Ragged) else c for c in (column, theirs[name])]
        if pair[0].dtype.kind == "M" and not same_values(pair[0].astype("M8[ms]"), pair[1]):
            raise FormatError(
                f"The column {name!r} has times outside the years 1678 to 2261, which nanoseconds "
                "cannot hold; give int96='us'."
            )
