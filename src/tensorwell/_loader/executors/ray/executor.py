"""Tasks on the cluster that Ray is connected to, with one actor for each worker.

A task's batches depend on nothing but the job and the task. So when an actor or its node is lost,
a new actor runs the task again, and no row is lost or repeated.
"""

import math
import threading
from concurrent import futures
from contextlib import suppress
from functools import cache
from typing import Any

from tensorwell._core.memory.cache import Cache, using_cache
from tensorwell._loader.executors.base import Executor
from tensorwell._loader.executors.ray.connection import Connection, connected_ray
from tensorwell._loader.executors.ray.transport import Parcel, open_on_worker, pack_for_workers
from tensorwell._loader.executors.remote_errors import portable
from tensorwell._loader.executors.seeding import run_seeded
from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task
from tensorwell.errors import SchemaError, StateError, WorkerError

_PURPOSE = 'executor="ray"'
_POLL_SECONDS = 0.05
_MOST_ACTORS = 32
_ATTEMPTS = 4


class LoaderWorker:
    """The actor."""

    def __init__(self, parcel: Parcel, cache_bytes: int) -> None:
        self._parcel, self._cache = parcel, Cache(cache_bytes)
        self._job: Job | None = None

    def run(self, task: Task) -> Parcel:
        try:
            with using_cache(self._cache):
                self._job = job = self._job or open_on_worker(self._parcel)
                outcome = run_seeded(job, task)
            if outcome.error is not None:
                outcome = outcome._replace(error=portable(outcome.error))
            return Parcel.of(outcome)
        except BaseException as error:
            return Parcel.of(Outcome([], 0.0, portable(error)))


@cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(LoaderWorker)


def _placement(ray: Any, slot: int) -> dict[str, Any]:
    """Options that deal the slots out to the nodes, in proportion to their CPUs.

    An actor reserves no CPU, or an idle training loader would keep an evaluation loader waiting for
    ever. So Ray cannot tell which nodes are busy, and left to itself picks at random.
    """
    cpus = {n["NodeID"]: math.ceil(n["Resources"].get("CPU", 0)) for n in ray.nodes() if n["Alive"]}
    seats = sorted((seat / count, node) for node, count in cpus.items() for seat in range(count))
    if not seats:
        return {}  # Ray's default waits for a node with a CPU, and asks the autoscaler for one.
    affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    # Ray ignores a soft affinity of an actor that reserves nothing.
    return {"num_cpus": 0, "scheduling_strategy": affinity(seats[slot % len(seats)][1], soft=False)}


class _Pool:
    """The actors of one connection, and the job, which is stored once for them all.

    Ray ends the actors by itself once the pool is garbage, or its process has gone.
    """

    def __init__(self, job: Job, workers: int) -> None:
        self.connection = Connection(_PURPOSE)
        self._cache_bytes = job.cache_bytes // workers
        self._first_slot = job.batching.rank * workers
        self._actors: dict[int, Any] = {}
        parcel = pack_for_workers(job, "The dataset")
        with self.connection.held() as ray:
            self._job = ray.put(parcel)

    def run(self, worker: int, attempt: int, task: Task, cancelled: threading.Event) -> Outcome:
        with self.connection.held() as ray:
            if worker not in self._actors:
                # Each attempt tries another node, as one that has died may still be listed.
                placement = _placement(ray, self._first_slot + worker + attempt)
                actor_class = _actor_class(ray).options(**placement)
                self._actors[worker] = actor_class.remote(self._job, self._cache_bytes)
            reply = self._actors[worker].run.remote(task)
            future = reply.future()
        while not futures.wait([future], _POLL_SECONDS).done:
            if cancelled.is_set():
                return Outcome([], 0.0)
            self.connection.check()
        outcome: Outcome = future.result().copied()
        return outcome

    def dismiss(self, worker: int) -> None:
        if (actor := self._actors.pop(worker, None)) is not None:
            with suppress(StateError), self.connection.held() as ray:
                ray.kill(actor)

    def end(self) -> None:
        for worker in list(self._actors):
            self.dismiss(worker)
        self._job = None  # A traceback may go on holding the pool.


class RayExecutor(Executor):
    def __init__(self, job: Job, workers: int | None) -> None:
        if workers == 0:
            raise SchemaError(f"{_PURPOSE} needs 1 or more workers, not 0.")
        connected_ray(_PURPOSE)
        super().__init__(job, workers)
        self._pool: _Pool | None = None
        self._lock = threading.Lock()

    def default_workers(self) -> int:
        cpus = int(connected_ray(_PURPOSE).cluster_resources().get("CPU", 0))
        return max(1, min(cpus // self.job.batching.world_size, _MOST_ACTORS))

    def run(self, worker: int, task: Task, cancelled: threading.Event) -> Outcome:
        errors = connected_ray(_PURPOSE).exceptions
        with self._lock:
            if self._pool is None or not self._pool.connection.is_open():
                self._pool = _Pool(self.job, self.workers)
            pool = self._pool
        for attempt in range(_ATTEMPTS):
            try:
                return pool.run(worker, attempt, task, cancelled)
            except (
                errors.RayActorError,
                errors.ActorUnschedulableError,
                errors.ObjectLostError,
                errors.OutOfMemoryError,
            ) as error:
                reason = str(error)
                pool.dismiss(worker)
        raise WorkerError(
            f"{_ATTEMPTS} Ray workers in turn died at position {task.start.position} of epoch "
            f"{task.start.epoch}. If their nodes ran out of memory, use fewer workers; if a "
            f'transform crashed, executor="thread" shows where. Ray said of the last: {reason}'
        )

    def release(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.end()
