"""One Ray task for each file, a bounded number at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from tensorwell._loader.executors.ray.transport import Parcel
from tensorwell._loader.executors.remote_errors import portable
from tensorwell.errors import WorkerError

# Enough to keep any cluster busy, and to show an autoscaler the demand.
MOST_PENDING = 1024


def _attempt(function: Callable[..., Any], *arguments: Any) -> Parcel:
    # Raised here, an error would reach the caller inside one of Ray's, and without its notes.
    try:
        return Parcel.of(function(*arguments))
    except Exception as error:
        return Parcel.of(portable(error))


@cache
def _remote(ray: Any) -> Any:
    return ray.remote(_attempt)


class Tasks:
    def __init__(self, ray: Any, concurrency: int, remote_args: Mapping[str, Any]) -> None:
        self._ray, self._concurrency = ray, concurrency
        self._task = _remote(ray).options(**{"name": "tensorwell.ray.ingest", **remote_args})

    def each(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[str, Any]]:
        """The path of each call's first argument, a `Unit`, with its result or error, as they end.

        Closing the iterator cancels the calls that are left.
        """
        ray, waiting = self._ray, iter(calls)
        pending: dict[Any, str] = {}
        try:
            while True:
                for call in islice(waiting, self._concurrency - len(pending)):
                    pending[self._task.remote(function, *call)] = call[0].path
                if not pending:
                    return
                (reply,), _ = ray.wait(list(pending))
                path = pending.pop(reply)
                try:
                    result = ray.get(reply).copied()
                except ray.exceptions.RayError as error:
                    result = WorkerError(f"Ray could not finish the task for {path!r}: {error}")
                yield path, result
        finally:
            for reply in pending if ray.is_initialized() else ():
                ray.cancel(reply)
