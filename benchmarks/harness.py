"""Timing side by side, peak memory, and the report's lines."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

import psutil


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def drain(batches: Iterable[object]) -> None:
    deque(batches, maxlen=0)


def race(*jobs: Callable[[], object], rounds: int = 7, warm_up: bool = True) -> list[float]:
    """Each job's median seconds, from runs that take turns."""
    times = [[seconds(job) for job in jobs] for _ in range(rounds + warm_up)][warm_up:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def peak_megabytes(job: Callable[[], object]) -> float:
    """How far resident memory rose during `job`, mapped files aside. Sampled every 2 ms."""
    samples = [_private_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(_private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        job()
        samples.append(_private_bytes())
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / 1e6


def report(what: str, value: float, unit: str = "x", *, note: str = "") -> None:
    print(f"  {what:<66}{value:>9.2f} {unit:<4}{note}", flush=True)
