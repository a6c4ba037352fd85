"""Parquet: a file for one workspace, and a folder of files for several."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tensorwell._core.support.extras import require
from tensorwell._core.values.coerce import as_ragged
from tensorwell._core.values.columns import Column, null_rows, zero_rows
from tensorwell._core.values.dtypes import Array, DType
from tensorwell._core.values.field import Field
from tensorwell._core.values.ranges import offsets_of
from tensorwell._export.job import Job, chosen_compression, dims_of, tables_of
from tensorwell._export.names import IN_PARQUET_FOLDER, Paths
from tensorwell._sources.arrow.columns import arrow_fields
from tensorwell._sources.arrow.types import arrow_leaves, pyarrow
from tensorwell._sources.files.common.notes import NOTE, dump_note
from tensorwell._sources.files.common.source import FileSource
from tensorwell.errors import SchemaError

# Row groups that a block shuffle can hold many of. The writer needs ten times a column's size.
_GROUP_BYTES, _COLUMN_BYTES = 24 << 20, 8 << 20
_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli")
# Parquet has days, and three units below the second. Times in any other take the nearest that fits.
_UNITS = {"ms": "ms", "us": "us", "ns": "ns", "ps": None, "fs": None, "as": None}


def write_parquet(job: Job, path: Path, *, compression: str | None = "zstd") -> None:
    compression = chosen_compression(compression, _CODECS) or "none"
    tables = job.with_rows()
    others = [(p, table) for p, source in job.contents.items() for table in tables_of(source)[1:]]
    left_out = [f"{place}/{name}".lstrip("/") for place, table in others for name in table.schema]
    job.note_left_out(left_out, "a table has only one row dimension")
    if len(tables) == 1:
        (table,) = tables.values()
        _write_table(job, table, path, compression, {})
        return
    paths = Paths(IN_PARQUET_FOLDER, path.parent)
    for place, table in tables.items():
        file = path / f"{paths.tensor(place, 'part-0', '.parquet')}.parquet"
        file.parent.mkdir(parents=True, exist_ok=True)
        _write_table(job, table, file, compression, {"workspace": place})


def _write_table(
    job: Job, table: FileSource, path: Path, compression: str, note: dict[str, Any]
) -> None:
    pa, parquet = pyarrow(), require("pyarrow.parquet", "parquet", "Writing Parquet")
    fields = {
        name: Field("bytes", nullable=field.nullable) if name in table.images else field
        for name, field in table.schema.items()
    }
    zones = {name: table.field_attrs.get(name, {}).get("timezone") for name in fields}
    types = {name: arrow_column(zero_rows(f, 0), f, zones[name]).type for name, f in fields.items()}
    leaves = Counter(".".join(leaf.path) for leaf in arrow_leaves(pa.schema(types)))
    if twice := [name for name, count in leaves.items() if count > 1]:
        raise SchemaError(
            f"In Parquet, {twice[0]!r} would name both a tensor and a part of another; rename it, "
            "or export to Zarr."
        )
    row_dim = table.row_dim or "rows"
    note = note | {"rows": row_dim, "attrs": table.attrs, "fields": {}}
    for name, field in table.schema.items():
        stored = next(iter(arrow_fields(pa.schema([(name, types[name])]))[0].values()))
        note["fields"][name] = {
            "dtype": field.type_name,
            "stored": stored.type_name,
            "shape": field.shape,
            "sparse": field.sparse,
            "nullable": field.nullable,
            "codec": table.images.get(name),
            "dims": dims_of(table, name, row_dim),
            "attrs": table.field_attrs.get(name, {}),
        }
    schema = pa.schema(types, metadata={NOTE: dump_note(note)})
    texts = [
        name for name, field in fields.items() if field.type_name == "string" and not field.shape
    ]
    options = {"compression": compression, "use_dictionary": texts, "write_page_checksum": True}
    with parquet.ParquetWriter(path, schema, **options) as writer:
        for batch in job.batches(table, encoded=True):
            arrays = [
                arrow_column(batch[name], field, zones[name]) for name, field in fields.items()
            ]
            rows, sizes = len(arrays[0]), [array.nbytes for array in arrays]
            groups = 1 + max(sum(sizes) // _GROUP_BYTES, max(sizes) // _COLUMN_BYTES)
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema), -(-rows // groups))


def arrow_column(column: Column, field: Field, zone: str | None) -> Any:
    pa = pyarrow()
    if field.sparse:
        parts = column.indices.astype(np.int64), column.data
        offsets = column.indptr.astype(np.int64)
        lists = [
            pa.LargeListArray.from_arrays(offsets, _values(part, part.dtype)) for part in parts
        ]
        return pa.StructArray.from_arrays(lists, ["indices", "values"])
    if isinstance(column, list):
        column = np.fromiter(column, object, len(column))
    nulls = null_rows(column) if field.nullable else None
    if not field.shape:
        return _values(np.asarray(column), field.dtype, nulls, zone)
    if field.ragged or 0 in field.shape:
        rows = as_ragged(column)
        array, shapes = _values(rows.values, field.dtype, None, zone), rows.shapes
    else:
        array = _values(np.asarray(column).reshape(-1), field.dtype, None, zone)
    for axis, size in reversed(list(enumerate(field.shape))):
        mask = pa.array(nulls) if nulls is not None and nulls.any() and not axis else None
        # A null row of a ragged tensor has no values, which a list of fixed size would need.
        if not (field.ragged or 0 in field.shape) or (size and None in field.shape[:axis]):
            array = pa.FixedSizeListArray.from_arrays(array, size, mask=mask)
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            array = pa.LargeListArray.from_arrays(offsets_of(lengths), array, mask=mask)
    return array


def _values(cells: Array, dtype: DType, nulls: Array | None = None, zone: str | None = None) -> Any:
    pa, field = pyarrow(), Field(dtype)
    if dtype.kind == "O":
        return pa.array(
            cells, pa.large_binary() if field.type_name == "bytes" else pa.large_string()
        )
    if dtype.kind == "c":
        parts = [pa.array(np.ascontiguousarray(part)) for part in (cells.real, cells.imag)]
        return pa.StructArray.from_arrays(
            parts, ["real", "imag"], mask=None if nulls is None else pa.array(nulls)
        )
    if dtype.kind in "mM":
        return _times(cells, np.isnat(cells) if nulls is None else nulls | np.isnat(cells), zone)
    return pa.array(
        cells.astype(np.float32) if field.type_name == "bfloat16" else cells, mask=nulls
    )


def _times(cells: Array, nulls: Array, zone: str | None) -> Any:
    pa, kind, (unit, _) = pyarrow(), cells.dtype.kind, np.datetime_data(cells.dtype)
    if kind == "M" and unit in ("Y", "M", "W", "D"):
        days = np.where(nulls, 0, cells.astype("M8[D]").view(np.int64))
        return pa.array(days, mask=nulls).cast(pa.int32()).cast(pa.date32())
    stored = None if unit in ("Y", "M") else _UNITS.get(unit, "ms")
    if stored is None:
        return pa.array(cells.view(np.int64), mask=nulls)
    counts = cells.astype(f"{kind}8[{stored}]").view(np.int64)
    return pa.array(counts, mask=nulls).cast(
        pa.timestamp(stored, zone) if kind == "M" else pa.duration(stored)
    )
