"""A loader's arguments, checked."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tensorwell._order import BlockShuffle
from tensorwell._util.arguments import whole_number
from tensorwell.errors import SchemaError

_LARGEST_SEED = 2**128
_LARGEST_BATCH = 2**31


class Resumed(NamedTuple):
    """A state's place, and how far into the endless order its epoch begins, if it tells."""

    epoch: int
    position: int
    first: int | None


@dataclass(frozen=True)
class Ordering:
    """What decides the order, apart from the data. A loaded state replaces it."""

    shuffle: bool | BlockShuffle
    seed: int
    samples_per_epoch: int | None
    resumed: Resumed | None = None

    @classmethod
    def checked(cls, shuffle: Any, seed: Any, samples_per_epoch: Any, lanes: int) -> "Ordering":
        if isinstance(shuffle, BlockShuffle):
            shuffle = replace(shuffle, lanes=shuffle.lanes or lanes)
        elif isinstance(shuffle, int | np.bool_ | np.integer) and shuffle in (True, False):
            shuffle = bool(shuffle)
        else:
            raise SchemaError(f"shuffle is {shuffle!r}; give True, False or a tw.BlockShuffle().")
        if samples_per_epoch is not None:
            samples_per_epoch = whole_number(samples_per_epoch, "samples_per_epoch")
        return cls(shuffle, whole_number(seed, "seed", most=_LARGEST_SEED), samples_per_epoch)


@dataclass(frozen=True)
class Batching:
    """How one rank cuts its batches out of the order."""

    batch_size: int | None
    last: str
    mask: str
    rank: int
    world_size: int
    local: bool

    @classmethod
    def checked(
        cls, batch_size: Any, last: Any, mask: Any, rank: Any, world_size: Any, local: Any
    ) -> "Batching":
        if batch_size is not None:
            batch_size = whole_number(batch_size, "batch_size", least=1, most=_LARGEST_BATCH)
        if not isinstance(last, str) or last not in ("keep", "drop", "pad"):
            raise SchemaError(f'last is {last!r}; give "keep", "drop" or "pad".')
        if not isinstance(mask, str):
            raise SchemaError(
                f"mask is {mask!r}; give the name for the field that marks real rows."
            )
        rank, world_size = 0 if rank is None else rank, 1 if world_size is None else world_size
        world_size = whole_number(world_size, "world_size", least=1, most=_LARGEST_BATCH)
        rank = whole_number(rank, f"With a world_size of {world_size}, rank", most=world_size - 1)
        return cls(batch_size, last, mask, rank, world_size, bool(local))

    @property
    def sharers(self) -> int:
        """How many ranks share the epoch's positions."""
        return 1 if self.local else self.world_size
