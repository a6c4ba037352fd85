"""Objects passed between processes through a file in memory.

The file has no name, so nothing is left behind however the processes end.
"""

import mmap
import os
import pickle
import tempfile
from typing import IO, Any, TypeAlias

import numpy as np

from tensorwell._util.pickling import dumps

Extents: TypeAlias = list[tuple[int, int]]

_ALIGNMENT = 64


def nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tensorwell"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def store(value: object, descriptor: int) -> Extents:
    """Write the pickle and then each array's bytes, and return where they all lie."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = dumps(value, buffers)
    extents, start = [], 0
    for view in [memoryview(pickled), *(buffer.raw() for buffer in buffers)]:
        extents.append((start, len(view)))
        written = 0
        while written < len(view):
            written += os.pwrite(descriptor, view[written:], start + written)
        start += -(-len(view) // _ALIGNMENT) * _ALIGNMENT
    return extents


def load_copy(descriptor: int, extents: Extents) -> Any:
    """The value in memory of its own, so that the file can be written again."""
    buffers = [np.empty(size, dtype=np.uint8).data for _, size in extents]
    for view, (start, size) in zip(buffers, extents, strict=True):
        done = 0
        while done < size:
            done += os.preadv(descriptor, [view[done:]], start + done)
    return pickle.loads(buffers[0], buffers=buffers[1:])


def load_mapped(descriptor: int, extents: Extents) -> Any:
    """The value, with arrays whose pages are shared by every process that maps them."""
    whole = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    pickled, *buffers = [whole[start : start + size] for start, size in extents]
    return pickle.loads(pickled, buffers=buffers)
