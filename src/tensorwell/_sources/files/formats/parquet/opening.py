"""Parquet, in place: a file, a list of files, or a folder with hive partitions."""

from collections.abc import Sequence
from typing import Any

from tensorwell._sources.arrow.types import checked_item_masks, with_item_masks
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.locations import File, Files, files_at
from tensorwell._sources.files.access.paths import ending_of
from tensorwell._sources.files.access.signatures import format_by_name
from tensorwell._sources.files.common.notes import NOTE, load_note
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.common.splits import split_of
from tensorwell._sources.files.formats.parquet.exports import restore_export
from tensorwell._sources.files.formats.parquet.footers import Footer, read_footer
from tensorwell._sources.files.formats.parquet.petastorm import decode_petastorm, find_unischema
from tensorwell._sources.files.formats.parquet.source import ParquetSource, opened_parquet
from tensorwell.errors import FormatError, SchemaError


def open_format(
    request: Request,
    *,
    int96: str = "ns",
    item_masks: Sequence[str] = (),
    partition_root: str | None = None,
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
        with reading(file.path, "Parquet"), opened_parquet(store, file, int96) as parquet:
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
        chosen = {index: footers[index] for index in members}
        source = ParquetSource(store, files, chosen, partition_root or root, int96, request)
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
