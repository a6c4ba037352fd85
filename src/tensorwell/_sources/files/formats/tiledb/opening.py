"""Finds the arrays under a TileDB array or group, and names them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensorwell._sources.files.access.handles import Handle
from tensorwell._sources.files.arrays.stored import Entry, Stored
from tensorwell._sources.files.arrays.workspaces import arrange
from tensorwell._sources.files.common.chain import open_each
from tensorwell._sources.files.common.notes import plain_attrs
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.formats.tiledb.arrays import array_entries
from tensorwell._sources.files.formats.tiledb.context import context, library
from tensorwell.errors import FormatError


def open_format(
    request: Request, *, name: str | None = None, like: str | None = None, cells: bool = False
) -> Contents:
    def open_one(path: str) -> Contents:
        entries: dict[str, Entry] = {}
        attrs: dict[str, dict[str, Any]] = {}
        for place, uri, is_array in _members(path, "", context()):
            if not is_array:
                with library().Group(uri, ctx=context()) as group:
                    attrs[place] = plain_attrs(dict(group.meta.items()))
                continue
            handle = Handle(uri, _Opener())
            found = array_entries(uri, handle, cells)
            meta = plain_attrs({k: v for k, v in handle().meta.items() if not k.startswith("__")})
            if place:
                entries |= {
                    place if len(found) == 1 else f"{place}.{key}": e for key, e in found.items()
                }
                for entry in found.values():
                    if isinstance(entry, Stored):
                        entry.attrs = meta
            else:
                entries = {
                    (name if len(found) == 1 else None) or key or request.stem: e
                    for key, e in found.items()
                }
                attrs[""] = meta
        return arrange(request, [path], entries, attrs, like)

    return open_each(request, "tiledb", open_one)


class _Opener:
    """Opens an array as it was when first opened, whatever is written to it later."""

    def __init__(self) -> None:
        self._moment: int | None = None

    def __call__(self, uri: str) -> Any:
        array = library().open(uri, timestamp=self._moment, ctx=context())
        self._moment = array.timestamp_range[1]
        return array


def _members(
    uri: str, place: str, context: Any, above: Sequence[str] = ()
) -> Iterator[tuple[str, str, bool]]:
    """Each array and group: its path, its folder, and whether it is an array."""
    kind = library().object_type(uri, ctx=context)
    if kind is None:
        raise FormatError(f"{uri!r} is neither a TileDB array nor a group; check the path.")
    yield place, uri, kind == "array"
    if kind == "array":
        return
    with library().Group(uri, ctx=context) as group:
        members = {m.uri.removeprefix("file://").rstrip("/"): m.name for m in group}
    for entry in sorted(os.listdir(uri)):
        folder = os.path.join(uri, entry)
        if os.path.isdir(folder) and library().object_type(folder, ctx=context):
            members.setdefault(folder, None)
    for folder, name in members.items():
        if "://" in folder:
            raise FormatError(f"The group {uri!r} refers to {folder!r}; open its local arrays.")
        if folder not in (*above, uri):
            label = name or os.path.basename(folder)
            yield from _members(folder, f"{place}/{label}".lstrip("/"), context, (*above, uri))
