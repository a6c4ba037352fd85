"""Sparse and ragged loading, filters and indexes."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

import tensorwell as tw
from benchmarks.harness import race, report
from benchmarks.workloads import BATCH, write_database


def against(what: str, scratch: Path, data, take, same, target: float) -> None:
    """A shuffled epoch of `data`, against the peer's `take` of the same batches in RAM."""
    db = tw.open(scratch, mode="a")
    db.create_dimension("rows")
    db.create_tensor("x", dims=("rows", getattr(data, "shape", (0, None))[1]), data=data)
    dataset, rng = tw.dataset(db), np.random.default_rng(0)
    for batch in tw.Loader(dataset.with_index(), BATCH, shuffle=True):
        assert same(batch["x"], take(batch["index"]))
    loader = tw.Loader(dataset, BATCH, shuffle=True)

    def epoch() -> None:
        for _ in loader:
            pass

    def peer() -> None:
        order = rng.permutation(len(dataset))
        for start in range(0, len(order), BATCH):
            take(order[start : start + BATCH])

    ours, theirs = race(epoch, peer)
    report(what, theirs / ours, at_least=target, note=f"{len(dataset) / ours:,.0f} rows/s")


def sparse_rows(scratch: Path, rows: int = 200_000, filled: int = 1000) -> None:
    rng = np.random.default_rng(0)
    columns = rng.integers(20, size=(rows, filled), dtype=np.int32)
    columns += np.arange(filled, dtype=np.int32) * 20
    offsets = np.arange(rows + 1, dtype=np.int32) * filled
    values = rng.random(rows * filled, dtype=np.float32)
    matrix = sparse.csr_array((values, columns.ravel(), offsets), shape=(rows, 20_000))

    def same(a, b) -> bool:
        return all(
            np.array_equal(getattr(a, n), getattr(b, n)) for n in ("data", "indices", "indptr")
        )

    what = "sparse rows (200,000 x 20,000, 5%), to csr[rows]"
    against(what, scratch / "sparse.tw", matrix, matrix.__getitem__, same, 1.0)


def ragged_rows(scratch: Path, rows: int = 200_000) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 512, size=rows)
    tokens = tw.Ragged(rng.integers(50_000, size=lengths.sum(), dtype=np.int32), lengths)
    lists = pa.ListArray.from_arrays(tokens.offsets.astype(np.int32), tokens.values)

    def same(a, b) -> bool:
        return np.array_equal(a.values, b.values) and np.array_equal(a.offsets, b.offsets)

    what = "ragged rows (1 to 511 int32 tokens), to pyarrow's take"
    against(what, scratch / "ragged.tw", tokens, lists.take, same, 0.7)


def filters(scratch: Path, rows: int = 10_000_000) -> None:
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
        report(what, numpy / scan, at_least=0.5, note=f"{scan * 1e3:.1f} ms")

    def lookups(name: str) -> None:
        for wanted in range(20):
            ours(name, lambda x, wanted=wanted: x == wanted)

    indexed, scan = race(lambda: lookups("indexed"), lambda: lookups("plain"))
    note = f"{indexed / 20 * 1e3:.2f} ms"
    report("indexed equality on 0.01%, to the scan", scan / indexed, at_least=20, note=note)


def run(scratch: Path) -> None:
    filters(scratch)
    ragged_rows(scratch)
    sparse_rows(scratch)
