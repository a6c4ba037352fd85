"""`contextmanager`, for clean-up that Ctrl-C must not skip.

An interrupt at the end of `__enter__` or the start of `__exit__` leaves the generator suspended,
and a traceback that is kept, as a notebook's is, keeps it so. But a `with` statement looks its
`__exit__` up first, and drops it however the statement ends. So each lookup gives a new object,
which no frame refers to, and the generator is closed when that object goes.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from tensorwell._util.frames import upwards
from tensorwell.errors import SchemaError, StateError

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _WatchedExit:
    def __get__(self, manager: "Guarded[Any] | None", _: object = None) -> Callable[..., None]:
        if manager is None:
            return Guarded._exit
        bound = partial(Guarded._exit, manager)
        manager._last_exit = weakref.ref(bound)
        return bound


class Guarded(Generic[T]):
    """Entered by hand or by an `ExitStack`, it is an ordinary context manager."""

    __exit__ = _WatchedExit()

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._inner = make, make()
        self._last_exit: Callable[[], object] = lambda: None
        self._watch: object = None

    def __enter__(self) -> T:
        if self._last_exit() is not None:
            generator = self._inner.gen
            self._watch = weakref.ref(self._last_exit(), lambda _: generator.close())
        try:
            return cast(T, self._inner.__enter__())
        except KeyboardInterrupt:
            self._inner.gen.close()
            raise

    def _exit(self, kind: object, error: object, traceback: object) -> Any:
        if kind is None and self._inner.gen.gi_frame is None:
            raise StateError("This block has already ended; use it in one `with` statement.")
        suppressed = self._inner.__exit__(kind, error, traceback)
        self._watch = None  # Python would drop an interrupt that landed in the callback.
        return suppressed

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise SchemaError(
                f"{function!r:.80} is a generator, which would run after the block has ended; "
                "put the `with` statement inside it."
            )

        def within(*args: Any, **kwargs: Any) -> Any:
            with Guarded(self._make):
                return function(*args, **kwargs)

        async def awaiting_within(*args: Any, **kwargs: Any) -> Any:
            with Guarded(self._make):
                return await function(*args, **kwargs)

        is_async = inspect.iscoroutinefunction(function)
        return cast(F, wraps(function)(awaiting_within if is_async else within))


def entering_frame() -> FrameType:
    """The frame of the `__enter__` that is running the caller's generator."""
    code = Guarded.__enter__.__code__
    return next(frame for frame in upwards(sys._getframe(1)) if frame.f_code is code)


def guarded(generator: Callable[P, Iterator[T]]) -> Callable[P, Guarded[T]]:
    make = contextmanager(generator)

    @wraps(generator)
    def manager(*args: P.args, **kwargs: P.kwargs) -> Guarded[T]:
        return Guarded(partial(make, *args, **kwargs))

    return manager
