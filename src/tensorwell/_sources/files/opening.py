"""From paths to sources: the choice of format, of options, and of workspace."""

import glob
import os
from contextlib import nullcontext
from importlib import import_module
from typing import Any
from urllib.parse import unquote, urlsplit

from tensorwell._core.support.names import suggest
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.locations import shareable, urls_matching
from tensorwell._sources.files.access.paths import is_url, natural_key
from tensorwell._sources.files.access.signatures import ALIASES, FORMATS
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents, FileSource
from tensorwell._sources.files.common.splits import split_of
from tensorwell._sources.files.detect import detect_format
from tensorwell._sources.files.side_by_side import SideBySide
from tensorwell._sources.location import is_location
from tensorwell._sources.options import check_options
from tensorwell._sources.picking import Picker
from tensorwell.errors import FormatError, NotFoundError, SchemaError, StateError, UnknownNameError

_COMMON_OPTIONS = ("along", "fields", "format", "split")


class MissingFileError(NotFoundError, FileNotFoundError):
    """No file or folder has that path."""


def open_files(
    location: Any,
    *,
    along: str | None = None,
    fields: Picker | None = None,
    format: str | None = None,
    **options: Any,
) -> FileSource:
    """The rows of a path, a glob pattern, a URL or a list of them.

    `fields` guides the choice where the files hold several workspaces or lengths; the source may
    still have other fields. `split=` chooses a workspace by name. Else, where there are several,
    `fields` sees paths such as "train/image".
    """
    paths = paths_of(location, options.get("storage_options"))
    options = _with_absolute_root(paths, options)
    picks: dict[tuple[str, ...], list[str]] = {}

    def pick(names: list[str]) -> list[str]:
        assert fields is not None
        picks[tuple(names)] = fields(names)
        return picks[tuple(names)]

    source = _open_one(paths, along, pick if fields else None, format, options)
    if is_url(paths[0]):
        options = options | {"storage_options": shareable(paths[0], options.get("storage_options"))}
    # The picker itself may not pickle, so its answers travel instead.
    source._reopen = _reopen, paths, along, picks if fields else None, format, options
    return source


def open_contents(
    location: Any,
    *,
    along: str | None = None,
    fields: Picker | None = None,
    format: str | None = None,
    split: str | None = None,
    **options: Any,
) -> Contents:
    """Every workspace that the files hold, or only `split`, as the workspace ""."""
    paths = paths_of(location, options.get("storage_options"))
    name = detect_format(paths) if format is None else format_named(format)
    if name != "parquet" and (url := next(filter(is_url, paths), None)):
        raise FormatError(f"{url!r} is {name}, which is read only from local files; download it.")
    open_format = import_module(f"{__package__}.formats.{name}").open_format
    check_options(f"The {name} format", open_format, options, _COMMON_OPTIONS)
    options = _with_absolute_root(paths, options)
    with reading(paths[0], name) if len(paths) == 1 else nullcontext():
        contents: Contents = open_format(Request(paths, along, fields, split), **options)
    for place, source in contents.items():
        source.place = place
    if split is None:
        return contents
    if split not in contents:
        hint = suggest(split, filter(None, contents))
        raise UnknownNameError(f"{paths[0]!r} has no split {split!r}; {hint}")
    return {"": contents[split]}


def format_named(format: str) -> str:
    name = str(format).lower().lstrip(".")
    name = "text" if name == "json" else name
    if name not in FORMATS and name not in ALIASES:
        raise SchemaError(f"There is no format {format!r}; choose from {', '.join(FORMATS)}.")
    return ALIASES.get(name, name)


def paths_of(location: Any, storage_options: Any) -> tuple[str, ...]:
    if not is_location(location):
        raise SchemaError(f"{location!r:.80} names no file; give a path or a list of paths.")
    paths: list[str] = []
    for item in location if isinstance(location, list | tuple) else [location]:
        path = os.fsdecode(item)
        if path.startswith("file://"):
            path = unquote(urlsplit(path).path)
        if is_url(path):
            matches = urls_matching(path, storage_options)
        else:
            path = os.path.expanduser(path)
            matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
            matches = list(map(os.path.abspath, matches))
        if not matches:
            raise MissingFileError(f"There is no file or folder {path!r}; check the path.")
        paths += sorted(matches, key=natural_key)
    if len(set(map(is_url, paths))) > 1:
        raise FormatError(
            "The list has both URLs and local paths; join two datasets with tw.concat."
        )
    return tuple(paths)


def _with_absolute_root(paths: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("partition_root")
    if given is None:
        return options
    roots = paths_of(given, options.get("storage_options"))
    for path in paths:
        if len(roots) > 1 or not f"{path}/".startswith(f"{roots[0].rstrip('/')}/"):
            raise SchemaError(
                f"{path!r} does not lie under {roots[0]!r}; give partition_root= as the one folder "
                "that holds all the partitions."
            )
    return options | {"partition_root": roots[0]}


def _open_one(
    paths: tuple[str, ...],
    along: str | None,
    fields: Picker | None,
    format: str | None,
    options: dict[str, Any],
) -> FileSource:
    contents = open_contents(list(paths), along=along, fields=fields, format=format, **options)
    source = _choose(contents, fields, paths[0])
    if not source.schema and along is None:
        raise FormatError(" ".join(source.unreadable.values()) or f"{paths[0]!r} holds no rows.")
    if along is None or along == (source.row_dim or "rows"):
        return source
    if along in source.annotations:
        return source.annotations[along]
    hint = suggest(along, [source.row_dim or "rows", *source.annotations])
    raise UnknownNameError(f"{paths[0]!r} cannot be read along {along!r}; {hint}")


def _choose(contents: Contents, fields: Picker | None, path: str) -> FileSource:
    filled = {place: s for place, s in contents.items() if s.schema or s.unreadable} or contents
    if len(filled) == 1 and (fields is None or "" in filled):
        return next(iter(filled.values()))
    homes = {
        f"{place}/{name}" if place else name: place
        for place, source in filled.items()
        for name in [*source.schema, *source.unreadable]
    }
    try:
        places = {homes[name] for name in fields(list(homes))} if fields else set(filled)
    except NotFoundError:
        if len(filled) > 1:
            raise
        return next(iter(filled.values()))
    lengths = {len(filled[place]) for place in places}
    if len(lengths) != 1 or len({split_of(place)[0] for place in places} - {""}) > 1:
        if not homes:
            raise FormatError(f"{path!r} holds no rows.")
        raise SchemaError(
            f"{path!r} holds several sets of rows ({', '.join(repr(place) for place in filled)}); "
            f"choose one with split=, or name the fields of one, such as {next(iter(homes))!r}."
        )
    return (
        filled[""] if places == {""} else SideBySide({p: filled[p] for p in filled if p in places})
    )


def _reopen(
    paths: tuple[str, ...],
    along: str | None,
    picks: dict[tuple[str, ...], list[str]] | None,
    format: str | None,
    options: dict[str, Any],
    identity: str,
) -> FileSource:
    def pick(names: list[str]) -> list[str]:
        if picks is None or tuple(names) not in picks:
            raise NotFoundError(f"{paths[0]!r} no longer has the fields that were chosen.")
        return picks[tuple(names)]

    fields = None if picks is None else pick
    source = open_files(list(paths), along=along, fields=fields, format=format, **options)
    if source.identity != identity:
        raise StateError(
            f"{paths[0]!r} changed after the dataset was made; make the dataset again."
        )
    return source
