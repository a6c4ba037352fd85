"""What an executor provides."""

import os
import threading
from abc import ABC, abstractmethod

from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task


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
