"""Batches as the Arrow tables that are Ray Data's blocks, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import extensions
from ray.data.block import BlockAccessor

from tensorwell._core.values.coerce import as_ragged, stack_rows, to_column
from tensorwell._core.values.columns import Batch, Column, is_masked, null_rows
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged
from tensorwell._db.ingest.tensors import tensor_name
from tensorwell._export.parquet import arrow_column
from tensorwell._sources.arrow.columns import arrow_columns, arrow_fields
from tensorwell._sources.files.tables.decoded import join_complex, join_sparse
from tensorwell.errors import FormatError

# Arrow sees only the flat storage of these.
_RAY_TYPES = (
    extensions.ArrowTensorType,
    extensions.ArrowTensorTypeV2,
    extensions.ArrowVariableShapedTensorType,
    extensions.ArrowPythonObjectType,
)


def to_block(batch: Batch, schema: Mapping[str, Field]) -> Any:
    return pa.table({name: _to_arrow(batch[name], field) for name, field in schema.items()})


def _to_arrow(column: Column, field: Field) -> Any:
    """Arrays of numbers become Ray's tensors; all else is as in an export to Parquet."""
    numbers = field.dtype.kind in "biuf" or field.type_name == "bfloat16"
    if field.sparse or not (numbers and field.shape) or 0 in field.shape:
        return arrow_column(column, field, None)
    dtype = np.dtype(np.float32) if field.type_name == "bfloat16" else field.dtype
    if field.ragged:
        return _ragged_tensors(as_ragged(column), dtype)
    if field.nullable:
        return arrow_column(column, field, None)
    return extensions.ArrowTensorArray.from_numpy(column.astype(dtype, copy=False))


def _ragged_tensors(rows: Ragged, dtype: Any) -> Any:
    """Ray's own constructor loops over rows, and picks the type by the shapes that it meets."""
    values, rank = pa.array(rows.values.astype(dtype, copy=False)), rows.shapes.shape[1]
    kind = extensions.ArrowVariableShapedTensorType(values.type, rank)
    edges = np.arange(len(rows) + 1, dtype=np.int32) * rank
    members = (
        pa.LargeListArray.from_arrays(rows.offsets, values),
        pa.ListArray.from_arrays(edges, rows.shapes.reshape(-1)),
    )
    nulls = null_rows(rows)
    storage = pa.StructArray.from_arrays(
        members, fields=list(kind.storage_type), mask=pa.array(nulls) if nulls.any() else None
    )
    return kind.wrap_array(storage)


def from_block(block: Any, targets: Mapping[str, Field]) -> Batch:
    """The block's columns, in the forms of `targets`, the fields of the tensors that exist."""
    table = BlockAccessor.for_block(block).to_arrow()
    batch: Batch = {}
    for name in table.column_names:
        part, target = table.select([name]), targets.get(tensor_name(name))
        kind = part.schema.types[0]
        if isinstance(kind, _RAY_TYPES):
            cells = BlockAccessor.for_block(part).to_numpy(name)
            batch[name] = stack_rows(list(cells), target) if cells.dtype.kind == "O" else cells
        elif target is not None and pa.types.is_null(kind):
            batch[name] = stack_rows([None] * len(part), target)
        else:
            fields, unreadable = arrow_fields(part)
            if unreadable:
                reason = next(iter(unreadable.values())).partition("; leave it out")[0]
                raise FormatError(f"{reason}; leave it out with drop_columns, or convert it.")
            columns = arrow_columns(part, fields)
            batch |= columns if target is None else _as_target(name, columns, target)
    return {name: to_column(column) for name, column in batch.items()}


def _as_target(name: str, columns: Batch, target: Field) -> Batch:
    """Undoes what `_to_arrow` does to the kinds that Arrow lacks."""
    values = f"{name}.values" if target.sparse else name
    parts = [f"{values}.real", f"{values}.imag"] if target.dtype.kind == "c" else [values]
    parts = [f"{name}.indices", *parts] if target.sparse else parts
    if set(parts) != set(columns):
        return columns
    members = [columns[part] for part in parts]
    # Each keeps the dtype that it came in, so that the database is what refuses a lossy cast.
    if target.sparse or target.dtype.kind == "c":
        dtype = members[-1].dtype
        dtype = np.result_type(dtype, np.complex64) if target.dtype.kind == "c" else dtype
        join = join_sparse if target.sparse else join_complex
        return {name: join(Field(dtype, target.shape, sparse=target.sparse), *members)}
    (column,) = members
    if column.dtype.kind in "mM" and is_masked(column) and not target.nullable:
        return {name: column.filled(np.array("NaT", column.dtype))}
    return columns
