"""What an executor provides, and the one that runs tasks on threads of this process."""

import os
import threading
from abc import ABC, abstractmethod

from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task
from tensorwell._util.buffers import BufferPool, using_pool
from tensorwell._util.cache import Cache, using_cache

# Beyond this, threads mostly wait for the GIL. Those of a costly source wait for its bytes instead.
_MOST_THREADS = 8
_FEWEST_COSTLY_THREADS = 4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Executor(ABC):
    """Runs a job's tasks. The loader keeps it from epoch to epoch.

    The loader starts `workers` threads, and each calls `run` with its own number, for one task at
    a time; with 0 workers the consumer calls it. So an executor whose work happens elsewhere only
    waits there for the reply. Order, prefetching and memory are the loader's concern.
    """

    def __init__(self, job: Job, workers: int | None) -> None:
        """Starts nothing. `workers` is None if the executor may choose."""
        self.job = job
        self.workers = self.default_workers() if workers is None else workers

    @abstractmethod
    def default_workers(self) -> int: ...

    @abstractmethod
    def run(self, worker: int, task: Task, cancelled: threading.Event) -> Outcome:
        """What `job.run(task)` gives. Once `cancelled` is set, return anything, soon."""

    def release(self) -> None:  # noqa: B027
        """End whatever `run` has started. It is called while no `run` is, and more may follow."""

    def close(self) -> None:
        """As `release`, and drop what is cached."""
        self.release()


class ThreadExecutor(Executor):
    def __init__(self, job: Job, workers: int | None) -> None:
        super().__init__(job, workers)
        self._cache = Cache(job.cache_bytes)
        self._spares = self._new_spares()

    def default_workers(self) -> int:
        fewest = _FEWEST_COSTLY_THREADS if self.job.node.costly else 1
        return max(fewest, min(usable_cores(), _MOST_THREADS))

    def run(self, worker: int, task: Task, cancelled: threading.Event) -> Outcome:
        with using_cache(self._cache), using_pool(self._spares):
            return self.job.run(task, cancelled)

    def close(self) -> None:
        self._cache.clear()
        self._spares.close()
        self._spares = self._new_spares()

    def _new_spares(self) -> BufferPool:
        # Lent or idle, they stay in the half of the loader's memory that is not the cache's.
        return BufferPool(self.job.spare_bytes, remembered=self.job.cache_bytes)
