"""Temporary space for data that cannot be read in place."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tensorwell._util.locks import ProcessLock
from tensorwell._util.pickling import Extents, Parcel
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

    @contextmanager
    def _appending(self) -> Iterator[tuple[int, IO[bytes]]]:
        with self._lock, writing_scratch():
            # A forked child reads its parent's file, and writes only its own.
            owner = os.getpid()
            if owner not in self._files:
                self._files[owner] = tempfile.TemporaryFile(prefix="tensorwell-")  # noqa: SIM115
            self._files[owner].seek(0, os.SEEK_END)
            yield owner, self._files[owner]
            self._files[owner].flush()

    def _add(self, data: Any) -> Address:
        with self._appending() as (owner, file):
            return owner, file.tell(), file.write(data)

    def extend(self, pieces: Iterator[Any]) -> Address:
        """Store buffers end to end, aligned for any dtype, as one."""
        with self._lock:
            owner, start, _ = self._add(b"\0")
            start += 1 + self._add(bytes(-(start + 1) % 64))[2]
            return owner, start, sum(self._add(piece)[2] for piece in pieces)

    def get(self, address: Address) -> memoryview:
        owner, start, size = address
        mapped = self._maps.get(owner)
        if mapped is None or len(mapped) < start + size:
            descriptor = self._files[owner].fileno()
            mapped = self._maps[owner] = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        return memoryview(mapped)[start : start + size]

    def read(self, address: Address, start: int, count: int) -> bytes:
        return os.pread(self._files[address[0]].fileno(), count, address[1] + start)

    def save(self, value: Any) -> tuple[int, Extents]:
        """Store decoded columns. Only this process and its forks can reach the pickle."""
        with self._appending() as (owner, file):
            return owner, Parcel.of(value, with_code=False).write(file.fileno(), file.tell())

    def load(self, saved: tuple[int, Extents]) -> Any:
        """A copy of what `save` stored: a map would hold a descriptor as long as it is cached."""
        return Parcel.read(self._files[saved[0]].fileno(), saved[1]).opened()


def _close_all(files: dict[int, IO[bytes]]) -> None:
    for file in files.values():
        file.close()
