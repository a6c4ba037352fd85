"""From a file's named arrays to workspaces: which arrays share their rows, and which do not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorwell._sources.files.arrays.source import ArraySource
from tensorwell._sources.files.arrays.stored import Entry, Stored
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents, FileSource
from tensorwell._sources.files.common.splits import split_of
from tensorwell.errors import FormatError, NotFoundError


def arrange(
    request: Request,
    files: Sequence[str],
    entries: Mapping[str, Entry],
    attrs: Mapping[str, dict[str, Any]] | None = None,
    like: str | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
) -> Contents:
    """One workspace for each group of `entries`, whose keys are paths. `attrs` are by group.

    `names` has the true steps of each path that an export had to spell otherwise.
    """
    steps = {
        path: (names or {}).get(path) or path.split("/") for path in (*entries, *(attrs or ()))
    }
    homes = {path: ("/".join(steps[path][:-1]), steps[path][-1]) for path in entries}
    wanted = _picked(request, [_path(*home) for home in homes.values()])
    groups: dict[str, dict[str, Entry]] = defaultdict(dict)
    for path, entry in entries.items():
        place, name = homes[path]
        groups[place][name] = entry
    if wanted is None and like is None and list(groups) == [""]:
        groups = _by_split(groups[""], request.split) or groups
    if like is not None and not any(like in group for group in groups.values()):
        raise NotFoundError(f"like={like!r} names no array of {files[0]!r}.")
    if request.split in groups:
        groups = {request.split: groups[request.split]}
    contents: Contents = {}
    for place, group in groups.items():
        picked = {n for n in group if wanted is None or _path(place, n) in wanted}
        if picked:
            contents[place] = _workspace(files, group, picked, request.along, like)
    for path, values in (attrs or {}).items():
        place = "/".join(steps[path])
        if place in contents or (wanted is None and (values or place) and not request.split):
            contents.setdefault(place, ArraySource(files, {})).attrs = values
    if not contents:
        raise FormatError(f"{files[0]!r} holds no arrays.")
    return contents


def _path(place: str, name: str) -> str:
    return f"{place}/{name}" if place else name


def _picked(request: Request, paths: list[str]) -> set[str] | None:
    """The paths that `fields` asks for, or None if it is to be understood later."""
    if request.fields is not None:
        prefix = f"{request.split}/" if request.split else ""
        with suppress(NotFoundError):
            names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
            return {prefix + name for name in request.fields(names)} or None
    return None


def _by_split(group: dict[str, Entry], asked: str | None) -> dict[str, dict[str, Entry]] | None:
    """x_train, y_train, x_test and y_test as two workspaces, unless they could be one."""
    splits: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in group.items():
        split, rest = split_of(name)
        splits[split][rest] = entry
    marked = [entry for split in splits if split for entry in splits[split].values()]
    lengths = {entry.length for entry in marked if isinstance(entry, Stored)}
    named = any(isinstance(entry, Stored) and entry.dims for entry in marked)
    if named or sum(map(len, splits.values())) < len(group):
        return None
    return splits if len(lengths) > 1 or asked in splits else None


def _workspace(
    files: Sequence[str],
    group: Mapping[str, Entry],
    picked: set[str],
    along: str | None,
    like: str | None,
) -> FileSource:
    arrays = {name: entry for name, entry in group.items() if isinstance(entry, Stored)}
    # An array whose axes are all expressly nameless has a fixed size.
    fixed = {n for n, a in arrays.items() if a.scalar or (a.dims is not None and not any(a.dims))}
    free = {name: array for name, array in arrays.items() if name in picked and name not in fixed}
    columns: dict[str, Stored] = {}
    row_dim = None
    if free:
        row_dim, length = _rows(free, along, like)
        for name, array in free.items():
            if array.dims and row_dim in array.dims:
                axis = array.dims.index(row_dim)
                columns[name] = array.along(axis) if axis else array
            elif array.length == length and not (array.dims and array.dims[0]):
                columns[name] = array
        strays = [name for name in free if name not in columns and not free[name].dims]
        if strays and row_dim is None and like is None:
            raise _uneven(files[0], free)
    source = ArraySource(files, columns, row_dim)
    source.unreadable = {n: why for n, why in group.items() if isinstance(why, str) and n in picked}
    used = {dim for axes in source.axes.values() for dim in axes}
    further: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, array in arrays.items():
        dim = array.dims[0] if array.dims else None
        if name in columns or (row_dim and row_dim in (array.dims or ())):
            continue
        if dim and (name in picked or dim in used):
            further[dim][name] = array
        elif name in picked:
            source.constants[name] = ArraySource(files, {name: array})
            source.constants[name].scalar = array.scalar
    source.annotations = {dim: ArraySource(files, found, dim) for dim, found in further.items()}
    return source


def _rows(
    free: Mapping[str, Stored], along: str | None, like: str | None
) -> tuple[str | None, int]:
    """The name and length of the row dimension: as asked, or else that of the largest array."""
    for array in free.values():
        if along and array.dims and along in array.dims:
            axis = array.dims.index(along)
            return along, array.along(axis).length if axis else array.length
    if like in free:
        lead = free[str(like)]
    else:
        marked = [array for array in free.values() if array.leads] or list(free.values())
        lead = max(marked, key=lambda array: (array.length * array.row_bytes, array.row_bytes))
    axis = (
        lead.dims.index(lead.leads) if lead.dims and lead.leads in lead.dims and lead.leads else 0
    )
    return lead.dims[axis] if lead.dims else None, lead.along(axis).length if axis else lead.length


def _uneven(path: str, arrays: Mapping[str, Stored]) -> FormatError:
    names: dict[int, list[str]] = defaultdict(list)
    for name, array in arrays.items():
        names[array.length].append(name)
    listed = "; ".join(f"{n} in {', '.join(map(repr, names[n][:4]))}" for n in list(names)[:6])
    largest = max(arrays, key=lambda name: arrays[name].length * arrays[name].row_bytes)
    return FormatError(
        f"The arrays of {path!r} differ in their number of rows: {listed}. Choose arrays of one "
        f"length with fields=, or name one with like={largest!r}, so that those of "
        "other lengths count as fixed-size tensors."
    )
