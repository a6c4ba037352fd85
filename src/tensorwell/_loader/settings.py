"""A loader's arguments, checked."""

import re
from dataclasses import dataclass, replace
from typing import Any

from tensorwell._core.arguments import whole_number
from tensorwell._order import BlockShuffle
from tensorwell.errors import SchemaError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_LARGEST_SEED = 2**128
_LARGEST_BATCH = 2**31


def parse_memory(memory: Any) -> int:
    """Bytes, from a number or from text such as "1GB" or "512 MiB"."""
    if isinstance(memory, float) and memory.is_integer():
        memory = int(memory)
    if not isinstance(memory, str):
        return whole_number(memory, "memory", least=1)
    if found := _SIZE.fullmatch(memory):
        number, prefix, binary = found.groups()
        power = " kmgt".index((prefix or " ").lower())
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise SchemaError(f'memory is {memory!r}; give a number of bytes, or a size such as "512MB".')


@dataclass(frozen=True)
class Ordering:
    """What decides the order, apart from the data. A loaded state replaces it."""

    shuffle: bool | BlockShuffle
    seed: int
    samples_per_epoch: int | None

    @classmethod
    def checked(cls, shuffle: Any, seed: Any, samples_per_epoch: Any, lanes: int) -> "Ordering":
        if isinstance(shuffle, BlockShuffle):
            shuffle = replace(shuffle, lanes=shuffle.lanes or lanes)
        elif shuffle in (True, False):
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
        if last not in ("keep", "drop", "pad"):
            raise SchemaError(f'last is {last!r}; give "keep", "drop" or "pad".')
        if not isinstance(mask, str):
            raise SchemaError(
                f"mask is {mask!r}; give the name for the field that marks real rows."
            )
        world_size = whole_number(world_size, "world_size", least=1, most=_LARGEST_BATCH)
        rank = whole_number(rank, f"With a world_size of {world_size}, rank", most=world_size - 1)
        return cls(batch_size, last, mask, rank, world_size, bool(local))

    @property
    def sharers(self) -> int:
        """How many ranks share the epoch's positions."""
        return 1 if self.local else self.world_size
