"""Tells whether reads come from the disk rather than from the page cache."""

import resource

_WHOSE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
# A read whose rows were advised earlier touches no disk itself, so one such proves nothing.
_WARM_READS_TO_STOP = 6


def blocks_read() -> int:
    return resource.getrusage(_WHOSE).ru_inblock


class DiskWatch:
    """Advice costs a system call a row, several times more than copying a row from memory."""

    def __init__(self) -> None:
        self._patience = 1

    @property
    def is_cold(self) -> bool:
        return self._patience > 0

    def observe(self, before: int) -> None:
        """Judge the read or advice that this thread began when `blocks_read()` was `before`."""
        cold = blocks_read() != before
        self._patience = _WARM_READS_TO_STOP if cold else max(self._patience - 1, 0)
