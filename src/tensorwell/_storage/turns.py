"""Writers on one machine take turns, so that few of them sync a record that will lose its race.

This only saves work. The race still decides every commit, and nobody waits long for a turn, so a
writer that is stopped while it has one holds no other up. A writer whose commit takes so long that
it keeps losing can insist, by a second lock on the folder, and is then waited for a while longer.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import IO
from weakref import WeakSet

from tensorwell._util.backoff import back_off
from tensorwell._util.guarded import guarded

_PATIENCE_SECONDS = 0.25
_RACING_SECONDS = 2.0
_INSISTING_SECONDS, _DEAF_SECONDS = 10.0, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.008  # Each waking takes a core from whoever has the turn.
_PAUSES_BETWEEN_CHORES = 5  # They cost less when there is more to do at once.


class Turns:
    def __init__(self) -> None:
        self._race_until = self._deaf_until = 0.0
        self._claims: dict[int, int] = {}
        """The locked folder, by thread."""
        self._held: dict[int, IO[bytes]] = {}
        """The locked file, by thread."""
        _all_turns.add(self)

    @guarded
    def taking(self, path: str, meanwhile: Callable[[], object]) -> Iterator[None]:
        """Hold an advisory lock on the file if one can be had. Calls `meanwhile` while waiting."""
        with ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "rb", buffering=0))
            except OSError:
                pass  # The commit will meet the same error, and report it.
            else:
                # Closing the file would not do, if another thread has forked since it was opened.
                stack.callback(self.pass_on)
                self._held[get_ident()] = file
                self._wait(file, meanwhile)
            yield

    def pass_on(self) -> None:
        """End this thread's turn, if it has one."""
        if file := self._held.pop(get_ident(), None):
            with suppress(OSError, ValueError):
                fcntl.flock(file, fcntl.LOCK_UN)
        if (claim := self._claims.pop(get_ident(), None)) is not None:
            with suppress(OSError):
                fcntl.flock(claim, fcntl.LOCK_UN)
            os.close(claim)

    def insist(self) -> None:
        if file := self._held.get(get_ident()):
            with suppress(OSError):
                if get_ident() not in self._claims:
                    self._claims[get_ident()] = os.open(os.path.dirname(file.name), os.O_RDONLY)
                if not _is_taken(file):
                    fcntl.flock(self._claims[get_ident()], fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _wait(self, file: IO[bytes], meanwhile: Callable[[], object]) -> None:
        began, pauses = time.monotonic(), 0
        while _is_taken(file):
            if (now := time.monotonic()) < self._race_until or now - began > _PATIENCE_SECONDS:
                if now - began > _INSISTING_SECONDS:
                    self._deaf_until = now + _DEAF_SECONDS
                if now < self._deaf_until or not _is_claimed(os.path.dirname(file.name)):
                    if now >= self._race_until:
                        self._race_until = now + _RACING_SECONDS
                    return
            back_off(pauses, _FIRST_PAUSE, _LONGEST_PAUSE, least_share=1)
            if (pauses := pauses + 1) % _PAUSES_BETWEEN_CHORES == 0:
                meanwhile()


def _is_taken(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # Any other means that there are no locks here.
    return False


def _is_claimed(folder: str) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _close_after_fork() -> None:
    # The child's copy would keep the lock of a parent that is killed during its turn.
    for turns in _all_turns:
        while turns._held:
            turns._held.popitem()[1].close()
        while turns._claims:
            os.close(turns._claims.popitem()[1])


_all_turns: "WeakSet[Turns]" = WeakSet()
os.register_at_fork(after_in_child=_close_after_fork)
