"""All that a worker needs to turn a task into batches. It pickles, and holds no state."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorwell._dataset.dataset import draws_key
from tensorwell._dataset.node import Node, ReadRequest
from tensorwell._dataset.structure import FieldKey, Flat, added_keys, clashes
from tensorwell._loader.policy import Memory, ReadAhead
from tensorwell._model.columns import column_of
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Cuts, Rows
from tensorwell._order.permutation import derive
from tensorwell._order.plans import Batching, BatchPlan, Ordering, Task
from tensorwell._order.shuffler import Shuffler
from tensorwell._util.arrays import Ints
from tensorwell.errors import SchemaError

# Still out of range once the dimension has grown, and small enough for 32-bit frameworks.
_NO_POSITION = 2**31 - 1


class Chunk(NamedTuple):
    """The fields of one or several batches."""

    columns: Flat
    cuts: Cuts


class Outcome(NamedTuple):
    """A task's batches, one or several to each chunk, up to the one that raised `error`."""

    chunks: list[Chunk]
    seconds: float
    error: BaseException | None = None


class Job:
    def __init__(self, node: Node, ordering: Ordering, batching: Batching, memory: Memory) -> None:
        self.node, self.ordering, self.batching = node, ordering, batching
        order = node.order(Shuffler.seeded(ordering.shuffle, ordering.seed))
        self.plan = BatchPlan(order, ordering, batching)
        self._padding = Padding(node, batching.mask) if batching.last == "pad" else None
        self.schema = self._padding.schema if self._padding else node.schema
        self.memory = memory
        self._read_ahead = ReadAhead(node, self.plan, batching.sharers, memory.cache)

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
        chunks: list[Chunk] = []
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
        self, chunks: Iterator[Chunk], task: Task, seed: Callable[[bytes], None]
    ) -> Iterator[Chunk]:
        """With a transform, each chunk is one batch, and is made only when it is asked for."""
        key = derive(b"", "workers", self.ordering.seed, task.start.epoch, self.batching.rank)
        for step in range(task.steps):
            seed(derive(key, self.plan.after(task.start, step).position))
            yield next(chunks)
        yield from chunks

    def _chunks(self, task: Task, cancelled: threading.Event | None) -> Iterator[Chunk]:
        plan, node, epoch, key = self.plan, self.node, task.start.epoch, b""
        if node.random_maps:
            rank = self.batching.rank if self.batching.local else 0
            key = draws_key(self.ordering.seed, epoch, rank)

        def read(positions: Ints, cuts: Cuts) -> Iterator[Chunk]:
            request = ReadRequest(plan.rows(epoch, positions), positions, key, cancelled)
            self._read_ahead.before(request.rows, task.steps)
            # Only plain reads put several batches in a chunk.
            own = cuts if node.plain else len(positions)
            return (
                Chunk(columns, own) for columns in node.chunks(request, list(node.schema), cuts)
            )

        positions, cuts = plan.positions(task), plan.cuts(task)
        if not isinstance(cuts, int):
            yield from read(positions, cuts)
        elif self._padding is None:
            if len(positions) <= (task.steps - 1) * cuts:
                positions = np.append(positions, plan.stand_in(task))
            yield from read(positions, cuts)
        else:
            if whole := len(positions) // cuts * cuts:
                for columns, own in read(positions[:whole], cuts):
                    yield Chunk(self._padding.marked(columns), own)
            if whole < task.steps * cuts:
                # With no row at all, a stand-in shows what form the columns take.
                rest = positions[whole:]
                ((batch, _),) = read(rest if len(rest) else plan.stand_in(task), cuts)
                yield Chunk(self._padding.padded(batch, len(rest), cuts), cuts)
        self._read_ahead.after(epoch, positions)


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
        count = len(column_of(next(iter(chunk.values()))))
        return chunk | {key: np.ones(count, dtype=bool) for key in self._masks}

    def padded(self, batch: Flat, real: int, size: int) -> Flat:
        """The first `real` rows of `batch`, and zeros up to `size`."""
        filled = {key: self._padded(key, column[:real], size) for key, column in batch.items()}
        return filled | {key: np.arange(size) < real for key in self._masks}

    def _padded(self, key: FieldKey, rows: Rows, size: int) -> Rows:
        column, field = column_of(rows), self.schema[key]
        padded = column.padded(field, size)
        if key in self._indexes and isinstance(padded, np.ndarray):
            padded[len(column) :] = min(self._no_position, np.iinfo(field.dtype).max)
        return padded
