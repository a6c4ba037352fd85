"""Writes one transaction's data files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from tensorwell._core.values.dtypes import Array
from tensorwell._kernel import checksums
from tensorwell._layout.fetch.files import DataFiles
from tensorwell._layout.grid.segments import BLOCK, STREAM_ALIGNMENT, Stream, file_key
from tensorwell.errors import StorageError

_SHARED_BELOW = 4 << 20
_SHARED_FILE_BYTES = 16 << 20


def _with_checksums(data: Array, stream: Stream) -> Iterator[object]:
    yield data
    yield checksums(data, BLOCK, stream.seed)  # Worked out while the disk takes the data.


class FileWriter:
    """A large stream gets a file at once. Small ones wait in memory, to share one."""

    def __init__(self, files: DataFiles, transaction: bytes) -> None:
        self._files = files
        self._transaction = transaction
        self._count = 0
        self._written: list[str] = []
        self._shared = bytearray()
        self._shared_number: int | None = None

    def write(self, buffers: Sequence[Array], size: int, chunk: int = 0) -> Stream:
        """Store the bytes in `buffers`, which stand for `size` bytes."""
        data = buffers[0] if len(buffers) == 1 else np.concatenate(buffers)
        if len(data) >= _SHARED_BELOW:
            stream = Stream(self._transaction, self._next_number(), chunk, 0, len(data), size)
            self._put(stream.key, _with_checksums(data, stream))
            return stream
        if len(self._shared) + len(data) > _SHARED_FILE_BYTES:
            self._flush()
        if self._shared_number is None:
            self._shared_number = self._next_number()
            key = file_key(self._transaction, self._shared_number)
            self._files.unwritten[key] = self._waiting
        alignment = BLOCK if len(data) >= 16 * BLOCK else STREAM_ALIGNMENT
        self._shared += bytes(-len(self._shared) % alignment)
        offset = len(self._shared)
        stream = Stream(self._transaction, self._shared_number, chunk, offset, len(data), size)
        self._shared += data.data
        self._shared += checksums(self._shared[offset:], BLOCK, stream.seed)
        return stream

    def finish(self) -> None:
        """Make every stream durable."""
        self._flush()
        self._files.store.sync(self._written)

    def discard(self) -> None:
        """Remove what was written. Whatever cannot be removed now is left for `gc`."""
        self._close_shared()
        with suppress(StorageError):
            self._files.store.delete(self._written)

    def _next_number(self) -> int:
        self._count += 1
        return self._count - 1

    def _put(self, key: str, buffers: Iterable[object]) -> None:
        self._written.append(key)
        try:
            self._files.store.put(key, buffers)
        except BaseException:
            # The transaction may catch this and go on, so leave nothing that is half written.
            self._written.pop()
            with suppress(StorageError):
                self._files.store.delete([key])
            raise

    def _waiting(self, stream: Stream) -> bytes | None:
        shared, number = self._shared, self._shared_number
        # A forked child has the buffer as it was at the fork. Later streams are only in the file.
        is_here = number == stream.number and stream.end <= len(shared)
        return bytes(shared[stream.offset : stream.end]) if is_here else None

    def _flush(self) -> None:
        if self._shared_number is not None:
            try:
                self._put(file_key(self._transaction, self._shared_number), [self._shared])
            except BaseException:
                # The traceback holds views of the buffer, which would keep it from growing.
                self._shared = self._shared.copy()
                raise
            self._close_shared()

    def _close_shared(self) -> None:
        if self._shared_number is not None:
            self._files.unwritten.pop(file_key(self._transaction, self._shared_number), None)
        self._shared_number, self._shared = None, bytearray()
