"""Hundreds of bands and patches give the right values, for little more work than a few do."""

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._layout.grid.locate import Sheet

KINDS = {
    "dense": {},
    "tiled": {"chunks": (4, 2)},
    "zstd": {"codec": "zstd"},
    "nullable": {"nullable": True},
    "sparse": {"sparse": True},
}


def dense(values):
    return values.toarray() if hasattr(values, "toarray") else values


def matrix(tmp_path, model, kind):
    db = tw.open(tmp_path / "layers.tw", mode="a")
    db.create_dimension("cells")
    db.create_dimension("genes")
    return db, db.create_tensor("x", dims=("cells", "genes"), data=model, **KINDS[kind])


@pytest.fixture
def lookups(monkeypatch):
    calls, locate = [], Sheet.locate
    monkeypatch.setattr(Sheet, "locate", lambda self, ids: calls.append(1) or locate(self, ids))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_appended_columns_are_read_with_one_lookup(tmp_path, kind, lookups):
    rng = np.random.default_rng(0)
    model = rng.integers(3, size=(40, 5))
    db, tensor = matrix(tmp_path, model, kind)
    with db.transaction():
        for _ in range(200):
            columns = rng.integers(3, size=(40, rng.integers(1, 4)))
            db.append("genes", {"x": columns})
            model = np.hstack([model, columns])
    lookups.clear()
    np.testing.assert_array_equal(dense(tensor[[7, 3, 7]]), model[[7, 3, 7]])
    assert len(lookups) <= 3

    for column in range(100, 110):
        tensor[:, column] = model[:, column] = rng.integers(3, size=40)
    db.delete("cells", [0, 9])
    db.delete("genes", [2, 50, 104])
    model = np.delete(np.delete(model, [0, 9], 0), [2, 50, 104], 1)
    for genes in (slice(None), slice(90, 120), rng.integers(len(model.T), size=50), [3], [4]):
        dataset = tw.dataset(db.select(genes=genes), along="cells")
        for rows in rng.integers(38, size=(2, 10)):
            np.testing.assert_array_equal(dense(dataset[rows]["x"]), model[rows][:, genes])
    db.compact()
    np.testing.assert_array_equal(dense(tensor[:]), model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_transaction_that_changes_single_cells(tmp_path, kind, lookups):
    rng = np.random.default_rng(1)
    model = rng.integers(3, size=(300, 20))
    db, tensor = matrix(tmp_path, model, kind)
    with db.transaction():
        for row, column in rng.integers((300, 20), size=(400, 2)).tolist():
            tensor[row, column] += 1
            model[row, column] += 1
    lookups.clear()
    np.testing.assert_array_equal(dense(tensor[[0, 299]]), model[[0, 299]])
    assert len(lookups) < 20
    np.testing.assert_array_equal(dense(tensor[:]), model)
