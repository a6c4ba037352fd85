"""NumPy's .npy: one file, numbered shards, or a folder with one file for each field."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from tensorwell._model.columns import column_of
from tensorwell._model.labels import CLASSES
from tensorwell._sources.arrays.dense import FileArray, Mapped, dense_entries
from tensorwell._sources.arrays.derived import Joined
from tensorwell._sources.arrays.stored import PICKLED, ArrayEntry, StoredArray, no_form
from tensorwell._sources.arrays.workspaces import arrange
from tensorwell._sources.base import (
    STREAM_BYTES,
    Contents,
    FileSource,
    OpenRequest,
    stream_rows,
    tables_of,
)
from tensorwell._sources.files import (
    OpenFile,
    ending_of,
    is_hidden,
    is_url,
    map_file,
    reading,
    walk_files,
)
from tensorwell._sources.folders import files_of
from tensorwell._sources.locations import Files
from tensorwell._sources.notes import NOTE_FILE, dump_note, load_note
from tensorwell._sources.writing import IN_FOLDER, Export, Paths, cannot_hold
from tensorwell._util.arrays import Array, DType
from tensorwell.errors import FormatError, SchemaError

SHARD_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+)?$")
_LONGEST_HEADER = 1 << 20


def open_format(
    request: OpenRequest, *, name: str | None = None, like: str | None = None
) -> Contents:
    files, names = _files_and_names(request)
    root = request.paths[0] if len(request.paths) == 1 and files != [*request.paths] else None
    stems = [
        os.path.splitext(os.path.relpath(path, root) if root else os.path.basename(path))[0]
        for path in files
    ]
    families = [stem if stem in names else SHARD_NUMBER.sub("", stem) for stem in stems]
    sizes = Counter(families)
    found: dict[str, list[ArrayEntry]] = {}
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


def _files_and_names(request: OpenRequest) -> tuple[list[str], dict[str, list[str]]]:
    """An export notes the true names of the files that would be misread or passed over."""
    paths = request.paths
    note = os.path.join(paths[0], NOTE_FILE)
    if len(paths) > 1 or not os.path.isfile(note):
        return files_of(request, "npy"), {}
    files = walk_files(paths[0], lambda name: name.startswith("."))
    with open(note, "rb") as file:
        return [
            path
            for path in files
            if path.endswith(".npy") and "/." not in path.removeprefix(paths[0])
        ], load_note(file.read())["paths"]


def files_apart(store: Files, folder: str, files: Sequence[str]) -> dict[str, str] | None:
    if len(set(map(_family, files))) != 1:
        return None
    return {path: os.path.dirname(path.removeprefix(folder).lstrip("/")) for path in files}


def options_alone(path: str) -> dict[str, Any]:
    """Alone, x_1.npy would be the field "x_1". Records keep the names of their members."""
    if is_url(path) or not os.path.isfile(path):
        return {"name": _family(path)} if ending_of(path) == "npy" else {}
    with reading(path, "npy"), open(path, "rb") as file:
        return {} if read_header(file)[1].names else {"name": _family(path)}


def _family(path: str) -> str:
    return SHARD_NUMBER.sub("", os.path.splitext(os.path.basename(path))[0]) or "data"


def _join(parts: list[ArrayEntry]) -> ArrayEntry:
    arrays = [part for part in parts if isinstance(part, StoredArray)]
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


def _entries(path: str, name: str, *, alone: bool) -> dict[str, ArrayEntry]:
    with open(path, "rb") as file:
        shape, dtype, order = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        return {name: no_form(name, path, PICKLED)}
    check_size(shape, dtype, os.path.getsize(path) - offset)
    layout = FileArray(OpenFile(path, map_file), offset, shape, dtype, order)
    return dense_entries(Mapped, "" if alone and dtype.names else name, path, layout, shape, dtype)


def write(job: Export, path: Path) -> None:
    tables = list(every_table(job))
    names = [f"{place}/{name}" if place else name for place, t in tables for name in t.schema]
    if job.target.suffix.lower() == ".npy" and not job.target.is_dir():
        if len(names) != 1:
            raise SchemaError(
                f"A .npy file holds one array, but there are {len(names)} "
                f"({', '.join(map(repr, names[:8]))}); choose one with fields=, or export to .npz, "
                "or to a folder with format='npy'."
            )
        for _, table in tables:
            write_arrays(job, table, dict.fromkeys(table.schema, path))
        return
    path.mkdir()
    paths, stems = Paths(IN_FOLDER, path.parent), list[str]()
    for place, table in tables:
        own = {name: paths.tensor(place, name, ".npy") for name in table.schema}
        write_arrays(job, table, {name: path / f"{stem}.npy" for name, stem in own.items()})
        stems += own.values()
    shards = Counter(SHARD_NUMBER.sub("", stem) for stem in stems)
    hidden = any(map(is_hidden, "/".join(stems).split("/")))
    if paths.respelled or hidden or max(shards.values(), default=0) > 1:
        (path / NOTE_FILE).write_text(dump_note({"paths": {s: paths.true_steps[s] for s in stems}}))


def every_table(job: Export) -> Iterator[tuple[str, FileSource]]:
    for place, source in job.contents.items():
        if named := [name for name, own in source.labels.items() if CLASSES in own.attrs]:
            warnings.warn(
                f"{job.target.name!r} leaves out the class names of {named[0]!r}, which NumPy's "
                "files cannot hold. Export to Parquet, HDF5 or Zarr to keep them.",
                stacklevel=4,
            )
        for table in tables_of(source):
            yield place, table


def write_arrays(job: Export, table: FileSource, paths: dict[str, Path]) -> None:
    dtypes = {name: _dtype(table, name) for name in paths}
    places: dict[str, tuple[int, tuple[int, ...]]] = {}
    for name, path in paths.items():
        shape = [size or 0 for size in table.schema[name].shape]
        shape.insert(table.row_axes.get(name, 0), len(table))
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            header = {"descr": dtypes[name].str, "fortran_order": False}
            npy_format.write_array_header_1_0(
                file, header | {"shape": () if table.scalar else tuple(shape)}
            )
            places[name] = file.tell(), tuple(shape)
    done = 0
    for batch in job.batches(table):
        for name, column in batch.items():
            if table.schema[name].nullable and column_of(column).has_null():
                raise cannot_hold(".npy", name, "has nulls", "replace them with fill_nulls, ")
            axis = table.row_axes.get(name, 0)
            with open(paths[name], "r+b") as file:
                _write_rows(file, *places[name], axis, done, np.asarray(column), dtypes[name])
        done += len(column)


def _write_rows(
    file: IO[bytes],
    offset: int,
    shape: tuple[int, ...],
    axis: int,
    first: int,
    rows: Array,
    dtype: DType,
) -> None:
    """Rows along `axis` lie in one run for each position on the axes before it."""
    step = max(1, STREAM_BYTES // max(1, rows[:1].size * dtype.itemsize))
    for start in range(0, len(rows) if rows.size else 0, step):
        piece = np.moveaxis(rows[start : start + step], 0, axis).astype(
            dtype, order="C", copy=False
        )
        runs = piece.reshape(int(np.prod(shape[:axis])), -1)
        row_bytes = runs[0].nbytes // piece.shape[axis]
        for index, run in enumerate(runs):
            file.seek(offset + (index * shape[axis] + first + start) * row_bytes)
            file.write(run.view(np.uint8).data)


def _dtype(table: FileSource, name: str) -> DType:
    field = table.schema[name]
    if field.ragged or field.sparse:
        raise cannot_hold(".npy", name, "is ragged" if field.ragged else "is sparse")
    if field.dtype.kind != "O":
        return np.dtype(np.float32) if field.type_name == "bfloat16" else field.dtype
    longest, nul = 1, b"\0" if field.type_name == "bytes" else "\0"
    for batch in stream_rows(table, [name]):
        for cell in filter(None, batch[name].flat):
            longest = max(longest, len(cell))
            if cell.endswith(nul):
                raise cannot_hold(".npy", name, "has a value that ends in a zero byte")
    return np.dtype(f"{'S' if field.type_name == 'bytes' else 'U'}{longest}")
