"""A loader that takes its rank from the job that it runs in, and keeps in step with the others."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from tensorwell._dataset import Dataset, versions
from tensorwell._dataset.node import Node
from tensorwell._frameworks.meeting import Board, Meeting
from tensorwell._loader import Loader
from tensorwell._loader.iteration import Iteration
from tensorwell._loader.launch import check_alone
from tensorwell._loader.state import marks_at
from tensorwell._order.plans import BatchSize, Ordering, Task
from tensorwell.errors import SchemaError


class Parallel(NamedTuple):
    """Up to `seats` processes have this rank, each in a group of its own, and meet on `board`."""

    board: Board
    process: int
    seats: int


class Peers(NamedTuple):
    """A group's ranks. All its processes call `gather` with a JSON value, and get everyone's."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]]
    parallel: Parallel | None = None


class RankedLoader(Loader):
    """Making it, and `refresh`, are collective. A subclass says how to find the job."""

    _how_to_join: str

    def __init__(
        self,
        dataset: Dataset,
        batch_size: BatchSize,
        *,
        rank: int | None,
        world_size: int | None,
        **options: Any,
    ) -> None:
        peers, self._shape = self._peers(), self._job_shape()
        self._automatic = rank is None and world_size is None
        if world_size is None:
            world_size = peers.size if peers else 1
        if rank is None:
            if world_size != 1 and not (peers and peers.size == world_size):
                raise SchemaError(
                    f"world_size is {world_size!r}, but no job of that size is running to take "
                    "the rank from; give rank too."
                )
            rank = peers.rank if peers and world_size != 1 else 0
        self._joined = peers is not None and (peers.rank, peers.size) == (rank, world_size)
        self._company = peers if self._joined else None
        self._meeting: Meeting | None = None
        self._passes = 0
        self._shuffle = options["shuffle"]
        self._levelled = options["local"] and options["samples_per_epoch"] is None
        super().__init__(dataset, batch_size, rank=rank, world_size=world_size, **options)
        self._settle()

    def _peers(self) -> Peers | None:
        """None while this process is on its own."""
        raise NotImplementedError

    def _job_shape(self) -> Any:
        """Quick to get, and changes when `_peers` may have another answer."""
        return None

    def _gather(self, values: list[Any]) -> list[Any]:
        parts = self._company.gather(values) if self._company else [values]
        return [value for part in parts for value in part]

    def _meet(self, node: Node, value: Any) -> list[Any]:
        """The values of this rank's processes in all groups, but not a latecomer's own."""
        if self._company is None or (parallel := self._company.parallel) is None:
            return [value]
        if self._meeting is None:
            # Not the fields or maps, which may differ between a pipeline's stages.
            steps = [text for step in node.walk() if (text := step.describe())]
            topic = xxh3_64_hexdigest(ascii([self.rank, self.world_size, steps]).encode())
            self._meeting = Meeting(parallel.board, topic, parallel.process, parallel.seats)
        return self._meeting.round(parallel.board, value)

    def _agreed(self, node: Node) -> Node:
        """Each source at the newest version that any rank has, so none loses its own writes."""
        own = [[leaf.source.origin, leaf.source.pin] for leaf in versions.leaves(node)]
        met = self._meet(node, own)
        everyone = self._gather(met)
        pins = []
        for place, (origin, pin) in enumerate(met[0]):
            entries = (theirs[place] for theirs in everyone if place < len(theirs))
            offers = [offer for name, offer in entries if name == origin]
            numbered = all(isinstance(offer, int) for offer in offers)
            pins.append(max(offers) if numbered else pin if self._batching.local else offers[0])
        return node if pins == versions.pins(node) else versions.moved(node, pins)

    def _settle(self) -> None:
        """Evens out local ranks, and refuses on every rank what would part them or repeat rows."""
        job = self._job
        settings = {
            "local": self._batching.local,
            "the dataset's length": job.node.length,
            "batch_size": self.batch_size,
            "last": self.last,
            "shuffle": job.ordering.shuffle,
            "seed": job.ordering.seed,
            "samples_per_epoch": job.ordering.samples_per_epoch,
        }
        own = [self.rank, job.node.length, {name: repr(value) for name, value in settings.items()}]
        everyone = self._gather([own, *self._meet(job.node, own)])
        _check_alike([(rank, theirs) for rank, _, theirs in everyone])
        lengths = {rank: length for rank, length, _ in everyone}
        if self._levelled and len(lengths) > 1:
            most, shortest = max(lengths.values()), min(lengths, key=lengths.__getitem__)
            if most and not lengths[shortest]:
                raise SchemaError(
                    f"Rank {shortest} has no rows, so it cannot keep in step with a rank that has "
                    f"{most}; give every rank at least one."
                )
            ordering = replace(job.ordering, samples_per_epoch=most)
            self._switch(self._job_for(job.node, ordering), self._next_start())

    def _join_late(self, *, look: bool = False) -> None:
        """A job may start, or divide itself for model parallelism, after the loader is made."""
        running = self._iteration is not None and not self._iteration.stopped
        if not (self._automatic or self._joined) or (running and self._joined and not look):
            return
        shape = self._job_shape()
        if shape == self._shape and self._joined and not look:
            return
        peers, self._shape = self._peers(), shape
        if peers is None or (self._joined and peers[:2] == (self.rank, self.world_size)):
            self._company = peers
        elif self._automatic:
            self._take_place(peers)

    def _take_place(self, peers: Peers) -> None:
        self._joined, self._company, self._meeting = True, peers, None
        cursor, ordering = self._next_start(), self._job.ordering
        if self._batching.bucketing and cursor.position and peers.size != self.world_size:
            ordering = replace(ordering, marks=marks_at(self._job, cursor))
            cursor = self._resumed_at = cursor._replace(replanned=True)
        self._move(cursor)
        self._batching = replace(self._batching, rank=peers.rank, world_size=peers.size)
        shuffle = Ordering.checked(self._shuffle, 0, None, self._batching.sharers).shuffle
        ordering = replace(ordering, shuffle=shuffle)
        self._executor.release()
        self._adopt(self._job_for(self._agreed(self._job.node), ordering))
        self._settle()

    def __len__(self) -> int:
        self._join_late()
        return super().__len__()

    def _rewind(self) -> None:
        # A mesh of one axis leaves the job's shape as it was, and may follow a first look.
        self._passes += 1
        self._join_late(look=self._passes <= 2 or self._job_shape() != self._shape)
        super()._rewind()

    def _task_at(self, step: int, epoch: int | None) -> Task:
        self._join_late()
        return super()._task_at(step, epoch)

    def skip(self, steps: int) -> None:
        """Move on by `steps` batches without reading them. Every rank must skip alike."""
        self._join_late()
        super().skip(steps)

    def _batches(self, iteration: Iteration | None, repeating: bool) -> Generator[Any, None, None]:
        batches = super()._batches(iteration, repeating)
        if self._automatic and not self._joined and not self._batching.local:
            try:
                check_alone(self._how_to_join)
            except SchemaError as refusal:
                return _one_look(batches, refusal)
        return batches

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place, as `tw.Loader` does. Unless `local`, any rank's serves all."""
        self._join_late()
        super().load_state_dict(state_dict)
        self._shuffle = self._job.ordering.shuffle

    def refresh(self) -> None:
        """Move every rank to one latest version, between epochs. All ranks must call it."""
        self._join_late(look=True)
        super().refresh()
        self._settle()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_company": None, "_shape": None, "_passes": 0}

    def __repr__(self) -> str:
        # Not through len(), which may wait for the other ranks.
        batches = Loader.__len__(self)
        return f"<Loader of {batches:,} batches, in epoch {self.epoch}, over {self.dataset!r}>"


def _one_look(
    batches: Generator[Any, None, None], refusal: Exception
) -> Generator[Any, None, None]:
    """A script may size its model from one batch before it starts the job."""
    with closing(batches):
        yield from islice(batches, 1)
    raise refusal


def _check_alike(everyone: list[tuple[int, dict[str, str]]]) -> None:
    first_rank, first = everyone[0]
    shared = ["local"] if first["local"] == "True" else list(first)
    if first["shuffle"] == "False" and "seed" in shared:
        shared.remove("seed")
    by_rank: dict[int, dict[str, str]] = {}
    for rank, theirs in everyone:
        for name, value in by_rank.setdefault(rank, theirs).items():
            if theirs[name] != value:
                raise SchemaError(
                    f"Model-parallel processes must read the same batches, but {name} is {value} "
                    f"on one and {theirs[name]} on another; give them the same. For loaders that "
                    "are independent, give rank and world_size, and no group."
                )
        for name in shared:
            if theirs[name] != first[name]:
                raise SchemaError(
                    f"The ranks share one epoch, but {name} is {first[name]} on rank {first_rank} "
                    f"and {theirs[name]} on rank {rank}; give every rank the same, or local=True "
                    "where each holds its own data."
                )
