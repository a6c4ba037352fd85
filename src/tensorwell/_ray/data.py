"""A dataset as a source of Ray Data and a workspace as its sink, with batches as its blocks."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Datasink, Datasource, ReadTask, extensions
from ray.data.block import BlockAccessor, BlockMetadata

from tensorwell._api.database import Workspace
from tensorwell._api.ingest.target import tensor_name
from tensorwell._dataset import Dataset
from tensorwell._dataset.node import schema_bytes
from tensorwell._loader.executors.ray import open_on_worker, pack_for_workers
from tensorwell._loader.job import Job
from tensorwell._loader.policy import Memory
from tensorwell._model.columns import build, column_of, concat_rows, zero_rows
from tensorwell._model.field import Field, as_field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.ragged import Ragged
from tensorwell._order.plans import Batching, Cursor, Ordering, Task
from tensorwell._ray.survey import create_missing, dimensions_in_use, pack_destination
from tensorwell._sources.arrow.columns import arrow_columns, arrow_fields
from tensorwell._sources.arrow.writing import arrow_column
from tensorwell._sources.tables.decoded import join_complex, join_sparse
from tensorwell._util.arguments import whole_number
from tensorwell._util.arrays import is_masked
from tensorwell._util.pickling import Parcel
from tensorwell.errors import FormatError, SchemaError, StateError

# Arrow sees only the flat storage of these.
_RAY_TYPES = (
    extensions.ArrowTensorType,
    extensions.ArrowTensorTypeV2,
    extensions.ArrowVariableShapedTensorType,
    extensions.ArrowPythonObjectType,
)
_BLOCK_BYTES = 32 << 20
# Ray counts a task's rows and shapes in 32 bits.
_BLOCK_ROWS = 1 << 20
# A larger recipe is stored once, instead of travelling within every task.
_INLINE_BYTES = 64 << 10


def to_block(batch: Batch, schema: Mapping[str, Field]) -> Any:
    return pa.table({name: _to_arrow(batch[name], field) for name, field in schema.items()})


def _to_arrow(column: Rows, field: Field) -> Any:
    """Arrays of numbers become Ray's tensors; all else is as in an export to Parquet."""
    numbers = field.dtype.kind in "biuf" or field.type_name == "bfloat16"
    if field.sparse or not (numbers and field.shape) or 0 in field.shape:
        return arrow_column(column, field, None)
    dtype = np.dtype(np.float32) if field.type_name == "bfloat16" else field.dtype
    if field.ragged:
        return _ragged_tensors(column_of(column).as_ragged(), dtype)
    if field.nullable:
        return arrow_column(column, field, None)
    return extensions.ArrowTensorArray.from_numpy(column.astype(dtype, copy=False))


def _ragged_tensors(rows: Ragged, dtype: Any) -> Any:
    """Ray's own constructor loops over rows, and picks the type by the shapes that it meets."""
    # Arrow takes a mask for nulls.
    values, rank = pa.array(rows.values.astype(dtype, copy=False)), rows.shapes.shape[1]
    kind = extensions.ArrowVariableShapedTensorType(values.type, rank)
    edges = np.arange(len(rows) + 1, dtype=np.int32) * rank
    members = (
        pa.LargeListArray.from_arrays(rows.offsets, values),
        pa.ListArray.from_arrays(edges, rows.shapes.reshape(-1)),
    )
    nulls = column_of(rows).null_rows()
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
            batch[name] = build(list(cells), target) if cells.dtype.kind == "O" else cells
        elif target is not None and pa.types.is_null(kind):
            batch[name] = build([None] * len(part), target)
        else:
            fields, unreadable, _ = arrow_fields(part)
            if unreadable:
                raise FormatError(
                    f"{next(iter(unreadable.values()))} On Ray, drop_columns leaves it out."
                )
            columns = arrow_columns(part, fields)
            batch |= columns if target is None else _as_target(name, columns, target)
    return {name: build(column) for name, column in batch.items()}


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


