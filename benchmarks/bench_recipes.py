"""Filters and mixes, and what resuming and more data cost."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import drain, peak_megabytes, race, report
from benchmarks.workloads import BATCH, small_rows, wide_rows, write_database

MODULE = "benchmarks.bench_recipes"
EPOCHS = 5
HALVES = slice(30_000), slice(30_000, None)
MEMORY_MB = 32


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
        report(f"{what}, against the plain loader", rate / base, note=note)


def resuming(ds: tw.Dataset) -> None:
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
    report("resuming a mix at 90% of its epoch, against at 0%", late / start, note=note)


def memory(path: Path, count: int) -> None:
    command = [sys.executable, "-m", MODULE, str(path), str(count)]
    what = f'peak memory over {count:,} wide rows, with memory="{MEMORY_MB}MB"'
    report(what, float(subprocess.check_output(command)), "MB")


def epoch_megabytes(path: Path, count: int) -> float:
    ds = tw.dataset(tw.open(path)).take(slice(count))
    return peak_megabytes(
        lambda: drain(tw.Loader(ds, BATCH, shuffle=True, memory=f"{MEMORY_MB}MB"))
    )


def run(scratch: Path) -> None:
    filter_and_mix(scratch)
    path = scratch / "wide.tw"
    write_database(path, wide_rows(2000 * BATCH)).close()
    for count in (200 * BATCH, 2000 * BATCH):
        memory(path, count)
    resuming(tw.dataset(tw.open(path)))


if __name__ == "__main__":
    print(epoch_megabytes(Path(sys.argv[1]), int(sys.argv[2])))
