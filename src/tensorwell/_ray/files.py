"""The units of a parallel ingest: what each task reads, and what its key stands for.

A format's `files_apart(store, folder, files)` gives the workspace of each of a folder's files, or
None if they make one set of rows. Its `options_alone(path)` gives what
such a file needs to be read as it would be among the others.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorwell._sources.base import OpenRequest
from tensorwell._sources.files import is_url
from tensorwell._sources.folders import ignore_patterns, members_of, splits_of
from tensorwell._sources.locations import files_at
from tensorwell._sources.opening import format_of, paths_of
from tensorwell._sources.registry import Format
from tensorwell._sources.tables.blocks import partitions
from tensorwell.errors import FormatError, SchemaError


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
    entry = _format_of(path, options)
    if entry.whole_folders:
        return [path]
    ignore = ignore_patterns(options.get("ignore", ()))
    request = OpenRequest((path,), format=options.get("format"), ignore=ignore)
    files = members_of(store, path, entry.name, request)
    files_apart = getattr(entry.module, "files_apart", None)
    places = files_apart(store, path, files) if files_apart else dict.fromkeys(files, "")
    if not places:
        return [path]
    _refuse_splits(path, list(places))
    _refuse_workspaces(path, set(places.values()))
    return list(places)


def _format_of(path: str, options: Mapping[str, Any]) -> Format:
    given, ignore = options.get("format") or None, options.get("ignore", ())
    return format_of([path], given, ignore, options.get("storage_options"))


def _refuse_workspaces(folder: str, places: set[str]) -> None:
    if len(places) > 1:
        raise SchemaError(
            f"{folder!r} holds the workspace {max(places)!r} among others, whose rows would be "
            "mixed; use Workspace.ingest to keep them apart, or a pattern to join them."
        )


def _refuse_splits(folder: str, members: list[str]) -> None:
    splits = set(splits_of(folder, members))
    if len(splits) > 1:
        raise SchemaError(
            f"{folder!r} holds the split {max(splits)!r} among other files, whose rows would be "
            "mixed; ingest each split into a workspace of its own, by its folder or a pattern."
        )


def options_for(unit: Unit, options: Mapping[str, Any]) -> dict[str, Any]:
    """With what a file that is read alone would lose of its place among the others."""
    path, root = unit
    try:
        entry = _format_of(path, options)
    except FormatError:
        return dict(options)  # Reading it will say why.
    if options.get("partition_root") is not None or (
        "partition_root" in entry.flags and partitions([path], root)
    ):
        return {**options, "partition_root": root}
    return {**getattr(entry.module, "options_alone", lambda _: {})(path), **options}
