"""Batch plans: which positions each step of each epoch takes, and the arguments that decide it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tensorwell._model.kinds.base import Cuts
from tensorwell._order import BlockShuffle
from tensorwell._order.samplers import Sampler
from tensorwell._util.arguments import whole_number
from tensorwell._util.arrays import Ints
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


class Cursor(NamedTuple):
    """The first position of an epoch that no rank has been handed."""

    epoch: int
    position: int = 0


class Task(NamedTuple):
    """Consecutive steps of one epoch."""

    start: Cursor
    steps: int


class BatchPlan:
    """Batches of one size. A plan of another kind overrides `steps`, `after`, `positions`,
    `cuts` and `runs_dry`, and gives the most rows in a batch as `batch_rows`."""

    def __init__(self, order: Sampler, ordering: Ordering, batching: Batching) -> None:
        self.order, samples_per_epoch = order, ordering.samples_per_epoch
        self.total = order.size if samples_per_epoch is None else samples_per_epoch
        if self.total and not order.size:
            raise SchemaError(
                f"samples_per_epoch is {self.total}, but the dataset is empty; give it some rows."
            )
        self.batch_rows = batching.batch_size or 1
        self._ranks = batching.sharers
        self._rank = 0 if batching.local else batching.rank
        self._drop = batching.last == "drop"
        self.stride = self.batch_rows * self._ranks
        # A cut epoch carries on where the last one stopped. An extended one starts on a fresh
        # pass, so that it holds every row; but that would skip rows of a mix.
        passes = -(-self.total // (order.size or 1))
        self._advance = self.total if passes == 1 or order.carries_on else passes * order.size
        cut, resumed = self.total < order.size, ordering.resumed
        # The rows of a dropped batch open the next epoch, wherever they would otherwise miss their
        # turn. In a whole shuffled epoch they are chance, and come in another.
        short = samples_per_epoch is not None and self.steps() * self.stride < order.size
        self._takes_up_dropped = self._drop and (
            cut if ordering.shuffle else short or order.carries_on
        )
        # A state without `first` counts dropped rows as read. Shuffled, that starves none of them.
        self.skips_dropped = bool(
            self._takes_up_dropped and ordering.shuffle and resumed and resumed.first is None
        )
        self._takes_up_dropped &= not self.skips_dropped
        self._resumed = resumed if cut or not ordering.shuffle else None

    def steps(self, position: int = 0) -> int:
        """The batches that every rank gets from `position` to the end of the epoch."""
        left = self.total - position
        return left // self.stride if self._drop else -(-left // self.stride)

    def after(self, start: Cursor, steps: int) -> Cursor:
        left = self.steps(start.position)
        if steps < left:
            return Cursor(start.epoch, start.position + steps * self.stride)
        epochs, steps = divmod(steps - left, self.steps() or 1)
        return Cursor(start.epoch + 1 + epochs, steps * self.stride)

    def positions(self, task: Task) -> Ints:
        """This rank's positions. The last step may have few of them, or none."""
        first = task.start.position
        stop = min(first + task.steps * self.stride, self.total)
        return np.arange(first + self._rank, stop, self._ranks, dtype=np.int64)

    def cuts(self, task: Task) -> Cuts:
        """Where the task's positions part into batches."""
        return self.batch_rows

    def runs_dry(self, position: int) -> bool:
        """Whether the last step from `position` has no row for this rank."""
        steps = self.steps(position)
        return steps > 0 and position + (steps - 1) * self.stride + self._rank >= self.total

    def stand_in(self, task: Task) -> Ints:
        """The position that this rank repeats when the task's last step has none for it."""
        missing = task.start.position + (task.steps - 1) * self.stride + self._rank
        return np.array([missing % self.total], dtype=np.int64)

    def rows(self, epoch: int, positions: Ints) -> Ints:
        return self.order.stream(self.first(epoch), positions)

    def first(self, epoch: int) -> int:
        """How many places of the order, pass after pass, come before `epoch`."""
        resumed = self._resumed
        if resumed is None or epoch < resumed.epoch:
            return epoch * self._used(0)
        # The epochs before a resume may have dropped more rows or fewer, in batches of other sizes.
        first = resumed.epoch * self._advance if resumed.first is None else resumed.first
        if epoch == resumed.epoch:
            return first
        return first + self._used(resumed.position) + (epoch - resumed.epoch - 1) * self._used(0)

    def is_shifted(self, epoch: int) -> bool:
        """Whether a resume has made the epochs from `epoch` on differ from an unbroken run's."""
        later = epoch, epoch + 1
        return self.skips_dropped or any(self.first(n) != n * self._used(0) for n in later)

    def _used(self, position: int) -> int:
        """The places that an epoch uses up, if its steps are counted from `position`."""
        if self._takes_up_dropped:
            return position + self.steps(position) * self.stride
        return self._advance
