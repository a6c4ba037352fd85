"""Parquet, in place: a file, a list of files, or a folder with hive partitions."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorwell._sources.arrow.types import (
    checked_item_masks,
    checked_json,
    with_item_masks,
    with_json,
)
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import reading
from tensorwell._sources.folders import members_of, splits_of
from tensorwell._sources.formats.parquet.exports import restore_exports, write
from tensorwell._sources.formats.parquet.petastorm import decode_petastorm, find_unischema
from tensorwell._sources.formats.parquet.source import (
    Footer,
    ParquetSource,
    opened_parquet,
    read_footer,
)
from tensorwell._sources.locations import File, Files, files_at
from tensorwell._sources.notes import NOTE, load_note
from tensorwell.errors import FormatError, SchemaError

__all__ = ["files_apart", "open_format", "write"]


def open_format(
    request: OpenRequest,
    *,
    int96: str = "ns",
    item_masks: Sequence[str] = (),
    json_text: Sequence[str] = (),
    partition_root: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Contents:
    if int96 not in ("s", "ms", "us", "ns"):
        raise SchemaError(f"int96 is {int96!r}; give 's', 'ms', 'us' or 'ns'.")
    store = files_at(request.paths[0], storage_options)
    files = [file for path in request.paths for file in _data_files(store, path, request)]
    alone = len(request.paths) == 1
    root = request.paths[0].rstrip("/") if alone else None
    footers: list[Footer] = []
    for index, file in enumerate(files):
        with reading(file.path, "Parquet"), opened_parquet(store, file, int96) as parquet:
            footer = read_footer(parquet, index)
        same = footers and footer.schema.equals(footers[-1].schema, check_metadata=True)
        footers.append(footer._replace(schema=footers[-1].schema) if same else footer)
    schemas = {id(footer.schema): footer.schema for footer in footers}
    masked = checked_item_masks(item_masks, list(schemas.values()))
    texts = checked_json(json_text, list(schemas.values()))
    marked = {
        key: with_json(with_item_masks(schema, masked), texts) for key, schema in schemas.items()
    }
    footers = [footer._replace(schema=marked[id(footer.schema)]) for footer in footers]
    unischema = find_unischema(store, files[0], root, footers[0].schema)

    def open_table(chosen: dict[int, Footer]) -> ParquetSource:
        return ParquetSource(store, files, chosen, partition_root or root, int96, request)

    contents: Contents = {}
    for place, members in _workspaces(files, footers, root).items():
        chosen = {index: footers[index] for index in members}
        if unischema:
            contents[place] = decode_petastorm(open_table(chosen), unischema)
        else:
            contents[place] = restore_exports(chosen, open_table)
    return contents


def _data_files(store: Files, path: str, request: OpenRequest) -> Iterator[File]:
    for member in members_of(store, path, "parquet", request) if store.is_folder(path) else [path]:
        if (file := store.find(member)) is None:
            raise FormatError(f"There is no file or folder {member!r}; check the path.")
        yield file


def _workspaces(files: list[File], footers: list[Footer], root: str | None) -> dict[str, list[int]]:
    """A folder is one table, unless it is an export of several or has train and test files."""
    places: dict[str, list[int]] = {}
    splits = splits_of(root or "", [file.path for file in files])
    for index, (file, footer) in enumerate(zip(files, footers, strict=True)):
        place = ""
        if root is not None and file.path != root:
            with reading(file.path, "Parquet"):
                note = load_note((footer.schema.metadata or {}).get(NOTE.encode()))
            place = note.get("workspace", splits[index])
            if place and "workspace" in note and len(files) == 1:
                return {place: [0]}
        places.setdefault(place, []).append(index)
    return places if len(places) > 1 else {"": list(range(len(files)))}


def files_apart(store: Files, folder: str, paths: Sequence[str]) -> dict[str, str] | None:
    if (metadata := store.find(f"{folder}/_common_metadata")) and _is_petastorm(store, metadata):
        return None
    files = list(filter(None, map(store.find, paths)))
    is_export = _exported_from(store, files[0]) is not None
    return {file.path: (is_export and _exported_from(store, file)) or "" for file in files}


def _is_petastorm(store: Files, metadata: File) -> bool:
    """Its codecs are noted once, for the whole folder. Spark and Dask write this file too."""
    with store.open(metadata) as file:
        return b"unischema" in file.read(metadata.size)


def _exported_from(store: Files, file: File) -> str | None:
    """The workspace that an export has noted in a Parquet file. A bad file's task reports it."""
    try:
        with reading(file.path, "Parquet"), opened_parquet(store, file, "ns") as parquet:
            note = load_note((parquet.schema_arrow.metadata or {}).get(NOTE.encode()))
    except FormatError:
        return None
    return note.get("workspace")
