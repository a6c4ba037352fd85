"""Windows, filters and mixes; a cold disk; and what resuming and more data cost."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.bench_loader import drain
from benchmarks.harness import peak_megabytes, race, report, seconds
from benchmarks.workloads import BATCH, small_rows, wide_rows, write_database

MODULE = "benchmarks.bench_recipes"
SPAN = 8
EPOCHS = 5
HALVES = slice(30_000), slice(30_000, None)
COLD_BATCHES = 40
MEMORY_MB = 32


def windows(scratch: Path) -> None:
    series = np.random.default_rng(0).random((1_000_000, 16), dtype=np.float32)
    ds = tw.dataset(write_database(scratch / "series.tw", {"x": series})).windows(SPAN)
    starts = []
    for batch in tw.Loader(ds.with_index(), BATCH, shuffle=True):
        assert (np.diff(batch["index"]) == 1).all()
        assert np.array_equal(batch["x"], series[batch["index"]])
        starts.append(batch["index"][:, 0])
    assert np.array_equal(np.sort(np.concatenate(starts)), np.arange(len(series) - SPAN + 1))
    rng, steps = np.random.default_rng(0), np.arange(SPAN)

    def in_ram() -> None:
        order = rng.permutation(len(ds))
        for start in range(0, len(order), BATCH):
            np.take(series, order[start : start + BATCH, None] + steps, axis=0)

    loader = tw.Loader(ds, BATCH, shuffle=True)
    theirs, ours = race(in_ram, lambda: drain(loader))
    note = f"{len(ds) / ours:,.0f} windows/s"
    report("shuffled windows of 8, against np.take in RAM", theirs / ours, at_least=0.5, note=note)


def filter_and_mix(scratch: Path) -> None:
    """The mix draws the same rows as the plain loader, from two databases that hold half each."""
    arrays = small_rows() | {"row": np.arange(60_000, dtype=np.uint16)}
    parts = [{name: array[part] for name, array in arrays.items()} for part in HALVES]
    whole, *halves = (
        write_database(scratch / f"small-{n}.tw", part) for n, part in enumerate([arrays, *parts])
    )

    def recipes(*fields: str) -> list[tw.Dataset]:
        plain, *two = (tw.dataset(db, fields) for db in (whole, *halves))
        return [plain, plain.filter(whole["label"] < 5), tw.mix(two, [0.5, 0.5])]

    for ds, counts in zip(recipes("image", "row"), (1, arrays["label"] < 5, 1), strict=True):
        batches = list(tw.Loader(ds, BATCH, shuffle=True))
        rows = np.concatenate([batch["row"] for batch in batches])
        assert (np.bincount(rows, minlength=len(arrays["row"])) == counts).all()
        assert all(np.array_equal(b["image"], arrays["image"][b["row"]]) for b in batches)
    loaders = [tw.Loader(ds, BATCH, shuffle=True) for ds in recipes("image", "label")]
    jobs = [lambda each=each: [drain(each) for _ in range(EPOCHS)] for each in loaders]
    times = race(*jobs, rounds=21)
    base, *rates = (EPOCHS * len(each.dataset) / t for each, t in zip(loaders, times, strict=True))
    for what, rate in zip(("a filter that keeps half", "a mix of two sources"), rates, strict=True):
        note = f"{rate:,.0f} rows/s"
        report(f"{what}, against the plain loader", rate / base, at_least=0.7, note=note)


def evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def cold_seconds(folder: Path, reader: str, seed: int) -> float:
    """In a process of its own, as pages that a process has mapped cannot be evicted."""
    evict(folder)
    command = [sys.executable, "-m", MODULE, reader, str(folder), str(seed)]
    return float(subprocess.check_output(command))


def read_cold(reader: str, folder: Path, seed: int) -> float:
    if reader == "memmap":
        vectors = np.load(folder / "vector.npy", mmap_mode="r")
        order = np.random.default_rng(seed).permutation(len(vectors)).reshape(-1, BATCH)
        batches = ((rows, vectors[rows]) for rows in order)
    else:
        ds = tw.dataset(tw.open(folder / "wide.tw"), "vector").with_index()
        loader = tw.Loader(ds, BATCH, shuffle=True, seed=seed)
        batches = ((batch["index"], batch["vector"]) for batch in loader)
    kept = []
    took = seconds(lambda: kept.extend(islice(batches, COLD_BATCHES)))
    assert all(np.array_equal(rows, vectors[:, 0]) for rows, vectors in kept)
    return took


def cold_disk(folder: Path) -> None:
    if not hasattr(os, "posix_fadvise"):
        print("  (this system cannot empty its page cache: the cold disk is not measured)")
        return
    turns = [[cold_seconds(folder, r, seed) for r in ("memmap", "loader")] for seed in range(3)]
    theirs, ours = np.median(turns, axis=0)
    note = f"{COLD_BATCHES * BATCH / ours:,.0f} rows/s"
    report("a cold page cache, 3 KB rows, against np.memmap", theirs / ours, at_least=5, note=note)


def resume_and_memory(ds: tw.Dataset) -> None:
    recipe = tw.mix([ds, ds.take(slice(None, None, 2))], [2, 1])

    def first_batch(position: int) -> None:
        loader = tw.Loader(recipe, BATCH, shuffle=True)
        loader.load_state_dict(state | {"position": position})
        next(iter(loader))

    state = tw.Loader(recipe, BATCH, shuffle=True).state_dict()
    start, late = race(
        lambda: first_batch(0), lambda: first_batch(len(recipe) * 9 // 10), rounds=41
    )
    note = f"{late * 1000:.1f} ms"
    report(
        "resuming a mix at 90% of its epoch, against at 0%", late / start, at_most=1.2, note=note
    )


def memory(path: Path, count: int) -> None:
    command = [sys.executable, "-m", MODULE, "memory", str(path), str(count)]
    what = f'peak memory over {count:,} wide rows, with memory="{MEMORY_MB}MB"'
    report(what, float(subprocess.check_output(command)), "MB", at_most=MEMORY_MB)


def epoch_megabytes(path: Path, count: int) -> float:
    ds = tw.dataset(tw.open(path)).take(slice(count))
    return peak_megabytes(
        lambda: drain(tw.Loader(ds, BATCH, shuffle=True, memory=f"{MEMORY_MB}MB"))
    )


def run(scratch: Path) -> None:
    filter_and_mix(scratch)
    windows(scratch)
    folder = scratch / "wide"
    folder.mkdir()
    arrays = wide_rows(2000 * BATCH)
    arrays["vector"][:, 0] = arrays["label"]
    np.save(folder / "vector.npy", arrays["vector"])
    write_database(folder / "wide.tw", arrays).close()
    del arrays
    cold_disk(folder)
    for count in (200 * BATCH, 2000 * BATCH):
        memory(folder / "wide.tw", count)
    resume_and_memory(tw.dataset(tw.open(folder / "wide.tw")))


if __name__ == "__main__":
    job, path, number = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    print(epoch_megabytes(path, number) if job == "memory" else read_cold(job, path, number))
