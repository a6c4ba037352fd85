"""All that a worker needs to turn a task into batches. It pickles, and holds no state."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorwell._dataset.dataset import draws_key
from tensorwell._dataset.node import Node, ReadRequest
from tensorwell._dataset.structure import FieldKey, Flat, added_keys, clashes
from tensorwell._loader.schedule import Schedule, Task
from tensorwell._loader.settings import Batching, Ordering
from tensorwell._model.columns import Rows, concat_rows, row_count, zero_rows
from tensorwell._model.field import Field
from tensorwell._order.permutation import derive
from tensorwell._order.shuffler import Shuffler
from tensorwell._util.arrays import Ints
from tensorwell.errors import SchemaError

# Still out of range once the dimension has grown, and small enough for 32-bit frameworks.
_NO_POSITION = 2**31 - 1


class Outcome(NamedTuple):
    """A task's batches, one or several to each chunk, up to the one that raised `error`."""

    chunks: list[Flat]
    seconds: float
    error: BaseException | None = None


class Job:
    def __init__(
        self, node: Node, ordering: Ordering, batching: Batching, cache_bytes: int
    ) -> None:
        self.node, self.ordering, self.batching = node, ordering, batching
        order = node.order(Shuffler.seeded(ordering.shuffle, ordering.seed))
        self.schedule = Schedule(order, ordering, batching)
        self._padding = Padding(node, batching.mask) if batching.last == "pad" else None
        self.schema = self._padding.schema if self._padding else node.schema
        self.cache_bytes, self.spare_bytes = cache_bytes, cache_bytes // 4
        # The next buffer's blocks are asked for early only if the cache can hold both buffers.
        both_buffers = 2 * order.reach * node.row_bytes // batching.sharers
        self._reach = order.reach if node.costly and both_buffers <= cache_bytes else 0

    def run(
        self,
        task: Task,
        cancelled: threading.Event | None = None,
        seed: Callable[[bytes], None] | None = None,
    ) -> Outcome:
        """Thread-safe. The batches are the same however steps are grouped into tasks.

        Before the transforms of each batch, `seed` is called with a key that only that batch has.
        """
        began = time.perf_counter()
        chunks: list[Flat] = []
        coming = self._chunks(task, cancelled)
        if seed is not None and not self.node.plain:
            coming = self._seeded(coming, task, seed)
        try:
            for chunk in coming:
                chunks.append(chunk)
                if cancelled is not None and cancelled.is_set():
                    break
        except Exception as error:
            return Outcome(chunks, time.perf_counter() - began, error)
        return Outcome(chunks, time.perf_counter() - began)

    def _seeded(
        self, chunks: Iterator[Flat], task: Task, seed: Callable[[bytes], None]
    ) -> Iterator[Flat]:
        """With a transform, each chunk is one batch, and is made only when it is asked for."""
        epoch, first = task.start
        key = derive(b"", "workers", self.ordering.seed, epoch, self.batching.rank)
        for step in range(task.steps):
            seed(derive(key, first + step * self.schedule.stride))
            yield next(chunks)
        yield from chunks

    def _chunks(self, task: Task, cancelled: threading.Event | None) -> Iterator[Flat]:
        schedule, size, epoch = self.schedule, self.schedule.batch_rows, task.start.epoch
        key = b""
        if self.node.random_maps:
            rank = self.batching.rank if self.batching.local else 0
            key = draws_key(self.ordering.seed, epoch, rank)

        def read(positions: Ints) -> Iterator[Flat]:
            request = ReadRequest(schedule.rows(epoch, positions), positions, key, cancelled)
            return self.node.chunks(request, list(self.node.schema), size)

        positions = schedule.positions(task)
        whole = len(positions) // size * size
        if self._padding is None:
            if len(positions) <= (task.steps - 1) * size:
                positions = np.append(positions, schedule.stand_in(task))
            yield from read(positions)
        else:
            if whole:
                yield from map(self._padding.marked, read(positions[:whole]))
            if whole < task.steps * size:
                # With no row at all, a stand-in shows what form the columns take.
                rest = positions[whole:]
                (batch,) = read(rest if len(rest) else schedule.stand_in(task))
                yield self._padding.padded(batch, len(rest), size)
        if self._reach:
            coming = positions[positions < schedule.total - self._reach] + self._reach
            if len(coming):
                self.node.read_ahead(schedule.rows(epoch, coming), list(self.node.schema))


class Padding:
    def __init__(self, node: Node, mask: str) -> None:
        self._masks = added_keys(node.schema, mask)
        if clashes(node.schema, self._masks):
            raise SchemaError(
                f'last="pad" adds a field named {mask!r}, which the dataset has already; '
                "choose another name with mask=."
            )
        self.schema = {**node.schema, **dict.fromkeys(self._masks, Field("bool"))}
        self._indexes = node.indexes
        self._no_position = max(node.stored_length, _NO_POSITION)

    def marked(self, chunk: Flat) -> Flat:
        """Whole batches, with their mask."""
        count = row_count(next(iter(chunk.values())))
        return chunk | {key: np.ones(count, dtype=bool) for key in self._masks}

    def padded(self, batch: Flat, real: int, size: int) -> Flat:
        """The first `real` rows of `batch`, and zeros up to `size`."""
        filled = {
            key: concat_rows([column[:real], self._filler(key, column, size - real)])
            for key, column in batch.items()
        }
        return filled | {key: np.arange(size) < real for key in self._masks}

    def _filler(self, key: FieldKey, column: Rows, count: int) -> Rows:
        field = self.schema[key]
        if field.ragged and isinstance(column, np.ndarray):  # A map has made this batch dense.
            field = Field(field.dtype, column.shape[1:])
        filler = zero_rows(field, count)
        if key in self._indexes and isinstance(filler, np.ndarray):
            filler[...] = min(self._no_position, np.iinfo(field.dtype).max)
        return filler
