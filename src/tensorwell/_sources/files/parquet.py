"""Parquet, in place: a file, a list of files, or a folder with hive partitions."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import xxhash

from tensorwell._core.cache import active_cache
from tensorwell._core.compare import same_values
from tensorwell._core.extras import require
from tensorwell._core.ragged import Ragged
from tensorwell._sources.arrow import arrow_columns, arrow_fields
from tensorwell._sources.arrow_types import (
    arrow_leaves,
    checked_item_masks,
    pyarrow,
    with_item_masks,
)
from tensorwell._sources.files.base import STREAM_BYTES, Contents, Request, reading
from tensorwell._sources.files.detect import ending_of, format_by_name
from tensorwell._sources.files.grouped import Group, GroupedSource, conform, merge_schemas
from tensorwell._sources.files.hive import partitions
from tensorwell._sources.files.locations import File, Files, files_at
from tensorwell._sources.files.notes import NOTE, load_note
from tensorwell._sources.files.parquet_footers import Footer, read_footer
from tensorwell._sources.files.recoded import restore_export
from tensorwell._sources.files.splits import split_of
from tensorwell._sources.files.unischema import decode_petastorm, find_unischema
from tensorwell.errors import FormatError, SchemaError

# Columns up to this size are read at once if their statistics leave their kind open.
_MOST_INSPECTED = 64 << 20
_LARGEST_FOOTER = 1 << 30


def open_format(
    request: Request,
    *,
    int96: str = "ns",
    item_masks: Sequence[str] = (),
    storage_options: dict[str, Any] | None = None,
) -> Contents:
    if int96 not in ("s", "ms", "us", "ns"):
        raise SchemaError(f"int96 is {int96!r}; give 's', 'ms', 'us' or 'ns'.")
    store = files_at(request.paths[0], storage_options)
    files = [file for path in request.paths for file in data_files(store, path)]
    alone = len(request.paths) == 1
    root = request.paths[0].rstrip("/") if alone else None
    footers: list[Footer] = []
    for index, file in enumerate(files):
        with reading(file.path, "Parquet"), _opened(store, file, int96) as parquet:
            footer = read_footer(parquet, index)
        same = footers and footer.schema.equals(footers[-1].schema, check_metadata=True)
        footers.append(footer._replace(schema=footers[-1].schema) if same else footer)
    schemas = {id(footer.schema): footer.schema for footer in footers}
    masked = checked_item_masks(item_masks, list(schemas.values()))
    marked = {key: with_item_masks(schema, masked) for key, schema in schemas.items()}
    footers = [footer._replace(schema=marked[id(footer.schema)]) for footer in footers]
    unischema = find_unischema(store, files[0], root, footers[0].schema)
    contents: Contents = {}
    for place, members in _workspaces(files, footers, root).items():
        source = ParquetSource(store, files, {i: footers[i] for i in members}, root, int96, request)
        contents[place] = (
            decode_petastorm(source, unischema) if unischema else restore_export(source)
        )
    return contents


def data_files(store: Files, path: str) -> list[File]:
    if not store.is_folder(path):
        file = store.find(path)
        if file is None:
            raise FormatError(f"There is no file or folder {path!r}; check the path.")
        return [file]
    if store.is_folder(f"{path.rstrip('/')}/_delta_log"):
        raise FormatError(
            f"{path!r} is a Delta table, whose folder also holds deleted rows; give the list of "
            "its current files."
        )
    listed = store.list(path)
    # Hive and Impala write files with no ending.
    files = [file for file in listed if format_by_name(file.path) == "parquet"] or [
        file for file in listed if not ending_of(file.path) and file.size
    ]
    if not files:
        raise FormatError(f"The folder {path!r} holds no Parquet files; check the path.")
    return files


def _workspaces(files: list[File], footers: list[Footer], root: str | None) -> dict[str, list[int]]:
    """A folder is one table, unless it is an export of several or has train and test files."""
    places: dict[str, list[int]] = {}
    for index, (file, footer) in enumerate(zip(files, footers, strict=True)):
        place = ""
        if root is not None and file.path != root:
            with reading(file.path, "Parquet"):
                note = load_note((footer.schema.metadata or {}).get(NOTE.encode()))
            names = [name for name in file.path.removeprefix(root).split("/") if "=" not in name]
            place = note.get("workspace", split_of("/".join(names))[0])
            if place and "workspace" in note and len(files) == 1:
                return {place: [0]}
        places.setdefault(place, []).append(index)
    return places if len(places) > 1 else {"": list(range(len(files)))}


@contextmanager
def _opened(
    store: Files, file: File, int96: str, metadata: Any = None, buffer: int = 0
) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "parquet", "A Parquet file")
    with store.open(file) as stream:
        yield parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=buffer,
            # Saves a round trip for each column, but holds the whole row group in memory.
            pre_buffer=store.remote and not buffer,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96,
            thrift_string_size_limit=_LARGEST_FOOTER,
        )


class ParquetSource(GroupedSource):
    """Holds no file open between reads."""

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
        self.unreadable = {
            name: f"{why} (in {root or paths[0]!r})" for name, why in unreadable.items()
        }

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
                    _opened(self._store, file, self._int96) as parquet,
                ):
                    table = parquet.read(list(doubt), use_threads=False)
                    single = [name for name in doubt if table.schema.names.count(name) == 1]
                    seen, reasons = arrow_fields(conform(table, footer.schema, single))
                found = (found - set(seen)) | {name for name in seen if seen[name].nullable}
                refused |= reasons
            nulls |= found | absent[id(footer.schema)]
        fields, unreadable = arrow_fields(arrow, nulls)
        return {n: field for n, field in fields.items() if n not in refused}, unreadable | refused

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(repr([file.size for file in self._files]).encode())
        for file in (self._files[0], self._files[-1]):
            with reading(file.path), self._store.open(file) as stream:
                for start in (0, max(0, file.size - 4096)):
                    stream.seek(start)
                    digest.update(stream.read(min(4096, file.size)))
        return digest.hexdigest()

    def _metadata(self, index: int) -> Any:
        def load() -> Any:
            with _opened(self._store, self._files[index], self._int96) as parquet:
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
        with _opened(self._store, file, int96, metadata, buffer) as parquet:
            for batch in parquet.iter_batches(step, [group.number], columns, use_threads=threads):
                yield pa.Table.from_batches([batch])


def _check_times(fine: Any, coarse: Any) -> None:
    ours, theirs = (arrow_columns(table, arrow_fields(table)[0]) for table in (fine, coarse))
    for name, column in ours.items():
        pair = [c.values if isinstance(c, Ragged) else c for c in (column, theirs[name])]
        if pair[0].dtype.kind == "M" and not same_values(pair[0].astype("M8[ms]"), pair[1]):
            raise FormatError(
                f"The column {name!r} has times outside the years 1678 to 2261, which nanoseconds "
                "cannot hold; give int96='us'."
            )
