"""The CPU time and memory of this process and its workers."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    #: Resident bytes, without mapped files, which the system can take back.
    memory_bytes: int


def usage() -> Usage:
    """Without /proc, workers are not counted, and memory is the peak, mapped files included."""
    if not os.path.exists("/proc/self/statm"):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Usage(time.process_time(), peak if sys.platform == "darwin" else peak * 1024)
    ticks = pages = 0
    for process in _family(Path("/proc/self")):
        # A worker may end while it is being looked at.
        with suppress(OSError):
            times = (process / "stat").read_text().rpartition(")")[2].split()[11:15]
            _, resident, mapped = map(int, (process / "statm").read_text().split()[:3])
            ticks, pages = ticks + sum(map(int, times)), pages + resident - mapped
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * resource.getpagesize())


def _family(process: Path) -> Iterator[Path]:
    yield process
    with suppress(OSError):
        for listing in process.glob("task/*/children"):
            for child in listing.read_text().split():
                yield from _family(Path("/proc", child))
