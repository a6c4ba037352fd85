"""Filters and indexes."""

from pathlib import Path

import numpy as np

from benchmarks.harness import race, report
from benchmarks.workloads import write_database


def run(scratch: Path, rows: int = 10_000_000) -> None:
    values = np.random.default_rng(0).integers(10_000, size=rows)
    db = write_database(scratch / "filters.tw", {"plain": values, "indexed": values})
    db.create_index("indexed")

    def ours(name: str, condition) -> np.ndarray:
        return db.select(condition(db[name])).positions("rows")

    for what, condition in [("half", lambda x: x < 5000), ("0.01%", lambda x: x == 1234)]:
        for name in db:
            assert np.array_equal(ours(name, condition), np.flatnonzero(condition(values)))
        scan, numpy = race(
            lambda c=condition: ours("plain", c),
            lambda c=condition: np.flatnonzero(c(values)),
            rounds=15,
        )
        what = f"filter keeping {what} of 10 million rows, to NumPy"
        report(what, numpy / scan, note=f"{scan * 1e3:.1f} ms")

    def lookups(name: str) -> None:
        for wanted in range(20):
            ours(name, lambda x, wanted=wanted: x == wanted)

    indexed, scan = race(lambda: lookups("indexed"), lambda: lookups("plain"))
    note = f"{indexed / 20 * 1e3:.2f} ms"
    report("indexed equality on 0.01%, to the scan", scan / indexed, note=note)
