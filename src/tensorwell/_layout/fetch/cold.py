"""Reading from the disk rather than from the page cache: noticing it, and getting it over with."""

import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from tensorwell._layout.fetch.files import DamagedFileError, DataFiles
from tensorwell._layout.grid.segments import Stream
from tensorwell._storage.mapping import usable_memory, will_need
from tensorwell._util.arrays import Array

_WHOSE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
# A read whose rows were advised earlier touches no disk itself, so one such proves nothing.
_WARM_READS_TO_STOP = 6
_SHARE_BEFORE_SWEEPING = 0.01
_SWEPT_PER_ROW = 32
_PATIENCE_SECONDS = 0.005
_PIECE_BYTES = 4 << 20


def blocks_read() -> int:
    return resource.getrusage(_WHOSE).ru_inblock


class DiskWatch:
    """Advice costs a system call a row, several times more than copying a row from memory."""

    def __init__(self) -> None:
        self._patience = 1

    @property
    def was_used(self) -> bool:
        """Whether the last read used the disk."""
        return self._patience == _WARM_READS_TO_STOP

    @property
    def is_cold(self) -> bool:
        return self._patience > 0

    def observe(self, before: int) -> None:
        """Note whether this thread has used the disk since `blocks_read()` was `before`."""
        cold = blocks_read() != before
        self._patience = _WARM_READS_TO_STOP if cold else max(self._patience - 1, 0)


class Sweep:
    """Reads streams from end to end, which a disk does many times faster than row by row.

    It starts once a hundredth of the rows have been wanted from the disk, and then keeps in
    proportion to them, so that a job which wants few rows pays little. Streams that would take over
    half of the memory are left alone, since they would push each other out. Thread-safe.
    """

    def __init__(self, files: DataFiles, streams: Callable[[], list[Stream]], rows: int) -> None:
        self._rows, self._cold_rows, self._swept = max(rows, 1), 0, 0.0
        self._pieces = _pieces(files, streams)
        self._turn = threading.Lock()

    def keep_up(self, rows: int) -> None:
        """Count rows that will come from the disk, and sweep as much as they have earned."""
        self._cold_rows += rows
        while (piece := self._next_piece()) is not None:
            will_need(piece)

    def _next_piece(self) -> Array | None:
        # Not waited for long: a fork or an interrupt can leave it held.
        if not self._turn.acquire(timeout=_PATIENCE_SECONDS):
            return None
        try:
            share = self._cold_rows / self._rows
            if share < _SHARE_BEFORE_SWEEPING or self._swept >= share * _SWEPT_PER_ROW:
                return None
            piece, portion = next(self._pieces, (None, 0.0))
            self._swept += portion
            return piece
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
