"""Temporary space for data that cannot be read in place."""

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tensorwell._util.arrays import Array
from tensorwell._util.locks import ProcessLock
from tensorwell.errors import StorageError

#: In scratch space: the process that wrote it, the offset and the size.
Address = tuple[int, int, int]


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot unpack data into {tempfile.gettempdir()!r} ({error.strerror}); set TMPDIR to "
            "a folder with more room, or ingest the files into a database."
        ) from error


class Scratch:
    """A nameless temporary file that grows. It goes when this object does, or the process."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._files: dict[int, IO[bytes]] = {}
        self._maps: dict[int, mmap.mmap] = {}
        weakref.finalize(self, _close_all, self._files)

    def add(self, data: Any) -> Address:
        """Store a buffer of bytes, and return its address for `get`."""
        view = memoryview(data)
        with self._lock, writing_scratch():
            # A forked child reads its parent's file, and writes only its own.
            owner = os.getpid()
            if owner not in self._files:
                self._files[owner] = tempfile.TemporaryFile(prefix="tensorwell-")  # noqa: SIM115
            file = self._files[owner]
            start = file.seek(0, os.SEEK_END)
            file.write(view)
            file.flush()
            return owner, start, len(view)

    def extend(self, pieces: Iterator[Any]) -> Address:
        """Store buffers end to end, aligned for any dtype, as one."""
        with self._lock:
            owner, start, _ = self.add(b"\0")
            start += 1 + self.add(bytes(-(start + 1) % 64))[2]
            return owner, start, sum(self.add(piece)[2] for piece in pieces)

    def get(self, address: Address) -> memoryview:
        owner, start, size = address
        mapped = self._maps.get(owner)
        if mapped is None or len(mapped) < start + size:
            descriptor = self._files[owner].fileno()
            mapped = self._maps[owner] = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        return memoryview(mapped)[start : start + size]

    def save(self, columns: Any) -> list[Address]:
        """Store decoded columns. Only this process and its forks can reach the pickle."""
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(columns, 5, buffer_callback=buffers.append)
        return [self.add(head), *(self.add(buffer.raw()) for buffer in buffers)]

    def load(self, addresses: list[Address]) -> Any:
        """A copy of what `save` stored: a map would hold a descriptor as long as it is cached."""
        head, *buffers = (self._copy(*address) for address in addresses)
        return pickle.loads(head.data, buffers=buffers)

    def _copy(self, owner: int, start: int, size: int) -> Array:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            done += os.preadv(self._files[owner].fileno(), [data[done:].data], start + done)
        return data


def _close_all(files: dict[int, IO[bytes]]) -> None:
    for file in files.values():
        file.close()
