"""The default loader against the limit, and its start among a billion rows."""

from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import peak_megabytes, race, report
from benchmarks.workloads import (
    BATCH,
    Arrays,
    check_epoch,
    limit_epoch,
    small_rows,
    wide_rows,
    write_database,
)


def drain(batches) -> None:
    deque(batches, maxlen=0)


def against_the_limit(path: Path, name: str, arrays: Arrays, commits: int, floor: float) -> None:
    write_database(path, arrays, commits).close()
    with tw.open(path) as db:
        ds = tw.dataset(db)
        check_epoch(ds, arrays)
        loader, rng = tw.Loader(ds, BATCH, shuffle=True), np.random.default_rng(0)
        rounds = 4_000_000 // len(ds)
        limit, ours = race(lambda: limit_epoch(arrays, rng), lambda: drain(loader), rounds=rounds)
    what = f"{name} rows, {commits} commit{'s' * (commits > 1)}, against the limit"
    report(what, limit / ours, at_least=floor, note=f"{len(ds) / ours:,.0f} rows/s")


def unwritten_rows(path: Path, count: int) -> Path:
    """Cells that were never written take no space, and are found like any others."""
    with tw.open(path, mode="a") as db:
        db.create_dimension("rows", size=count)
        db.create_tensor("image", "uint8", ("rows", 28, 28))
        db.create_tensor("label", "uint8", ("rows",))
        written = np.arange(0, count, count // 10_000)
        db["label"][written] = np.ones(len(written), np.uint8)
    return path


def first_batches(path: Path, state: dict | None = None, count: int = 1) -> tw.Loader:
    loader = tw.Loader(tw.dataset(tw.open(path)), BATCH, shuffle=True)
    if state:
        loader.load_state_dict(state)
    assert sum(len(batch["label"]) for batch in islice(loader, count)) == count * BATCH
    return loader


def a_billion_rows(scratch: Path) -> None:
    million, billion = (unwritten_rows(scratch / f"{n}.tw", 10**n) for n in (6, 9))
    middle = first_batches(billion).state_dict() | {"position": 500_000_000}
    start, resume = race(lambda: first_batches(billion), lambda: first_batches(billion, middle))
    report("a billion rows: open, then the first batch", start * 1000, "ms", at_most=100)
    report("a billion rows: open, then resume in the middle", resume * 1000, "ms", at_most=100)
    small, large = (
        peak_megabytes(lambda path=path: first_batches(path, count=1000))
        for path in (million, billion)
    )
    report(
        "memory for 1,000 batches: a billion rows less a million", large - small, "MB", at_most=5
    )


def run(scratch: Path) -> None:
    a_billion_rows(scratch)
    for name, make, floors in [("small", small_rows, (0.5, 0.4)), ("wide", wide_rows, (0.8, 0.7))]:
        arrays = make()
        for commits, floor in zip((1, 200), floors, strict=True):
            against_the_limit(scratch / f"{name}-{commits}.tw", name, arrays, commits, floor)
