"""A loader that takes its rank from the job that it runs in, and keeps in step with the others."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensorwell._dataset import Dataset, versions
from tensorwell._dataset.node import Node
from tensorwell._loader import Loader
from tensorwell._loader.settings import Ordering
from tensorwell.errors import SchemaError


class Peers(NamedTuple):
    """A job's ranks. All its processes call `gather` with a JSON value, and get everyone's."""

    rank: int
    size: int
    gather: Callable[[Any], list[Any]]


class RankedLoader(Loader):
    """Making it, and `refresh`, are collective. A subclass says how to find the job."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None,
        *,
        rank: int | None,
        world_size: int | None,
        **options: Any,
    ) -> None:
        peers = self._peers()
        automatic = rank is None and world_size is None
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
        self._may_join = automatic and peers is None
        self._shuffle = options["shuffle"]
        self._levelled = options["local"] and options["samples_per_epoch"] is None
        super().__init__(dataset, batch_size, rank=rank, world_size=world_size, **options)
        self._settle()

    def _peers(self) -> Peers | None:
        """None while this process is on its own."""
        raise NotImplementedError

    def _gather(self, value: Any) -> list[Any]:
        peers = self._peers() if self._joined else None
        return peers.gather(value) if peers else [value]

    def _agreed(self, node: Node) -> Node:
        """Each source at the newest version that any rank has, so none loses its own writes."""
        own = [[leaf.source.origin, leaf.source.pin] for leaf in versions.leaves(node)]
        everyone = self._gather(own)
        pins = []
        for place, (origin, pin) in enumerate(own):
            entries = (theirs[place] for theirs in everyone if place < len(theirs))
            offers = [offer for name, offer in entries if name == origin]
            numbered = all(isinstance(offer, int) for offer in offers)
            pins.append(max(offers) if numbered else pin if self._batching.local else offers[0])
        return node if pins == versions.pins(node) else versions.moved(node, pins)

    def _settle(self) -> None:
        """Evens out local ranks, and refuses on every rank what would part them or repeat rows."""
        job, local = self._job, self._batching.local
        shared: dict[str, Any] = {"local": local}
        if not local:
            shared |= {
                "the dataset's length": job.node.length,
                "batch_size": self.batch_size,
                "last": self.last,
                "shuffle": job.ordering.shuffle,
                "seed": job.ordering.seed if job.ordering.shuffle else None,
                "samples_per_epoch": job.ordering.samples_per_epoch,
            }
        everyone = self._gather([job.node.length, {k: repr(v) for k, v in shared.items()}])
        lengths, settings = zip(*everyone, strict=True)
        for rank, theirs in enumerate(settings):
            for name, first in settings[0].items():
                if theirs[name] != first:
                    raise SchemaError(
                        f"The ranks share one epoch, but {name} is {first} on rank 0 and "
                        f"{theirs[name]} on rank {rank}; give every rank the same, or local=True "
                        "where each holds its own data."
                    )
        if self._levelled and len(lengths) > 1:
            if max(lengths) and not min(lengths):
                raise SchemaError(
                    f"Rank {lengths.index(0)} has no rows, so it cannot keep in step with a rank "
                    f"that has {max(lengths)}; give every rank at least one."
                )
            ordering = replace(job.ordering, samples_per_epoch=max(lengths))
            self._switch(self._job_for(job.node, ordering), self._next_start())

    def _join_late(self) -> None:
        """Launchers such as Lightning's start the job after the user has made the loader."""
        if not self._may_join or (peers := self._peers()) is None:
            return
        self._may_join, self._joined = False, True
        self._batching = replace(self._batching, rank=peers.rank, world_size=peers.size)
        seed, samples = self._job.ordering.seed, self._job.ordering.samples_per_epoch
        ordering = Ordering.checked(self._shuffle, seed, samples, self._batching.sharers)
        ordering = replace(ordering, resumed=self._job.ordering.resumed)
        self._move(self._next_start())
        self._executor.release()
        self._adopt(self._job_for(self._agreed(self._job.node), ordering))
        self._settle()

    def __len__(self) -> int:
        self._join_late()
        return super().__len__()

    def _rewind(self) -> None:
        self._join_late()
        super()._rewind()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place, as `tw.Loader` does. Unless `local`, any rank's serves all."""
        self._join_late()
        super().load_state_dict(state_dict)
        self._shuffle = self._job.ordering.shuffle

    def refresh(self) -> None:
        """Move every rank to one latest version, between epochs. All ranks must call it."""
        self._join_late()
        super().refresh()
        self._settle()

    def __repr__(self) -> str:
        # Not through len(), which may wait for the other ranks.
        batches = self._job.schedule.steps()
        return f"<Loader of {batches:,} batches, in epoch {self.epoch}, over {self.dataset!r}>"
