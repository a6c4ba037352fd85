"""From the rows that a loader will read to the blocks of a remote store that are worth fetching."""

import time

import numpy as np

from tensorwell._core.values.dtypes import Ints
from tensorwell._layout.fetch.files import Losses

_SLOTS = 1 << 16
_SINGLES_REMEMBERED = 512
_FORGET_AFTER_SECONDS = 0.5


class Lookahead:
    """A block is fetched whole once two of its rows are wanted at about the same time.

    That is at once under `BlockShuffle` or in order, and hardly ever for rows that are scattered
    over data too large to cache. Threads may race here: at worst a block is asked for twice.
    """

    def __init__(self, block_rows: int, losses: Losses) -> None:
        self.block_rows, self._losses = block_rows, losses
        self._singles = np.empty(0, dtype=np.int64)
        self._forget()

    def _forget(self) -> None:
        self._asked = np.zeros(_SLOTS, dtype=np.int64)
        self._leading = 0
        """How many blocks, from the first on, have all been asked for."""
        self._since = self._losses.count, time.monotonic()

    def blocks_for(self, rows: Ints) -> Ints:
        """The blocks to ask for now, ascending."""
        losses, then = self._since
        if self._losses.count != losses and time.monotonic() > then + _FORGET_AFTER_SECONDS:
            self._forget()
        if rows.max(initial=-1) < self._leading * self.block_rows:
            return np.empty(0, dtype=np.int64)
        tags = rows // self.block_rows + 1
        tags = tags[self._asked[tags & (_SLOTS - 1)] != tags]
        if not len(tags):
            return np.empty(0, dtype=np.int64)
        tags, counts = np.unique(tags, return_counts=True)
        # Where most blocks are hit twice, chance alone explains those that are hit once.
        wanted = (counts > 1) | np.isin(tags, self._singles) | (counts.mean() >= 2)
        self._singles = np.append(self._singles, tags[~wanted])[-_SINGLES_REMEMBERED:]
        return np.asarray(tags[wanted] - 1)

    def note_asked(self, blocks: Ints) -> None:
        """Only once they are queued: a thread that read on before that would fetch row by row."""
        self._asked[(blocks + 1) & (_SLOTS - 1)] = blocks + 1
        leading = self._leading
        while self._asked[(leading + 1) & (_SLOTS - 1)] == leading + 1:
            leading += 1
        self._leading = leading
