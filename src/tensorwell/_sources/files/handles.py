"""Open files, bounded in number, and scratch space for what cannot be read in place."""

import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from tensorwell._core.dtypes import Array
from tensorwell.errors import StateError, StorageError

MOST_OPEN = 64
#: In scratch space: the process that wrote it, the offset and the size.
Address = tuple[int, int, int]


class ProcessLock:
    """A lock that is free in a forked child, whichever thread of the parent held it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


class Once:
    """Calls `make` when first called, and keeps the result."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._lock = make, ProcessLock()
        self._value: Any = None

    def __call__(self) -> Any:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value


class Stamp:
    """Notices when a file is no longer the one that was first opened."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen = self._look()

    def _look(self) -> tuple[int, int] | None:
        if os.path.isdir(self.path):
            return None
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if self._look() != self._seen:
            raise StateError(f"{self.path!r} changed after it was opened; open it again.")


_open_lock = ProcessLock()
_open: "OrderedDict[int, weakref.ref[Handle]]" = OrderedDict()
# Closing what a parent opened can wait for threads that a forked child does not have.
_inherited: list[Any] = []


class Handle:
    """Calling it gives `opener(path)`, opened again after a fork or a time among the least used.

    An object closes when its last user lets go of it, so a read in progress is never cut off.
    """

    def __init__(self, path: str, opener: Callable[[str], Any]) -> None:
        self.stamp, self._opener = Stamp(path), opener
        self._value: Any = None
        self._process = os.getpid()

    def __call__(self) -> Any:
        with _open_lock:
            if self._process != os.getpid():
                _inherited.append(self._value)
                self._value, self._process = None, os.getpid()
            value = self._value
            if value is None:
                self.stamp.check()
                value = self._value = self._opener(self.stamp.path)
                _open[id(self)] = weakref.ref(self)
            if id(self) in _open:
                _open.move_to_end(id(self))
            while len(_open) > MOST_OPEN:
                oldest = _open.popitem(last=False)[1]()
                if oldest is not None and oldest._process == self._process:
                    oldest._value = None
            return value


def map_file(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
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
