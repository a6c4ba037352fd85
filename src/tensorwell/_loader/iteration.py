"""One iteration of a loader: hands out batches, and counts them."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorwell._loader.executors import Executor
from tensorwell._loader.prefetch import Prefetcher
from tensorwell._loader.schedule import Cursor


@dataclass
class Totals:
    batches: int = 0
    rows: int = 0
    bytes: int = 0
    wait_seconds: float = 0.0


class Iteration:
    """Only `handed` changes with each batch. The cursor and the totals are worked out from it."""

    def __init__(
        self,
        executor: Executor,
        prefetcher: Prefetcher,
        start: Cursor,
        stop_epoch: int | None,
        home_thread: int,
    ) -> None:
        self._executor, self._prefetcher = executor, prefetcher
        self._schedule = executor.job.schedule
        self.start, self.stop_epoch = start, stop_epoch
        self.handed = 0
        self.stopped = False
        # Whether the consumer has asked for a batch beyond the last.
        self.exhausted = False
        # Whether the consumer takes batches before it needs them, and so may not use them all.
        self.read_ahead = False
        # What `handed` was when `set_epoch` last asked for the current epoch.
        self.replayed_at: int | None = None
        self._home_thread = home_thread
        self._batches: list[Any] = []
        # The batches, rows and bytes of every group received, and of the newest alone.
        self._received = self._newest = 0, 0, 0

    def cursor(self, consumed: int | None = None) -> Cursor:
        return self._schedule.after(self.start, self.handed if consumed is None else consumed)

    @property
    def complete(self) -> bool:
        return self.cursor().epoch == self.stop_epoch

    @property
    def replayed(self) -> bool:
        """Whether `set_epoch` has asked for this epoch again, and no loop has gone on since."""
        return self.replayed_at is not None and (self.read_ahead or self.replayed_at == self.handed)

    def groups(self) -> Iterator[list[Any]]:
        """Lists of batches. The caller adds 1 to `handed` before it hands out each batch.

        `stop` empties the current list, so that a loop over it needs no check of its own.
        """
        has_peers = self._executor.job.batching.world_size > 1
        while (group := self._prefetcher.take()) is not None:
            self.read_ahead |= has_peers and threading.get_ident() != self._home_thread
            self._batches = group.batches
            self._newest = len(group.batches), group.rows, group.nbytes
            batches, rows, nbytes = self._received
            self._received = batches + len(group.batches), rows + group.rows, nbytes + group.nbytes
            yield group.batches
            group.batches.clear()
            if group.error is not None and not self.stopped:
                try:
                    raise group.error
                finally:
                    group.error = None  # Its traceback holds this frame.

    def stop(self) -> None:
        """Workers outlast a complete iteration, for the next epoch, but not an abandoned one."""
        if self.stopped:
            return
        self.stopped = True
        self._batches.clear()
        try:
            self._prefetcher.stop()
        finally:
            if not self.complete:
                self._executor.release()

    def added_to(self, totals: Totals) -> Totals:
        batches, rows, nbytes = self._received
        if unhanded := batches - self.handed:
            count, newest_rows, newest_bytes = self._newest
            unhanded_rows = newest_rows - (count - unhanded) * self._schedule.batch_rows
            rows -= unhanded_rows
            nbytes -= newest_bytes * unhanded_rows // newest_rows
        return Totals(
            totals.batches + self.handed,
            totals.rows + rows,
            totals.bytes + nbytes,
            totals.wait_seconds + self._prefetcher.waited,
        )