class TensorwellDatasource(Datasource):  # type: ignore[misc]
    """Tasks are runs of whole batches, so values do not depend on how many tasks there are."""

    def __init__(self, dataset: Dataset, batch_size: int) -> None:
        super().__init__()
        if not isinstance(dataset, Dataset):
            raise SchemaError(
                f"tensorwell.ray.dataset needs a dataset, not a {type(dataset).__name__}; wrap it "
                "in tw.dataset."
            )
        node = dataset._node
        if not all(isinstance(key, str) for key in node.schema):
            raise SchemaError(
                "The dataset's batches are tuples or are nested, but Ray Data needs named columns; "
                "map it to a dict of arrays first."
            )
        self._batch_size = whole_number(batch_size, "batch_size", least=1)
        batching = Batching.checked(batch_size, "keep", "", rank=0, world_size=1, local=False)
        job = Job(node, Ordering(False, 0, None), batching, Memory.of(0))
        self._rows, self._row_bytes = job.plan.total, schema_bytes(node.schema)
        # From one row, as Ray gives no tensor type to an array with none.
        blank = {name: zero_rows(field, 1) for name, field in node.schema.items()}
        self._empty = to_block(blank, node.schema).slice(0, 0)
        parcel = pack_for_workers(job, "The dataset")
        self._job = parcel if parcel.nbytes <= _INLINE_BYTES else ray.put(parcel)

    def estimate_inmemory_data_size(self) -> int:
        return self._rows * self._row_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        size, empty = self._batch_size, self._empty
        batches = -(-self._rows // size)
        count = max(1, min(parallelism, batches))
        edges = [min(batches * part // count * size, self._rows) for part in range(count + 1)]
        block_rows = max(1, min(_BLOCK_BYTES // self._row_bytes, _BLOCK_ROWS) // size) * size
        return [
            ReadTask(
                _named(partial(_read, self._job, range(start, stop, block_rows)))
                if self._rows
                else lambda: [empty],
                BlockMetadata(
                    num_rows=stop - start,
                    size_bytes=(stop - start) * self._row_bytes,
                    input_files=None,
                    exec_stats=None,
                ),
                schema=empty.schema,
                per_task_row_limit=per_task_row_limit,
            )
            for start, stop in pairwise(edges)
        ]


def _named(read: Any) -> Any:
    """Ray's messages about a read function use its name, which a `partial` lacks."""
    read.__name__ = "read"
    return read


def _read(shipped: Any, starts: range) -> Iterator[Any]:
    job: Job = open_on_worker(shipped if isinstance(shipped, Parcel) else ray.get(shipped))
    for start in starts:
        steps = -(-min(starts.step, starts.stop - start) // job.plan.batch_rows)
        chunks, _, error, _ = job.run(Task(Cursor(0, start), steps))
        if error is not None:
            raise error
        parts = {name: [chunk.columns[name] for chunk in chunks] for name in job.schema}
        yield to_block({name: concat_rows(part) for name, part in parts.items()}, job.schema)


def _key_of(task: Any) -> str:
    """An append key that the attempts at one write task share, and no other task has."""
    # Ray's own file sinks name their files by this id, which is new for each write.
    write = getattr(task, "kwargs", {}).get("write_uuid")
    if write is None:
        raise StateError(
            "This release of Ray gives its write tasks no id, so a retry could add its rows "
            "twice; write files, and give them to tensorwell.ray.ingest."
        )
    context = DataContext.get_current()
    renumbers = getattr(context, "enable_ray_data_reconstruction", False)
    if renumbers and not context.execution_options.preserve_order:
        raise StateError(
            "Under disable_job_level_lineage_reconstruction, Ray Data runs a lost write task again "
            "as a new one, which would add its rows twice; turn that off, or set "
            "DataContext.get_current().execution_options.preserve_order = True."
        )
    return f"ray/{write}/{task.task_idx}"


class TensorwellDatasink(Datasink):  # type: ignore[misc]
    def __init__(
        self, workspace: Workspace, dim: str, schema: Mapping[str, Any] | None, widen: bool
    ) -> None:
        self._destination = pack_destination(workspace, dim, "tensorwell.ray.sink")
        self._dim, self._widen = dim, bool(widen)
        if schema is None:
            return
        if not isinstance(schema, Mapping) or not all(isinstance(name, str) for name in schema):
            raise SchemaError(f"schema is {schema!r:.80}; give a dict from names to tw.Fields.")
        create_missing(workspace, dim, {name: as_field(f, name) for name, f in schema.items()})

    def write(self, blocks: Iterable[Any], ctx: Any) -> None:
        workspace: Workspace = open_on_worker(self._destination)
        key = _key_of(ctx)
        # A conflict needs the blocks again; Ray holds on to them until the task ends anyway.
        filled = [block for block in blocks if BlockAccessor.for_block(block).num_rows()]

        def append() -> None:
            # The first block's key stands for all, as a retry may cut the rows into other blocks.
            # It need not lie on `dim`, whose default gives way to that of the existing tensors.
            dims = dimensions_in_use(workspace)
            if any(workspace.appended(dim, key) is not None for dim in dims):
                return
            for number, block in enumerate(filled):
                targets = {name: tensor.field for name, tensor in workspace.tensors.items()}
                batch = from_block(block, targets)
                workspace.ingest(batch, self._dim, key=None if number else key, widen=self._widen)

        try:
            workspace.database.transact(append)
        except SchemaError as error:
            error.add_note(
                "A tensor that the sink creates takes its form from the first rows to arrive. To "
                "allow nulls, other shapes or a wider dtype, give the sink schema={name: tw.Field}."
            )
            raise
