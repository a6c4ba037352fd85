"""Memory maps that hold no descriptor, up to a limit for the whole process."""

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import suppress

import numpy as np

from tensorwell._util.arrays import Array

# Linux allows a process 65,530 maps by default, and the allocator needs its share.
MAX_MAPS = 24_000
_LONGEST_ADVICE = 128 << 10  # Linux may ignore the rest of a longer one.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_NETWORK_TYPES = (
    *("9p", "afpfs", "afs", "beegfs", "ceph", "cifs", "fuse", "glusterfs", "gpfs", "lustre"),
    *("macfuse", "nfs", "panfs", "smb", "webdav", "weka"),
)

# Python's own mmap keeps a descriptor open for each map.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value
_addresses: set[int] = set()


class _Map:
    def __init__(self, address: int, size: int, read_only: bool = True) -> None:
        self.__array_interface__ = {
            "data": (address, read_only),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        _addresses.add(address)
        # Not at exit, when another thread may still be copying from it.
        weakref.finalize(self, _unmap, address, size).atexit = False


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc.munmap(address, size)


def map_file(descriptor: int) -> Array | None:
    """The file's bytes, unmapped when the last view dies; or None if it cannot be mapped."""
    size = os.fstat(descriptor).st_size
    if not size or len(_addresses) >= MAX_MAPS:
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    return None if address == _FAILED else np.asarray(_Map(address, size))


def map_for_writing(descriptor: int) -> Array:
    size, access = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    if (address := _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)) == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, size, read_only=False))


def will_need(mapped: Array) -> None:
    """Ask the system to read these bytes of a map from the disk, without waiting for them."""
    start = mapped.ctypes.data
    stop = start + len(mapped)
    for at in range(start - start % mmap.PAGESIZE, stop, _LONGEST_ADVICE):
        _libc.madvise(at, min(stop - at, _LONGEST_ADVICE), mmap.MADV_WILLNEED)


def usable_memory() -> int:
    """The bytes of memory that the machine has, or that this process's container may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError), open(path) as limit:
            limits.append(int(limit.read()))
    return min(limits)


def _mounts() -> dict[str, str]:
    """Each mount point's file system type."""
    try:
        if sys.platform == "darwin":
            import subprocess

            listing = subprocess.run(["/sbin/mount"], capture_output=True, text=True).stdout
            pairs = (line.partition(" on ")[2].rpartition(" (") for line in listing.splitlines())
            return {point: options for point, _, options in pairs}
        with open("/proc/self/mounts", errors="surrogateescape") as table:
            return {row[1].replace(r"\040", " "): row[2] for row in map(str.split, table)}
    except OSError:
        return {}


def is_on_network(path: str) -> bool:
    """Whether reading can fail at any moment, which would kill a process that uses a map."""
    point, mounts = os.path.realpath(path), _mounts()
    while point not in mounts and point != "/":
        point = os.path.dirname(point)
    return mounts.get(point, "").startswith(_NETWORK_TYPES)
