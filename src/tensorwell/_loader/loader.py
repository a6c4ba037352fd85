"""`Loader`: epochs, ranks and saved states around the prefetching of batches."""

import copy
import os
import threading
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

from tensorwell._dataset import Dataset, versions
from tensorwell._dataset.node import Node
from tensorwell._dataset.structure import FieldKey, builder, nest
from tensorwell._loader import state
from tensorwell._loader.executors import executor_named
from tensorwell._loader.iteration import Iteration, Totals
from tensorwell._loader.job import Chunk, Job
from tensorwell._loader.launch import check_alone, check_copy, is_unranked
from tensorwell._loader.passes import Pass
from tensorwell._loader.policy import REPEATED_ROW, Memory, Pacer, about_costly_shuffle
from tensorwell._model.columns import column_of
from tensorwell._order import BlockShuffle
from tensorwell._order.plans import Batching, Cursor, Ordering
from tensorwell._util.arguments import parse_size, whole_number
from tensorwell.errors import SchemaError, StateError


class Loader:
    """Batches of a dataset. Each iteration is one epoch.

    The order depends only on the data, `shuffle`, `seed`, `samples_per_epoch`, the epoch, and the
    rows that `last="drop"` leaves for the next. `workers`, `executor` and `memory` never change it.
    A batch is never overwritten.

    Args:
        dataset: What `tw.dataset` or a recipe returns.
        batch_size: The rows in each of this rank's batches; `None` gives single rows.
        shuffle: `True` permutes all the rows anew each epoch. A `BlockShuffle` reads whole blocks,
            for sources where a random row is costly.
        seed: Decides the order, what random maps draw, and the global generators of workers that
            are processes.
        last: What becomes of a short last batch: `"keep"` it, `"drop"` it, or `"pad"` it with zeros
            after any maps.
        mask: Under `last="pad"`, the name of the added field that marks the real rows.
        samples_per_epoch: Cuts or extends the epoch, counting all ranks' rows. Every row comes
            before any repeats, and a cut epoch carries on in the next.
        rank: This loader takes positions `rank`, `rank + world_size` and so on of the order.
        world_size: The number of ranks. Each gets `len(loader)` batches. A process of a
            distributed job must give both; one on its own is rank 0 of 1.
        local: Each rank holds data of its own, and reads all of it.
        workers: How many threads, processes or actors prepare batches. `None` chooses; with 0,
            which only threads allow, the caller does the work.
        executor: `"thread"`; `"process"` for maps that hold the GIL; or `"ray"`.
        memory: The bound on prefetched batches, buffers and caches, in bytes or as `"512MB"`.
    """

    # A subclass for a framework overrides `_cut` or `_prepare` to convert in the workers,
    # `_batches` to act on the consumer's thread, and `_agreed` to settle one version among ranks.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None,
        *,
        shuffle: bool | BlockShuffle = False,
        seed: int = 0,
        last: str = "keep",
        mask: str = "mask",
        samples_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        local: bool = False,
        workers: int | None = None,
        executor: str = "thread",
        memory: int | str = "1GB",
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise SchemaError(
                f"A loader needs a dataset, not a {type(dataset).__name__}; wrap it in tw.dataset."
            )
        self._batching = Batching.checked(batch_size, last, mask, rank, world_size, local)
        self._unranked = not local and is_unranked(rank, world_size)
        if self._unranked:
            check_alone()
        ordering = Ordering.checked(shuffle, seed, samples_per_epoch, self._batching.sharers)
        self._executor_type = executor_named(executor)
        self._workers = None if workers is None else whole_number(workers, "workers", most=4096)
        self._memory = parse_size(memory, "memory")
        self._pass = Pass.at(Cursor(0))
        self._home_thread = threading.get_ident()
        self._made_in = self._placed_in = os.getpid()
        self._iteration: Iteration | None = None
        self._totals = Totals()
        self._warned: set[str] = set()
        self._advised = False
        self._adopt(self._job_for(self._agreed(dataset._node), ordering))

    def _job_for(self, node: Node, ordering: Ordering) -> Job:
        return Job(node, ordering, self._batching, Memory.of(self._memory))

    def _adopt(self, job: Job) -> None:
        self._job = job
        self._executor = self._executor_type(job, self._workers)
        workers = self._executor.workers or 1
        self._pacer = Pacer(job.node, job.plan, job.schema, workers, job.memory.batches)
        self._build = builder(job.schema)
        self._description: dict[str, Any] | None = None

    def _agreed(self, node: Node) -> Node:
        """The recipe at the versions that all ranks read. The constructor and `refresh` call it."""
        return node

    def _cut(self, chunk: Chunk, key: FieldKey) -> Iterable[Any]:
        """One field of consecutive batches, as what each batch holds. Runs on a worker thread."""
        column = column_of(chunk.columns[key])
        return column.each() if self._batching.batch_size is None else column.cut(chunk.cuts)

    def _prepare(self, chunk: Chunk) -> Iterable[Any]:
        """The batches in `chunk`, as the consumer gets them. Runs on a worker thread."""
        columns = [self._cut(chunk, key) for key in self._job.schema]
        return map(self._build, zip(*columns, strict=True))

    @property
    def dataset(self) -> Dataset:
        """The dataset, at the version being read."""
        return Dataset(self._job.node)

    @property
    def schema(self) -> Any:
        """As the dataset's, with the mask if batches are padded."""
        return nest(self._job.schema)

    @property
    def version(self) -> int | None:
        """The database version being read, or None if the source has no versions."""
        return versions.version_of(self._job.node)

    @property
    def batch_size(self) -> int | None:
        """The rows in each of this rank's batches, or None for single rows."""
        return self._batching.batch_size

    @property
    def last(self) -> str:
        """What becomes of a short last batch."""
        return self._batching.last

    @property
    def rank(self) -> int:
        """This loader's number among those that share the epoch."""
        return self._batching.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._batching.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It moves on as an epoch's last batch is handed out."""
        ended = self._iteration is not None and self._iteration.stopped
        return (self._next_start() if ended else self._cursor()).epoch

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return self._job.plan.steps()

    @property
    def _start(self) -> Cursor:
        return self._pass.start

    def _cursor(self) -> Cursor:
        return self._start if self._iteration is None else self._iteration.cursor()

    def _next_start(self) -> Cursor:
        return self._next_pass().start

    def _next_pass(self) -> Pass:
        if self._iteration is None:
            return self._pass
        shuffled, has_peers = bool(self._job.ordering.shuffle), self._batching.sharers > 1
        return self._pass.following(self._iteration, shuffled, has_peers)

    def __iter__(self) -> Generator[Any, None, None]:
        """One epoch. After a `break`, a shuffled loader gives the rest of it; others start again.

        A look at one batch, `next(iter(loader))`, does not change what the next pass gives.
        """
        self._rewind()
        return self._batches(self._begin(self._start.epoch + 1), repeating=False)

    def repeat(self, epochs: int | None = None) -> Generator[Any, None, None]:
        """The batches of epoch after epoch, until `epochs` are complete in all, or for ever."""
        epochs = None if epochs is None else whole_number(epochs, "epochs")
        self._rewind()
        return self._batches(self._begin_repeating(epochs), repeating=True)

    def _rewind(self) -> None:
        if self._unranked:
            check_alone()  # The job may have started since.
        if self._made_in != os.getpid():
            check_copy(self._job, placed=self._placed_in == os.getpid())
        self._change_to(self._next_pass())
        self._pass.check_moving()
        job = self._job
        if not self._advised and (
            message := about_costly_shuffle(job.node, job.ordering.shuffle, job.memory.cache)
        ):
            self._warn(message)
        self._advised = True
        if self.last == "keep" and self._job.plan.runs_dry(self._start.position):
            self._warn(REPEATED_ROW)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, UserWarning, stacklevel=4)

    def _move(self, cursor: Cursor) -> None:
        self._change_to(Pass.at(cursor))

    def _change_to(self, coming: Pass) -> None:
        if self._iteration is not None:
            self._iteration.stop()
            self._totals = self._iteration.added_to(self._totals)
        self._pass, self._iteration = coming, None

    def _begin(self, stop_epoch: int | None) -> Iteration:
        # Weakly, so that a loader which nobody holds ends its processes at once.
        loader = weakref.proxy(self)
        self._iteration = Iteration(
            self._executor,
            self._pacer,
            lambda chunk: loader._prepare(chunk),
            self._start,
            stop_epoch,
            self._home_thread,
        )
        return self._iteration

    def _begin_repeating(self, epochs: int | None) -> Iteration | None:
        if not len(self) and epochs is not None and epochs > self._start.epoch:
            self._move(Cursor(epochs))
        done = not len(self) or (epochs is not None and self._start.epoch >= epochs)
        return None if done else self._begin(epochs)

    def _batches(self, iteration: Iteration | None, repeating: bool) -> Generator[Any, None, None]:
        while iteration is not None:
            try:
                for batches in iteration.groups():
                    for batch in batches:
                        iteration.handed += 1
                        yield batch
            finally:
                iteration.stop()
            if iteration.complete:
                iteration.exhausted = True
                return
            # Something has stopped it. If the loader was only moved, carry on from there.
            if self._iteration is not None or (iteration.handed and not repeating):
                raise StateError(
                    "This pass has ended early, as its loader was closed, moved or iterated again; "
                    "use the newest iterator, or one loader for each loop."
                )
            if repeating:
                iteration = self._begin_repeating(iteration.stop_epoch)
            else:
                iteration = self._begin(self._start.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass begin at the start of `epoch`, or where a loaded state resumed it."""
        self._placed_in = os.getpid()
        if (epoch := whole_number(epoch, "The epoch")) != self._cursor().epoch:
            unfinished = epoch == self._next_start().epoch
            self._move(self._pass.again(epoch).start if unfinished else Cursor(epoch))
        elif self._iteration is not None and self._iteration.handed:
            self._iteration.replayed_at = self._iteration.handed  # Its loop may yet go on.
        elif self._start != self._pass.anchor:
            self._move(self._pass.anchor)

    def refresh(self) -> None:
        """Move to the database's latest version, between epochs. Row filters run again.

        An epoch that a shuffled loader broke off ends here, as its order does not last.
        """
        coming = self._next_pass()
        cursor = coming.start if coming.start == coming.anchor else Cursor(coming.start.epoch + 1)
        if self._iteration is not None and self._iteration.handed and not self._iteration.stopped:
            cursor = self._cursor()
        if cursor.position:
            raise StateError(
                f"The loader is {cursor.position} rows into epoch {cursor.epoch}; refresh it "
                "between epochs, or call set_epoch first to leave this one."
            )
        node = self._agreed(versions.latest(self._job.node))
        ordering = self._job.ordering
        if not self._job.plan.is_shifted(cursor.epoch):
            ordering = replace(ordering, resumed=None)  # Its place was counted in the old rows.
        self._switch(self._job_for(node, ordering), cursor)

    def _switch(self, job: Job, cursor: Cursor) -> None:
        self._move(cursor)
        if job.node is not self._job.node or job.ordering != self._job.ordering:
            self._executor.release()
            for leaf in set(versions.leaves(self._job.node)) - set(versions.leaves(job.node)):
                leaf.source.let_go()  # The user's dataset may outlive its version's files.
            self._adopt(job)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The place after the batches handed out, or after `consumed` of this iteration's."""
        cursor = self._cursor()
        if consumed is not None:
            handed = self._iteration.handed if self._iteration else 0
            if (consumed := whole_number(consumed, "consumed")) > handed:
                raise StateError(
                    f"consumed is {consumed}, but this iteration has handed out {handed} batches; "
                    "count from where it began."
                )
            cursor = self._iteration.cursor(consumed) if self._iteration else cursor
        if self._description is None:
            self._description = state.describe(self._job)
        return state.place(cursor, self._job) | copy.deepcopy(self._description)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place, with its seed, shuffle, epoch length and database version.

        Tensors that writers have added or widened since are as they were at that version.
        Raises `StateError`, and changes nothing, if the state comes from other data.
        """
        saved = state.parse(state_dict, self._job)
        job = self._job_for(state.recipe_as_saved(saved, self._job.node), saved.ordering)
        state.check_outcome(state_dict, job)
        self._switch(job, saved.cursor)
        self._placed_in = os.getpid()

    def stats(self) -> dict[str, Any]:
        """The `batches`, `rows` and `bytes` handed out, and the consumer's `wait_seconds`."""
        return asdict(self._iteration.added_to(self._totals) if self._iteration else self._totals)

    def close(self) -> None:
        """End the workers and empty the cache. The place is kept, and iterating starts new ones."""
        if self._iteration is not None:
            self._iteration.stop()
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        kept = vars(self) | {"_pass": Pass.at(self._cursor()), "_iteration": None}
        return {name: kept[name] for name in kept.keys() - {"_executor", "_pacer", "_build"}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _home_thread=threading.get_ident())
        self._adopt(self._job)

    def __repr__(self) -> str:
        return f"<Loader of {len(self):,} batches, in epoch {self.epoch}, over {self.dataset!r}>"
