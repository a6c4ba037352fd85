"""A remote stream's copy in the disk cache, filled as its blocks are fetched."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._layout.grid.segments import BLOCK, Stream
from tensorwell._storage.disk_cache import CacheFile, DiskCache

_FETCHED = 0xA5


class Mirror:
    """The file holds the stream as the store does, and then a mark for each block that was fetched.

    Marks only save requests. Every process checks a block itself before it uses it, and a checksum
    is tied to its place, so a kill, a power cut or damage costs no more than fetching again.
    """

    def __init__(self, file: CacheFile, stream: Stream) -> None:
        self._file, self.stream = file, stream
        self._marks_at = stream.end - stream.offset
        self.data = file.data[: stream.stored]
        self.sums = file.data[stream.stored : self._marks_at]
        self.checked: Array = np.zeros(stream.blocks, dtype=np.uint8)
        self._marks = file.data[self._marks_at :]
        self.is_writable = True

    @classmethod
    def open(cls, cache: DiskCache, stream: Stream) -> "Mirror | None":
        name = f"{stream.transaction.hex()}-{stream.number}-{stream.offset}"
        file = cache.open(name, stream.stored + 9 * stream.blocks) if stream.stored > 0 else None
        return cls(file, stream) if file else None

    def lacking(self, blocks: Ints) -> Ints:
        return blocks.compress((self._marks[blocks] != _FETCHED) & (self.checked[blocks] == 0))

    def fill(self, first: int, stop: int, fetch: Callable[[int, int], tuple[Any, bytes]]) -> None:
        """`fetch` gives a run's checked bytes and their checksums."""
        # Neighbouring runs share their end blocks, which is no reason to take turns.
        inset = int(stop - first > 2)
        with self._file.claiming(first + inset, stop - first - 2 * inset) as claim:
            lacking = self.lacking(np.arange(first, stop))
            if not len(lacking) or not self.is_writable:
                return
            first, stop = lacking.item(0), lacking.item(-1) + 1
            data, sums = fetch(first, stop)
            marks = self._marks_at + first, bytes([_FETCHED]) * (stop - first)
            if claim.write([(first * BLOCK, data), (self.stream.stored + 8 * first, sums), marks]):
                self.checked[first:stop] = 1
            else:
                self.is_writable = False

    def distrust(self) -> None:
        """Something here is damaged: forget every block that this process has not found sound."""
        with self._file.claiming(0, 1) as claim:
            self.is_writable &= claim.write([(self._marks_at, self.checked * np.uint8(_FETCHED))])
