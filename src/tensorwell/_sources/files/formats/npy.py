"""NumPy's .npy: one file, numbered shards, or a folder with one file for each field."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import IO, Any

from numpy.lib import format as npy_format

from tensorwell._core.values.dtypes import DType
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.handles import Handle, map_file
from tensorwell._sources.files.access.paths import walk_files
from tensorwell._sources.files.access.signatures import files_of
from tensorwell._sources.files.arrays.dense import Layout, Mapped, dense_entries
from tensorwell._sources.files.arrays.derived import Joined
from tensorwell._sources.files.arrays.stored import PICKLED, Entry, Stored, no_form
from tensorwell._sources.files.arrays.workspaces import arrange
from tensorwell._sources.files.common.notes import NOTE_FILE, load_note
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell.errors import FormatError

SHARD_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+)?$")
_LONGEST_HEADER = 1 << 20


def open_format(request: Request, *, name: str | None = None, like: str | None = None) -> Contents:
    files, names = _files_and_names(request.paths)
    root = request.paths[0] if len(request.paths) == 1 and files != [*request.paths] else None
    stems = [
        os.path.splitext(os.path.relpath(path, root) if root else os.path.basename(path))[0]
        for path in files
    ]
    families = [stem if stem in names else SHARD_NUMBER.sub("", stem) for stem in stems]
    sizes = Counter(families)
    found: dict[str, list[Entry]] = {}
    for path, stem, family in zip(files, stems, families, strict=True):
        label = name or (family if sizes[family] > 1 else stem)
        label += "data" if label.endswith("/") or not label else ""
        with reading(path, "npy"):
            for key, entry in _entries(path, label, alone=len(sizes) == 1 and not name).items():
                found.setdefault(key, []).append(entry)
    entries = {key: _join(parts) for key, parts in found.items()}
    if len(entries) == 1 and isinstance(reason := next(iter(entries.values())), str):
        raise FormatError(reason)
    return arrange(request, files, entries, like=like, names=names)


def _files_and_names(paths: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """An export notes the true names of the files that would be misread or passed over."""
    note = os.path.join(paths[0], NOTE_FILE)
    if len(paths) > 1 or not os.path.isfile(note):
        return files_of(paths, "npy"), {}
    files = walk_files(paths[0], lambda name: name.startswith("."))
    with open(note, "rb") as file:
        return [path for path in files if path.endswith(".npy")], load_note(file.read())["paths"]


def _join(parts: list[Entry]) -> Entry:
    arrays = [part for part in parts if isinstance(part, Stored)]
    if len(arrays) < len(parts):
        return next(part for part in parts if isinstance(part, str))
    return arrays[0] if len(arrays) == 1 else Joined(arrays)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], DType, str]:
    """The shape, dtype and order. Leaves `file` at the first byte of the data."""
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"it has the unknown version {version}")
    read: Any = (
        npy_format.read_array_header_1_0 if version[0] == 1 else npy_format.read_array_header_2_0
    )
    shape, fortran, dtype = read(file, max_header_size=_LONGEST_HEADER)
    if version[0] == 3:  # as 2, but with the names of a record's fields in UTF-8
        dtype.names = [part.encode("latin-1").decode() for part in dtype.names]
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape is {shape}")
    return shape, dtype, "F" if fortran else "C"


def check_size(shape: tuple[int, ...], dtype: DType, available: int) -> None:
    expected = prod(shape) * dtype.itemsize
    if available != expected:
        raise ValueError(f"the shape {shape} takes {expected} bytes, but there are {available}")


def _entries(path: str, name: str, *, alone: bool) -> dict[str, Entry]:
    with open(path, "rb") as file:
        shape, dtype, order = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        return {name: no_form(name, path, PICKLED)}
    check_size(shape, dtype, os.path.getsize(path) - offset)
    layout = Layout(Handle(path, map_file), offset, shape, dtype, order)
    return dense_entries(Mapped, "" if alone and dtype.names else name, path, layout, shape, dtype)
