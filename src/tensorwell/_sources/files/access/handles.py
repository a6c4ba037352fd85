"""Open files, bounded in number, that notice a change and survive a fork."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Array
from tensorwell._sources.files.access.failures import changed
from tensorwell._sources.files.access.locks import ProcessLock
from tensorwell._storage import mapping

MOST_OPEN = 64
_WORTH_A_MAP = 16 << 10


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
            raise changed(self.path)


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


def map_file(path: str) -> Array:
    """The file's bytes. What is read from them can be kept, as they hold no descriptor."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= _WORTH_A_MAP:
            return np.frombuffer(file.read(), np.uint8)
        mapped = mapping.map_file(file.fileno())
        return np.asarray(np.memmap(file, mode="r")) if mapped is None else mapped
