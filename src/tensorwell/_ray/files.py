"""The units of a parallel ingest: what each task reads, and what its key stands for."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.locations import File, Files, files_at
from tensorwell._sources.files.access.paths import is_url
from tensorwell._sources.files.access.signatures import files_of
from tensorwell._sources.files.common.splits import split_of
from tensorwell._sources.files.detect import detect_format
from tensorwell._sources.files.formats.npy import SHARD_NUMBER, read_header
from tensorwell._sources.files.formats.parquet.opening import data_files
from tensorwell._sources.files.opening import format_named, paths_of
from tensorwell._sources.files.tables.hive import partitions
from tensorwell.errors import SchemaError

_WHOLE_FOLDERS = {"idx", "image_folder", "petastorm", "tiledb", "zarr"}


def units_of(files: Any, options: Mapping[str, Any]) -> list[str]:
    """Absolute paths and URLs, each once, with patterns and plain folders expanded."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    if not isinstance(files, Iterable):
        raise SchemaError(f"files is {files!r:.80}; give paths, glob patterns or URLs.")
    paths = [path for item in files for path in paths_of(item, options.get("storage_options"))]
    return list(dict.fromkeys(unit for path in paths for unit in _members(path, options)))


def _members(path: str, options: Mapping[str, Any]) -> list[str]:
    """A folder's files, unless they are the parts of one set of rows.

    Adding rows to a folder must not change which of the two it is, or the keys would change.
    """
    store = files_at(path, options.get("storage_options") if is_url(path) else None)
    if not store.is_folder(path):
        if partitions([path], None) and _format_of(path, options) == "parquet":
            _refuse_partitions(path, [path], None)
        return [path]
    kind = _format_of(path, options)
    if kind in _WHOLE_FOLDERS:
        return [path]
    if (metadata := store.find(f"{path}/_common_metadata")) and _is_petastorm(store, metadata):
        return [path]
    if kind == "parquet":
        members = [file.path for file in data_files(store, path)]
        _refuse_partitions(path, members, path)
    elif is_url(path):
        return [path]  # Its reader says why it cannot be read.
    else:
        members = files_of([path], kind)
    if kind == "npy" and len(set(map(_family, members))) > 1:
        return [path]
    _refuse_splits(path, members)
    return members


def _format_of(path: str, options: Mapping[str, Any]) -> str:
    return format_named(options["format"]) if options.get("format") else detect_format([path])


def _is_petastorm(store: Files, metadata: File) -> bool:
    """Its codecs are noted once, for the whole folder. Spark and Dask write this file too."""
    with store.open(metadata) as file:
        return b"unischema" in file.read(metadata.size)


def _refuse_splits(folder: str, members: list[str]) -> None:
    splits = {split_of(member.removeprefix(folder))[0] for member in members}
    if len(splits) > 1:
        raise SchemaError(
            f"{folder!r} holds the split {max(splits)!r} among other files, whose rows would be "
            "mixed; ingest each split into a workspace of its own, by its folder or a pattern."
        )


def _refuse_partitions(path: str, files: list[str], root: str | None) -> None:
    if keys := partitions(files, root):
        raise SchemaError(
            f"{path!r} is partitioned by {min(keys)!r}, a field that each file alone would lack; "
            "use Workspace.ingest, or ray.data.read_parquet with tensorwell.ray.sink."
        )


def _family(path: str) -> str:
    return SHARD_NUMBER.sub("", os.path.splitext(os.path.basename(path))[0]) or "data"


def options_for(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Alone, x_1.npy would be the field "x_1". Records keep the names of their members."""
    if "name" not in options and os.path.isfile(path) and _format_of(path, options) == "npy":
        with reading(path, "npy"), open(path, "rb") as file:
            if not read_header(file)[1].names:
                return {**options, "name": _family(path)}
    return dict(options)
