"""Tells whether the process is reading from the disk rather than from the page cache."""

import resource
import time

_COLD_FOR_SECONDS = 1.0
_CHECK_EVERY_SECONDS = 0.002


class _DiskWatch:
    def __init__(self) -> None:
        self._blocks_read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self._next_check = self._cold_until = 0.0

    def is_cold(self) -> bool:
        """Advice costs a system call a row, more than copying a row that is in memory."""
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + _CHECK_EVERY_SECONDS
            blocks_read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            if blocks_read != self._blocks_read:
                self._blocks_read, self._cold_until = blocks_read, now + _COLD_FOR_SECONDS
        return now < self._cold_until


disk_is_cold = _DiskWatch().is_cold
