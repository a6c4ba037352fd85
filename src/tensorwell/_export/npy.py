"""NumPy's files: one .npy, a folder with one for each tensor, or an .npz."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from tensorwell._core.values.columns import null_rows
from tensorwell._core.values.dtypes import Array, DType
from tensorwell._export.job import Job, cannot_hold, tables_of
from tensorwell._export.names import IN_ARCHIVE, IN_FOLDER, Paths
from tensorwell._sources.files.access.paths import is_hidden
from tensorwell._sources.files.common.notes import NOTE, NOTE_FILE, dump_note
from tensorwell._sources.files.common.source import STREAM_BYTES, FileSource, stream_rows
from tensorwell._sources.files.formats.npy import SHARD_NUMBER
from tensorwell.errors import SchemaError


def write_npy(job: Job, path: Path) -> None:
    tables = list(_tables(job))
    names = [f"{place}/{name}" if place else name for place, t in tables for name in t.schema]
    if job.target.suffix.lower() == ".npy" and not job.target.is_dir():
        if len(names) != 1:
            raise SchemaError(
                f"A .npy file holds one array, but there are {len(names)} "
                f"({', '.join(map(repr, names[:8]))}); choose one with fields=, or export to .npz, "
                "or to a folder with format='npy'."
            )
        for _, table in tables:
            _write_table(job, table, dict.fromkeys(table.schema, path))
        return
    path.mkdir()
    paths, stems = Paths(IN_FOLDER, path.parent), list[str]()
    for place, table in tables:
        own = {name: paths.tensor(place, name, ".npy") for name in table.schema}
        _write_table(job, table, {name: path / f"{stem}.npy" for name, stem in own.items()})
        stems += own.values()
    shards = Counter(SHARD_NUMBER.sub("", stem) for stem in stems)
    hidden = any(map(is_hidden, "/".join(stems).split("/")))
    if paths.respelled or hidden or max(shards.values(), default=0) > 1:
        (path / NOTE_FILE).write_text(dump_note({"paths": {s: paths.true_steps[s] for s in stems}}))


def write_npz(job: Job, path: Path) -> None:
    # A zip is written a member at a time, but a dataset's maps must run once for all fields.
    folder, paths = path.with_name("members"), Paths(IN_ARCHIVE)
    with zipfile.ZipFile(path, "w") as archive:
        for place, table in _tables(job):
            files = {name: folder / f"{index}.npy" for index, name in enumerate(table.schema)}
            _write_table(job, table, files)
            for name, file in files.items():
                stem = paths.tensor(place, name, ".npy")
                archive.write(file, f"{stem}.npy")
                if (steps := paths.true_steps[stem]) != stem.split("/"):
                    archive.filelist[-1].comment = dump_note({NOTE: steps}).encode()
                file.unlink()


def _tables(job: Job) -> Iterator[tuple[str, FileSource]]:
    for place, source in job.contents.items():
        for table in tables_of(source):
            yield place, table


def _write_table(job: Job, table: FileSource, paths: dict[str, Path]) -> None:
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
            if table.schema[name].nullable and null_rows(column).any():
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
