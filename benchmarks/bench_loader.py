"""The loader's start, and its memory, among a billion rows."""

from itertools import islice
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import peak_megabytes, race, report
from benchmarks.workloads import (
    BATCH,
)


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


def run(scratch: Path) -> None:
    million, billion = (unwritten_rows(scratch / f"{n}.tw", 10**n) for n in (6, 9))
    middle = first_batches(billion).state_dict() | {"position": 500_000_000}
    start, resume = race(lambda: first_batches(billion), lambda: first_batches(billion, middle))
    report("a billion rows: open, then the first batch", start * 1000, "ms")
    report("a billion rows: open, then resume in the middle", resume * 1000, "ms")
    small, large = (
        peak_megabytes(lambda path=path: first_batches(path, count=1000))
        for path in (million, billion)
    )
    report("memory for 1,000 batches: a billion rows less a million", large - small, "MB")
