"""NumPy's files: one .npy, a folder with one for each tensor, or an .npz."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from tensorwell._core.values.columns import null_rows
from tensorwell._core.values.dtypes import Array, DType
from tensorwell._export.job import Job, cannot_hold, tables_of
from tensorwell._sources.files.common.source import STREAM_BYTES, FileSource, stream_rows
from tensorwell.errors import SchemaError


def write_npy(job: Job, path: Path) -> None:
    tables = list(_tables(job))
    names = [prefix + name for prefix, table in tables for name in table.schema]
    single = job.target.suffix.lower() == ".npy" and not job.target.is_dir()
    if single and len(names) != 1:
        raise SchemaError(
            f"A .npy file holds one array, but there are {len(names)} "
            f"({', '.join(map(repr, names[:8]))}); choose one with fields=, or export to .npz, or "
            "to a folder with format='npy'."
        )
    if not single:
        path.mkdir()
    for prefix, table in tables:
        _write_table(
            job, table, {n: path if single else path / f"{prefix}{n}.npy" for n in table.schema}
        )


def write_npz(job: Job, path: Path) -> None:
    # A zip is written a member at a time, but a dataset's maps must run once for all fields.
    folder = path.with_name("members")
    with zipfile.ZipFile(path, "w") as archive:
        for prefix, table in _tables(job):
            files = {name: folder / f"{index}.npy" for index, name in enumerate(table.schema)}
            _write_table(job, table, files)
            for name, file in files.items():
                archive.write(file, f"{prefix}{name}.npy")
                file.unlink()


def _tables(job: Job) -> Iterator[tuple[str, FileSource]]:
    for place, source in job.contents.items():
        for table in tables_of(source):
            yield f"{place}/" if place else "", table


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
