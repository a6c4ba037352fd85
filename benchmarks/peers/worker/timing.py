"""One round of reading, within a box of time."""

from time import perf_counter

from benchmarks.peers.worker.checks import WrongOutput
from benchmarks.peers.worker.feeding import Epoch
from benchmarks.peers.workloads import BATCH

LONGEST_EPOCH = 7


def _epoch_seconds(epoch: Epoch, rows: int, box: float, least: int) -> tuple[float, bool]:
    """An epoch's seconds from its very start, and whether all of it was read.

    A reader that cannot finish within a few boxes is stopped. It is charged its start-up once,
    and the rest at its pace between two batches that it had to wait for, so that neither its
    start-up nor its prefetching weighs more than in a whole epoch.
    """
    total, began = -(-rows // BATCH), perf_counter()
    batches = epoch()
    next(batches)
    first = previous = perf_counter()
    count = 0
    for count, _ in enumerate(batches, 1):
        now = perf_counter()
        if now - first > box and count >= least:
            pace = (now - first) / count
            if pace * total > LONGEST_EPOCH * box and now - previous > pace / 2:
                batches.close()
                return first - began + pace * (total - 1), False
        previous = now
    if count + 1 < total:
        raise WrongOutput(f"an epoch had {count + 1} batches, not {total}")
    return perf_counter() - began, True


def rows_per_second(epoch: Epoch, rows: int, box: float, least: int, once: bool) -> float:
    """Over as many epochs as begin within the box. A part of one has `least` batches or more."""
    times, whole = [], True
    while whole and sum(times) < box and not (once and times):
        seconds, whole = _epoch_seconds(epoch, rows, box, least)
        times.append(seconds)
    return rows * len(times) / sum(times)
