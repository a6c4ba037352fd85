"""Named stages of some work: how long each took, and which one an error came from."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DECODE = "decode"
_MARK = "_tensorwell_stage"


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[Hashable, float] = defaultdict(float)
        self.running = False


_current: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def timing_stages() -> Iterator[dict[Hashable, float]]:
    """The seconds of each stage that this thread runs within the block."""
    token = _current.set(watch := _Stopwatch())
    try:
        yield watch.seconds
    finally:
        _current.reset(token)


class Timed:
    """A block of work. One within another counts as part of the outer."""

    __slots__ = ("_began", "_key", "_watch")

    def __init__(self, key: Hashable) -> None:
        self._key = key

    def __enter__(self) -> None:
        watch = _current.get()
        self._watch = None if watch is None or watch.running else watch
        if self._watch is not None:
            self._watch.running, self._began = True, time.perf_counter()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._watch is not None:
            self._watch.seconds[self._key] += time.perf_counter() - self._began
            self._watch.running = False
        if error is not None:
            vars(error)[_MARK] = self._key


def stage_of(error: BaseException) -> Hashable | None:
    """The stage that the error came from, or that of the one in whose place it was raised."""
    return next((vars(each)[_MARK] for each in chain_of(error) if _MARK in vars(each)), None)


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised `from`; not one that a caller was handling."""
    while error is not None:
        yield error
        error = error.__context__ if error.__suppress_context__ else None
