"""glibc's `malloc`, tuned for speed or emptied for a measurement."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Large buffers are then reused rather than faulted in anew, which can double a speed."""
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _LIBC.mallopt(_M_TOP_PAD, 64 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """So that using it again shows as a rise."""
    _LIBC.malloc_trim(0)
