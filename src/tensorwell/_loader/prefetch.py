"""Threads that work on the coming tasks, whose batches come back in order."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from tensorwell._dataset.structure import Flat
from tensorwell._loader.executors import Executor
from tensorwell._loader.pacing import Pacer
from tensorwell._loader.schedule import Cursor, Task
from tensorwell._model.columns import column_bytes, row_count
from tensorwell.errors import StateError


def _never_preempt() -> None:
    """Keeps this thread's share of the CPU, but stops it displacing the consumer that wakes it."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Group:
    """One task, and once `done` is released, its batches up to the one that raised `error`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.batches: list[Any] = []
        self.rows = self.nbytes = 0
        self.seconds = 0.0
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


class Prefetcher:
    """Runs the steps from `start` until `stop_epoch` begins, or for ever.

    The consumer alone decides what is submitted, so a slow one holds everything else back.
    `prepare` turns a chunk into batches, on the worker threads.
    """

    def __init__(
        self,
        executor: Executor,
        pacer: Pacer,
        prepare: Callable[[Flat], Iterable[Any]],
        start: Cursor,
        stop_epoch: int | None,
    ) -> None:
        self._executor, self._pacer, self._prepare = executor, pacer, prepare
        self._schedule = executor.job.schedule
        self._next, self._stop_epoch = self._schedule.after(start, 0), stop_epoch
        self._pending: deque[Group] = deque()
        self._queue: SimpleQueue[Group | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._cancelled = threading.Event()
        self._submitting = threading.RLock()
        self._pid = os.getpid()
        self.waited = 0.0

    def _start_threads(self) -> None:
        if self._threads or self._cancelled.is_set():
            return
        _started.add(self)
        for number in range(self._executor.workers):
            name = f"tensorwell-loader-{number}"
            thread = threading.Thread(target=self._work, args=[number], name=name, daemon=True)
            self._threads.append(thread)
            thread.start()

    def _submit(self) -> None:
        # A map that holds the GIL would keep later threads from starting, so they all start before
        # any work. Plain reads do not, and the first thread then works while the others start.
        if not self._executor.job.node.plain:
            self._start_threads()
        while len(self._pending) < self._pacer.depth and self._next.epoch != self._stop_epoch:
            group = Group(Task(self._next, self._pacer.next_steps(self._next)))
            self._next = self._schedule.after(*group.task)
            self._pending.append(group)
            if self._executor.workers:
                self._queue.put(group)
            if self._next.epoch == self._stop_epoch:
                self._queue.put(None)
        self._start_threads()

    def _work(self, number: int) -> None:
        _never_preempt()
        while (group := self._queue.get()) is not None:
            self._fill(group, number)
            del group
        self._queue.put(None)

    def _fill(self, group: Group, number: int) -> None:
        try:
            if self._cancelled.is_set():
                return
            chunks, group.seconds, group.error = self._executor.run(
                number, group.task, self._cancelled
            )
            for chunk in chunks:
                group.rows += row_count(next(iter(chunk.values())))
                group.nbytes += sum(map(column_bytes, chunk.values()))
                group.batches += self._prepare(chunk)
        except BaseException as error:
            group.error = error
        finally:
            group.done.release()

    def take(self) -> Group | None:
        """The next group, or None at the end and once stopped."""
        if os.getpid() != self._pid:
            raise StateError("This pass began before a fork; iterate the loader again here.")
        began = time.perf_counter()
        with self._submitting:
            if not self._pending:
                self._submit()
            # A signal handler can stop this thread in the middle of submitting.
            if not self._pending or self._cancelled.is_set():
                return None
            group = self._pending.popleft()
        if not self._threads:
            self._fill(group, 0)
        group.done.acquire()
        self.waited += time.perf_counter() - began
        if group.error is None and not self._cancelled.is_set():
            self._pacer.observe(group.task.steps, group.nbytes, group.seconds)
            with self._submitting:
                self._submit()
        return None if self._cancelled.is_set() else group

    def stop(self) -> None:
        """Ends the threads, once each has finished the batch that it is on. Thread-safe."""
        if os.getpid() != self._pid or self._cancelled.is_set():
            return
        with self._submitting:
            self._cancelled.set()
            self._stop_epoch = self._next.epoch
            self._queue.put(None)
            self._pending.clear()
        # Garbage collection can end an iteration from any thread, even one of these.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                if thread.ident is not None:
                    thread.join()


_started: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A thread that is inside a native library when the interpreter goes can abort the process.
    for prefetcher in list(_started):
        prefetcher.stop()
