"""Objects passed between processes through a file in memory.

The file has no name, so nothing is left behind however the processes end.
"""

import io
import marshal
import mmap
import os
import pickle
import tempfile
from functools import cache
from types import CodeType
from typing import IO, Any, TypeAlias

import numpy as np

from tensorwell._core.extras import require

Extents: TypeAlias = list[tuple[int, int]]

_ALIGNMENT = 64


def cloudpickle() -> Any:
    """Unlike pickle, it carries lambdas and the functions of a notebook or a main script."""
    return require("cloudpickle", "process", 'executor="process"')


@cache
def _pickler_class() -> Any:
    class Pickler(cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            # cloudpickle drops the file names of code, and with them the lines of a traceback.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    return Pickler


def nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tensorwell"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def store(value: object, descriptor: int) -> Extents:
    """Write the pickle and then each array's bytes, and return where they all lie."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = io.BytesIO()
    _pickler_class()(pickled, protocol=5, buffer_callback=buffers.append).dump(value)
    extents, start = [], 0
    for view in [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]:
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
