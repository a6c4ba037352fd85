"""This process's connection to Ray, which its user opens, and may end at any moment."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorwell._core.support.extras import require
from tensorwell.errors import StateError

_POLL_SECONDS = 0.05


def connected_ray(purpose: str) -> Any:
    """The `ray` module. Call this before each use: unconnected, most of Ray starts a cluster."""
    ray = require("ray", "ray", purpose)
    if not ray.is_initialized():
        raise StateError(
            f"{purpose} needs a Ray cluster, but this process is not connected to one; call "
            "ray.init(address=...) first, or ray.init() for a cluster on this machine."
        )
    return ray


class Connection:
    """One connection, for threads that work beside the user's.

    A call into Ray that overlaps `ray.shutdown` can end the process without a word. So calls are
    made within `held`, and none of them waits for a worker.
    """

    def __init__(self, purpose: str) -> None:
        self._ray, self._pid = connected_ray(purpose), os.getpid()
        # Ray has no public hook that runs before a shutdown, but holds this lock during one.
        internals = sys.modules.get("ray._private.worker")
        self._lock = getattr(internals, "_connect_or_shutdown_lock", threading.RLock())
        with self._locked():
            self._identity = self._current()

    def _current(self) -> object:
        context = self._ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _require(self, condition: bool) -> None:
        if not condition:
            raise StateError(
                "Ray was shut down during this pass; connect again, and iterate the loader again."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._require(os.getpid() == self._pid)
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            self._require(self._ray.is_initialized())
        try:
            self._require(self._ray.is_initialized())
            yield
        finally:
            self._lock.release()

    @contextmanager
    def held(self) -> Iterator[Any]:
        """The `ray` module, which stays connected until the block ends. Else `StateError`."""
        with self._locked():
            self._require(self._current() == self._identity)
            yield self._ray

    def check(self) -> None:
        with self.held():
            pass

    def is_open(self) -> bool:
        try:
            self.check()
        except StateError:
            return False
        return True
