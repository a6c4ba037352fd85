"""Reads are sized by the rows at hand, though the first rows are tiny."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.sparse

import tensorwell as tw
from tests.watching import with_peak

EMPTY, FULL, WIDTH = 5000, 1200, 250_000
TOTAL = FULL * WIDTH
KINDS = {
    "ragged": ({"dtype": "f8", "dims": ("rows", None)}, lambda: [np.ones(WIDTH // 8)] * 40),
    "text": ({"dtype": "string", "dims": ("rows",)}, lambda: ["t" * WIDTH] * 40),
}


@pytest.fixture(scope="module", params=KINDS)
def uneven(request, tmp_path_factory):
    db = tw.open(tmp_path_factory.mktemp("uneven"), mode="a")
    options, rows = KINDS[request.param]
    db.ingest({"id": np.arange(EMPTY)})
    db.create_tensor("x", nullable=True, codec="none", **options)
    with db.transaction():
        for _ in range(FULL // 40):
            db.append("rows", {"id": np.arange(40), "x": rows()})
    return db


def cells(rows):
    return sum(getattr(row, "nbytes", None) or len(row) for row in rows if row is not None)


def through_loader(ds):
    return sum(cells(batch["x"]) for batch in tw.Loader(ds, 8, memory="32MB", workers=2))


@pytest.mark.parametrize(
    "count",
    [
        through_loader,
        lambda ds: through_loader(tw.concat([ds.take(slice(10)), ds.take(slice(10, None))])),
        lambda ds: through_loader(ds.map(lambda batch: batch, schema=ds.schema)),
        lambda ds: cells(row["x"] for row in ds),
        lambda ds: WIDTH * len(ds.filter(lambda b: [cells([row]) > 0 for row in b["x"]])),
    ],
)
def test_reading_a_database(uneven, count):
    found, peak = with_peak(lambda: count(tw.dataset(uneven)))
    assert found == TOTAL and peak < TOTAL / 3


@pytest.mark.parametrize(
    "name",
    [
        "out.parquet",
        *(pytest.param(name, marks=pytest.mark.release) for name in ("out.zarr", "out.h5")),
    ],
)
def test_exporting_and_reading_back(uneven, tmp_path, name):
    target, peak = with_peak(lambda: tw.export(uneven, tmp_path / name))
    assert peak < TOTAL * 0.6
    found, peak = with_peak(lambda: through_loader(tw.dataset(target)))
    assert found == TOTAL and peak < TOTAL * 0.6
    back = tw.open(tmp_path / "back", mode="a")
    rows, peak = with_peak(lambda: back.ingest(target))
    assert len(rows) == EMPTY + FULL and peak < TOTAL * 0.6


def test_sparse_rows(db):
    db.create_dimension("rows")
    db.create_tensor("x", "float32", ("rows", 30_000), sparse=True)
    db.append("rows", {"x": scipy.sparse.csr_array((EMPTY, 30_000), dtype="float32")})
    full = scipy.sparse.csr_array(np.ones((100, 30_000), "float32"))
    with db.transaction():
        for _ in range(8):
            db.append("rows", {"x": full})
    loader = tw.Loader(tw.dataset(db), 8, memory="32MB", workers=2)
    found, peak = with_peak(lambda: sum(batch["x"].nnz for batch in loader))
    assert found == 800 * 30_000 and peak < 60e6


def test_a_row_too_large_to_hold_is_refused(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (1, 100_000, 100_000), "f8", chunks=(1, 100, 100))
    program = """
import resource, pytest, tensorwell as tw
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
db = tw.open("db", mode="a")
for use in (tw.dataset, db.ingest, lambda path: tw.export(path, "out.zarr")):
    with pytest.raises(tw.SchemaError, match="'x'.* takes 74.5 GiB, and the limit is 4 GiB"):
        use("huge.h5")
assert db.version == 0
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_row_too_large_to_hold_is_refused_in_an_open_array_too(db, tmp_path):
    db.create_dimension("rows")
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        x = file.create_dataset("x", (1, 10**10), "f8", chunks=(1, 1000))
        db.create_tensor("x", "f8", ("rows", 10**10))
        for use in (tw.dataset, db.ingest, lambda rows: db.append("rows", rows)):
            with pytest.raises(tw.SchemaError, match="limit is 4 GiB"):
                use({"x": x})
        with pytest.raises(tw.SchemaError, match="limit is 4 GiB"):
            db.create_tensor("y", data=x)
