"""Threads that wait for the network. They exist only while there is work."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_EXIT_SECONDS = 2.0


class PoolTask(Generic[T]):
    """Runs once, on whichever thread gets to it first."""

    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._unclaimed = [work]
        self._error: BaseException | None = None
        self._done = threading.Event()

    def _claim(self) -> Callable[[], T] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None

    def run(self) -> None:
        if work := self._claim():
            try:
                self._value = work()
            except BaseException as error:
                self._error = error
            finally:
                self._done.set()

    def cancel(self) -> None:
        """Only for a task whose result nobody will ask for."""
        self._claim()

    def result(self) -> T:
        """Runs it here if nobody has begun, so tasks that wait for tasks cannot fill a pool."""
        self.run()
        self._done.wait()
        if self._error is not None:
            raise self._error
        return self._value


class Pool:
    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[PoolTask[Any]] = deque()
        self._threads: set[threading.Thread] = set()

    def submit(self, task: PoolTask[Any]) -> None:
        with self._lock:
            self._queue.append(task)
            if len(self._threads) >= self._most_threads:
                return
            thread = threading.Thread(target=self._work, name="tensorwell-requests", daemon=True)
            self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # There are no more threads; whoever needs the task will run it.
            self._threads.discard(thread)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """All at once. After an error, what has not begun is left undone."""
        if len(items) == 1:
            return [function(items[0])]
        tasks = [PoolTask(partial(function, item)) for item in items]
        try:
            for task in tasks[1:]:
                self.submit(task)
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads.discard(threading.current_thread())
                    return
                task = self._queue.popleft()
            task.run()
            del task

    def _wind_down(self, deadline: float) -> None:
        with self._lock:
            self._queue.clear()
            threads = list(self._threads)
        for thread in threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))


def _reset_after_fork() -> None:
    for pool in _pools:
        pool._reset()


def _wind_down() -> None:
    # A thread that comes back from native code while Python shuts down can crash the process.
    deadline = time.monotonic() + _EXIT_SECONDS
    for pool in list(_pools):
        pool._wind_down(deadline)


_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_after_fork)
atexit.register(_wind_down)
