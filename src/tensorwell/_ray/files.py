"""The units of a parallel ingest: what each task reads, and what its key stands for."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.locations import File, Files, files_at
from tensorwell._sources.files.access.paths import is_url
from tensorwell._sources.files.access.signatures import files_of
from tensorwell._sources.files.common.notes import NOTE, load_note
from tensorwell._sources.files.common.splits import split_of
from tensorwell._sources.files.detect import detect_format
from tensorwell._sources.files.formats.npy import SHARD_NUMBER, read_header
from tensorwell._sources.files.formats.parquet.opening import data_files
from tensorwell._sources.files.formats.parquet.source import opened_parquet
from tensorwell._sources.files.opening import format_named, paths_of
from tensorwell._sources.files.tables.hive import partitions
from tensorwell.errors import FormatError, SchemaError

_WHOLE_FOLDERS = {"idx", "image_folder", "tiledb", "zarr"}
_PARTITIONED = {"parquet", "text"}


class Unit(NamedTuple):
    """A file or whole folder. Folders such as year=2024 between `root` and a file are fields."""

    path: str
    root: str


def units_of(files: Any, options: Mapping[str, Any]) -> list[Unit]:
    """Absolute paths and URLs, each once, with patterns and plain folders expanded."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    if not isinstance(files, Iterable):
        raise SchemaError(f"files is {files!r:.80}; give paths, glob patterns or URLs.")
    storage, given = options.get("storage_options"), options.get("partition_root")
    units: dict[str, Unit] = {}
    for path in (path for item in files for path in paths_of(item, storage)):
        for member in _members(path, options):
            folder = os.path.dirname(path) if member == path else path
            units.setdefault(member, Unit(member, _above_partitions(folder)))
    if given is None:
        return list(units.values())
    root = paths_of(given, storage)[0]  # A relative path means nothing to a worker.
    return [Unit(path, root) for path in units]


def _above_partitions(folder: str) -> str:
    """So that a file has the same fields, whether it or some folder above it was named."""
    while "=" in os.path.basename(folder := folder.rstrip("/"))[1:]:
        folder = os.path.dirname(folder)
    return folder or "/"


def _members(path: str, options: Mapping[str, Any]) -> list[str]:
    """A folder's files, unless they are the parts of one set of rows.

    Adding rows to a folder must not change which of the two it is, or the keys would change.
    """
    store = files_at(path, options.get("storage_options") if is_url(path) else None)
    if not store.is_folder(path):
        return [path]
    kind = _format_of(path, options)
    if kind in _WHOLE_FOLDERS:
        return [path]
    if (metadata := store.find(f"{path}/_common_metadata")) and _is_petastorm(store, metadata):
        return [path]
    if kind == "parquet":
        files = data_files(store, path)
        members = [file.path for file in files]
        if _exported_from(store, files[0]) is not None:
            _refuse_workspaces(path, {_exported_from(store, file) or "" for file in files})
    elif is_url(path):
        return [path]  # Its reader says why it cannot be read.
    else:
        members = files_of([path], kind)
    if kind == "npy" and len(set(map(_family, members))) > 1:
        return [path]
    _refuse_splits(path, members)
    if kind == "npy":
        _refuse_workspaces(path, {os.path.dirname(os.path.relpath(m, path)) for m in members})
    return members


def _format_of(path: str, options: Mapping[str, Any]) -> str:
    return format_named(options["format"]) if options.get("format") else detect_format([path])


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


def _refuse_workspaces(folder: str, places: set[str]) -> None:
    if len(places) > 1:
        raise SchemaError(
            f"{folder!r} holds the workspace {max(places)!r} among others, whose rows would be "
            "mixed; use Workspace.ingest to keep them apart, or a pattern to join them."
        )


def _refuse_splits(folder: str, members: list[str]) -> None:
    names = (member.removeprefix(folder).split("/") for member in members)
    splits = {split_of("/".join(n for n in steps if "=" not in n))[0] for steps in names}
    if len(splits) > 1:
        raise SchemaError(
            f"{folder!r} holds the split {max(splits)!r} among other files, whose rows would be "
            "mixed; ingest each split into a workspace of its own, by its folder or a pattern."
        )


def _family(path: str) -> str:
    return SHARD_NUMBER.sub("", os.path.splitext(os.path.basename(path))[0]) or "data"


def options_for(unit: Unit, options: Mapping[str, Any]) -> dict[str, Any]:
    """With what a file that is read alone would lose of its place among the others."""
    path, root = unit
    if options.get("partition_root") is not None or (
        partitions([path], root) and _format_of(path, options) in _PARTITIONED
    ):
        return {**options, "partition_root": root}
    # Alone, x_1.npy would be the field "x_1". Records keep the names of their members.
    if "name" not in options and os.path.isfile(path) and _format_of(path, options) == "npy":
        with reading(path, "npy"), open(path, "rb") as file:
            if not read_header(file)[1].names:
                return {**options, "name": _family(path)}
    return dict(options)
