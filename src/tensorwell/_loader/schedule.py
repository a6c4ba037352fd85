"""Which positions and rows each step of each epoch takes. Pure arithmetic."""

from typing import NamedTuple

import numpy as np

from tensorwell._core.values.dtypes import Ints
from tensorwell._loader.settings import Batching
from tensorwell._order.orders import Order
from tensorwell.errors import SchemaError


class Cursor(NamedTuple):
    """The first position of an epoch that no rank has been handed."""

    epoch: int
    position: int = 0


class Task(NamedTuple):
    """Consecutive steps of one epoch."""

    start: Cursor
    steps: int


class Schedule:
    def __init__(self, order: Order, samples_per_epoch: int | None, batching: Batching) -> None:
        self.order = order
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

    def runs_dry(self, position: int) -> bool:
        """Whether the last step from `position` has no row for this rank."""
        steps = self.steps(position)
        return steps > 0 and position + (steps - 1) * self.stride + self._rank >= self.total

    def stand_in(self, task: Task) -> Ints:
        """The position that this rank repeats when the task's last step has none for it."""
        missing = task.start.position + (task.steps - 1) * self.stride + self._rank
        return np.array([missing % self.total], dtype=np.int64)

    def rows(self, epoch: int, positions: Ints) -> Ints:
        return self.order.stream(epoch * self._advance, positions)
