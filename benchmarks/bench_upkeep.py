"""Memory and time of the operations that stream: 4 GB, against a tenth of that."""

import shutil
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import peak_megabytes, report, seconds

WIDTH = 1000
GROUPS = 50


class Generated:
    """An array-like that is never in memory whole. Row `i` is a pattern plus `i % GROUPS`."""

    dtype = np.dtype("float32")
    pattern = np.random.default_rng(0).random(WIDTH, dtype=np.float32)

    def __init__(self, rows: int) -> None:
        self.shape = rows, WIDTH

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.pattern + (np.arange(rows.start, rows.stop)[:, None] % GROUPS).astype("float32")


def measure(path: Path, rows: int) -> dict[str, tuple[float, float]]:
    db, data, found = tw.open(path, mode="a"), Generated(rows), {}
    db.create_dimension("rows")
    db.create_tensor("group", dims=("rows",), data=np.arange(rows) % GROUPS)

    def step(name: str, job) -> None:
        taken = []
        memory = peak_megabytes(lambda: taken.append(seconds(job)))
        found[name] = taken[0], memory

    def aggregate() -> None:
        _, results = db.groupby("group").agg("x", ["mean", "var", "nnz"])
        assert np.allclose(results["mean"], data[0:GROUPS]) and not results["var"].any()

    step("create_tensor(data=)", lambda: db.create_tensor("x", dims=("rows", WIDTH), data=data))
    step("groupby", aggregate)
    db.delete("rows", slice(1, None, 1000))
    step("compact", db.compact)
    assert np.array_equal(db["x"][-3:], data[rows - 3 : rows])
    shutil.rmtree(path)
    return found


def run(scratch: Path) -> None:
    small, large = measure(scratch / "small.tw", 100_000), measure(scratch / "large.tw", 1_000_000)
    for name, (taken, memory) in large.items():
        report(f"{name} on 4 GB: memory", memory, "MB")
        report(f"{name} on 4 GB: time, to 0.4 GB", taken / small[name][0], note=f"{taken:.1f} s")
