"""Appends, commits, opening, and loading from a database that has been changed."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import peak_megabytes, race, report
from benchmarks.workloads import BATCH, check_epoch, small_rows, wide_rows, write_database


def importing() -> None:
    def starting(program: str):
        return lambda: subprocess.run([sys.executable, "-c", program], check=True)

    programs = "import numpy", "import tensorwell", "from tensorwell import *"
    numpy, ours, everything = race(*map(starting, programs), rounds=11)
    report("import tensorwell, beyond import numpy", ours - numpy, "s")
    report(
        "the same with datasets and the loader, which load on first use", everything - numpy, "s"
    )


def large_append(scratch: Path) -> None:
    arrays, folder = wide_rows(330_000), scratch / "append"

    def emptied() -> tw.Database:
        shutil.rmtree(folder, ignore_errors=True)
        return write_database(folder / "db.tw", {name: a[:0] for name, a in arrays.items()})

    for what, values in [
        ("as it is", arrays),
        ("from Fortran order", arrays | {"vector": np.asfortranarray(arrays["vector"])}),
        ("from float64", arrays | {"vector": arrays["vector"].astype("float64")}),
    ]:
        memory = peak_megabytes(partial(emptied().append, "rows", values))
        report(f"appending 1 GB: memory beyond the input, {what}", memory, "MB")


def long_history(scratch: Path) -> None:
    row = {"x": np.zeros((1, 16), np.float32), "label": np.zeros(1, np.int64)}

    def commit(db: tw.Database, times: int) -> tw.Database:
        for _ in range(times):
            db.append("rows", row)
        return db

    def grown(name: str, commits: int) -> tw.Database:
        db = write_database(scratch / name, row)
        return commit(db, commits - db.version)

    def open_often(name: str, rows: int) -> None:
        for _ in range(50):
            assert len(tw.open(scratch / name)["x"]) == rows

    old, _ = grown("old.tw", 10_000), grown("young.tw", 100)
    late, early = race(lambda: open_often("old.tw", 9_999), lambda: open_often("young.tw", 99))
    note = f"{late / 50 * 1e3:.2f} ms"
    report("opening at 10,000 commits, to opening at 100", early / late, note=note)
    # Twenty commits always include one checkpoint.
    new = [grown(f"new-{n}.tw", 5) for n in range(16)]
    late, early = race(lambda: commit(old, 20), lambda: commit(new.pop(), 20), rounds=15)
    note = f"{20 / late:,.0f} commits/s"
    report("commits near 10,000, to commits near 10", early / late, note=note)


def after_changes(scratch: Path) -> None:
    arrays, rng = small_rows(), np.random.default_rng(0)
    db = write_database(scratch / "changed.tw", arrays)
    for _ in range(500):
        rows = rng.choice(60_000, 8, replace=False)
        with db.transaction():
            for name, array in arrays.items():
                db[name][rows] = array[rows] = array[rows[::-1]]
    for row in rng.integers(59_000, size=50):
        db.delete("rows", row)
        arrays = {name: np.delete(array, row, axis=0) for name, array in arrays.items()}
    datasets = [tw.dataset(write_database(scratch / "clean.tw", arrays)), tw.dataset(db)]
    db.compact()
    datasets.append(tw.dataset(db))
    for dataset in datasets:
        check_epoch(dataset, arrays)

    def epochs(dataset: tw.Dataset) -> None:
        for _ in tw.Loader(dataset, BATCH, shuffle=True).repeat(10):
            pass

    clean, changed, compacted = race(*(lambda d=d: epochs(d) for d in datasets), rounds=11)
    report("loading after 500 writes of 8 rows and 50 deletes, to clean", clean / changed)
    report("the same after compact()", clean / compacted)


def run(scratch: Path) -> None:
    importing()
    after_changes(scratch)
    long_history(scratch)
    large_append(scratch)
