"""Locking that survives a fork."""

import os
import threading
from collections.abc import Callable
from typing import Any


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
