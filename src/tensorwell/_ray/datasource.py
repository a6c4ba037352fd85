"""A dataset as a source of Ray Data."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from tensorwell._core.support.arguments import whole_number
from tensorwell._core.values.columns import concat_rows, zero_rows
from tensorwell._dataset import Dataset
from tensorwell._dataset.node import schema_bytes
from tensorwell._loader.executors.ray.transport import Parcel, open_on_worker, pack_for_workers
from tensorwell._loader.job import Job
from tensorwell._loader.schedule import Cursor, Task
from tensorwell._loader.settings import Batching, Ordering
from tensorwell._ray.blocks import to_block
from tensorwell.errors import SchemaError

_BLOCK_BYTES = 32 << 20
# Ray counts a task's rows and shapes in 32 bits.
_BLOCK_ROWS = 1 << 20
# A larger recipe is stored once, instead of travelling within every task.
_INLINE_BYTES = 64 << 10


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
        job = Job(node, Ordering(False, 0, None), batching, cache_bytes=0)
        self._rows, self._row_bytes = job.schedule.total, schema_bytes(node.schema)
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
        steps = -(-min(starts.step, starts.stop - start) // job.schedule.batch_rows)
        chunks, _, error = job.run(Task(Cursor(0, start), steps))
        if error is not None:
            raise error
        parts = {name: [chunk[name] for chunk in chunks] for name in job.schema}
        yield to_block({name: concat_rows(part) for name, part in parts.items()}, job.schema)
