"""Memory for large results, used again once nothing refers to it.

The allocator hands blocks of several megabytes back to the system, and faulting new pages in takes
longer than filling them with rows.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

import numpy as np

from tensorwell._core.values.dtypes import Array, DType

_SMALLEST_KEPT = 256 << 10
_CACHE_LINE = 64


class Spares:
    """Keeps up to `budget` bytes of blocks that are no longer in use. Thread-safe."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._idle: list[Array] = []
        # Never waited for: a block can come back within a collection, a signal or after a fork.
        self._lock = threading.Lock()

    def lend(self, size: int) -> Array:
        """`size` bytes of any content, which come back when their last view has gone."""
        # Eight sizes to each doubling, so that a block also serves results of about its size.
        step = 1 << max(size.bit_length() - 4, 0)
        wanted = -(-size // step) * step + _CACHE_LINE
        if wanted > self._budget:
            return np.empty(size, np.uint8)
        block = self._take(wanted)
        return np.asarray(_Loan(self, np.empty(wanted, np.uint8) if block is None else block, size))

    def _take(self, size: int) -> Array | None:
        if self._lock.acquire(blocking=False):
            try:
                # The newest is the likeliest to be in the processor's cache.
                for index in reversed(range(len(self._idle))):
                    if size <= len(self._idle[index]) <= size + size // 4:
                        return self._idle.pop(index)
            finally:
                self._lock.release()
        return None

    def close(self) -> None:
        """Keep nothing from now on, not even what is still lent."""
        self._budget = 0
        self.give_back(np.empty(0, np.uint8))

    def give_back(self, block: Array) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._idle.append(block)
                while sum(map(len, self._idle)) > self._budget:
                    del self._idle[0]
            finally:
                self._lock.release()


class _Loan:
    """The base of every view of a lent block, and so the last of them to go."""

    def __init__(self, spares: Spares, block: Array, size: int) -> None:
        self._spares, self._block = spares, block
        address = block.__array_interface__["data"][0]
        self.__array_interface__ = {
            "data": (address + -address % _CACHE_LINE, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self._spares.give_back(self._block)


_active: ContextVar[Spares | None] = ContextVar("tensorwell_spares", default=None)


def empty(shape: Sequence[int], dtype: DType) -> Array:
    """As `np.empty`. Within a loader, the memory may be that of a batch which nobody holds."""
    size = prod(shape) * dtype.itemsize
    if size < _SMALLEST_KEPT or dtype.hasobject or (spares := _active.get()) is None:
        return np.empty(shape, dtype)
    # With a base of the same type: SciPy copies an array that has far fewer items than its base.
    return np.frombuffer(spares.lend(size).data, dtype).reshape(shape)


@contextmanager
def using_spares(spares: Spares) -> Iterator[None]:
    token = _active.set(spares)
    try:
        yield
    finally:
        _active.reset(token)
