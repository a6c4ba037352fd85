"""Reading from the disk rather than from the page cache: noticing it, and getting it over with."""

import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from tensorwell._core.values.dtypes import Array
from tensorwell._layout.fetch.files import DamagedFileError, DataFiles
from tensorwell._layout.grid.segments import Stream
from tensorwell._storage.mapping import usable_memory, will_need

_WHOSE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
# A read whose rows were advised earlier touches no disk itself, so one such proves nothing.
_WARM_READS_TO_STOP = 6
_SHARE_BEFORE_SWEEPING = 0.01
_SWEPT_PER_ROW = 16
_PIECE_BYTES = 4 << 20


def blocks_read() -> int:
    return resource.getrusage(_WHOSE).ru_inblock


class DiskWatch:
    """Advice costs a system call a row, several times more than copying a row from memory."""

    def __init__(self) -> None:
        self._patience = 1

    @property
    def is_cold(self) -> bool:
        return self._patience > 0

    def observe(self, before: int) -> bool:
        """Whether this thread has used the disk since `blocks_read()` was `before`."""
        cold = blocks_read() != before
        self._patience = _WARM_READS_TO_STOP if cold else max(self._patience - 1, 0)
        return cold


class Sweep:
    """Reads streams from end to end, which a disk does many times faster than row by row.

    It starts once a hundredth of the rows have come from the disk, and then keeps in proportion to
    them, so that a job which wants few rows pays little. Streams that would take over half of the
    memory are left alone, since they would push each other out. Thread-safe.
    """

    def __init__(self, files: DataFiles, streams: Callable[[], list[Stream]], rows: int) -> None:
        self._rows, self._cold_rows, self._swept = rows, 0, 0.0
        self._pieces = _pieces(files, streams)
        self._turn = threading.Lock()

    def note_cold(self, rows: int) -> None:
        self._cold_rows += rows
        share = self._cold_rows / max(self._rows, 1)
        if share < _SHARE_BEFORE_SWEEPING or not self._turn.acquire(blocking=False):
            return
        try:
            while self._swept < share * _SWEPT_PER_ROW and (found := next(self._pieces, None)):
                will_need(found[0])
                self._swept += found[1]
        finally:
            self._turn.release()


def _pieces(files: DataFiles, streams: Callable[[], list[Stream]]) -> Iterator[tuple[Array, float]]:
    """Mapped bytes in the order of their files, each with its share of the whole."""
    listed = sorted(set(streams()), key=lambda stream: (stream.key, stream.offset))
    total = sum(stream.end - stream.offset for stream in listed)
    for stream in listed if 2 * total <= usable_memory() else ():
        # Damage is for the read that needs those very bytes to report.
        with suppress(DamagedFileError):
            if (mapped := files.mapped(stream)) is None:
                return
            for part in (mapped.sums, mapped.data):
                for start in range(0, len(part), _PIECE_BYTES):
                    piece = part[start : start + _PIECE_BYTES]
                    yield piece, len(piece) / total
