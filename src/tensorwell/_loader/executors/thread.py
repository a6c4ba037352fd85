"""Tasks on threads of this process. Reading, decoding and most of NumPy release the GIL."""

import threading

from tensorwell._core.memory.buffers import Spares, using_spares
from tensorwell._core.memory.cache import Cache, using_cache
from tensorwell._loader.executors.base import Executor, usable_cores
from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task

# Beyond this, threads mostly wait for the GIL. Those of a costly source wait for its bytes instead.
_MOST_THREADS = 8
_FEWEST_COSTLY_THREADS = 4


class ThreadExecutor(Executor):
    def __init__(self, job: Job, workers: int | None) -> None:
        super().__init__(job, workers)
        self._cache = Cache(job.cache_bytes)
        self._spares = self._new_spares()

    def default_workers(self) -> int:
        fewest = _FEWEST_COSTLY_THREADS if self.job.node.costly else 1
        return max(fewest, min(usable_cores(), _MOST_THREADS))

    def run(self, worker: int, task: Task, cancelled: threading.Event) -> Outcome:
        with using_cache(self._cache), using_spares(self._spares):
            return self.job.run(task, cancelled)

    def close(self) -> None:
        self._cache.clear()
        self._spares.close()
        self._spares = self._new_spares()

    def _new_spares(self) -> Spares:
        # Lent or idle, they stay in the half of the loader's memory that is not the cache's.
        return Spares(self.job.spare_bytes, remembered=self.job.cache_bytes)
