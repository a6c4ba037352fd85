"""Filters, views, indexes and groupby."""

import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import tensorwell as tw
from tensorwell._layout.fetch.streams import Streams

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
DAY = np.datetime64("2020-01-01")
CONSTANTS = {
    "rising": st.integers(-5, 7000) | st.sampled_from([10.5, 2**70, np.nan]),
    "small": st.integers(-1, 300),
    "huge": st.integers(2**63, 2**63 + 600),
    "real": st.sampled_from([0.1, 0.25, np.float64(0.1), -0.0, 1, np.nan, np.inf]),
    "text": st.sampled_from(["n7", "n123", "n7\0", "", "zz"]),
    "when": st.integers(-2, 900).map(lambda hours: DAY + np.timedelta64(hours * 12, "h")),
    "maybe": st.integers(0, 500),
}


def random_columns(rng, start, count):
    real = rng.choice(np.array([0.1, 0.25, -0.0, np.nan, *rng.random(300)], "float32"), count)
    when = DAY + rng.integers(400, size=count).astype("timedelta64[D]")
    when[::97] = np.datetime64("NaT")
    return {
        "rising": np.arange(start, start + count),
        "small": rng.integers(256, size=count, dtype=np.uint8),
        "huge": rng.integers(500, size=count, dtype=np.uint64) + np.uint64(2**63),
        "real": real,
        "text": np.array([f"n{n}" for n in rng.integers(200, size=count)], dtype=object),
        "when": when,
        "maybe": np.ma.MaskedArray(rng.integers(500, size=count), rng.random(count) < 0.2),
    }


@pytest.fixture(scope="module", params=["plain", "indexed", "compacted"])
def table(request, tmp_path_factory):
    """Several segments, with patches and deletes over them; and the same in NumPy."""
    rng, db = np.random.default_rng(0), tw.open(tmp_path_factory.mktemp("db"), "a")
    db.create_dimension("rows")
    model = random_columns(rng, 0, 2000)
    for name, values in model.items():
        db.create_tensor(name, dims=("rows",), data=values)
        if request.param != "plain":
            db.create_index(name)
    for count in (3000, 5, 1500):
        more = random_columns(rng, len(model["rising"]), count)
        db.append("rows", more)
        join = {"maybe": np.ma.concatenate}
        model = {n: join.get(n, np.concatenate)([model[n], more[n]]) for n in model}
    for count in (1200, 10):
        rows = rng.choice(6000, count, replace=False)
        for name, values in random_columns(rng, 100, count).items():
            db[name][rows] = model[name][rows] = values
    kept = rng.random(len(model["rising"])) > 0.02
    db.delete("rows", ~kept)
    if request.param == "compacted":
        db.compact()
    return db, {name: values[kept] for name, values in model.items()}


def draw_filter(data, db, model, depth):
    form = data.draw(
        st.sampled_from(["compare", "compare", "isin", "other", *["join", "not"] * depth])
    )
    if form == "join":
        join = data.draw(st.sampled_from([operator.and_, operator.or_, operator.xor]))
        sides = [draw_filter(data, db, model, depth - 1) for _ in range(2)]
        return tuple(map(join, *sides))
    if form == "not":
        return tuple(~side for side in draw_filter(data, db, model, depth - 1))
    name, compare = data.draw(st.sampled_from(list(model))), data.draw(st.sampled_from(COMPARISONS))
    if form == "other":
        if compare is operator.eq:
            return db[name].is_null(), np.ma.getmaskarray(model[name])
        return compare(db["maybe"], db["small"]), compare(model["maybe"], model["small"]).filled(
            False
        )

    def expected(compare, constant):
        constant = np.array(constant, object) if name == "text" else constant
        return np.ma.filled(compare(model[name], constant), False)

    if form == "isin":
        members = [
            m for m in data.draw(st.lists(CONSTANTS[name], max_size=4)) if type(m) is not np.float64
        ]
        masks = [expected(operator.eq, member) for member in members]
        return db[name].isin(members), np.any([np.zeros(len(model[name]), bool), *masks], axis=0)
    constant = data.draw(CONSTANTS[name])
    return compare(db[name], constant), expected(compare, constant)


@settings(max_examples=200)
@given(st.data())
def test_filters_match_numpy(table, data):
    db, model = table
    condition, mask = draw_filter(data, db, model, data.draw(st.integers(0, 2)))
    assert np.array_equal(db.select(condition).positions("rows"), np.flatnonzero(mask))


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts what reads ask of the streams."""
    total, view, copy = [0], Streams.view, Streams.copy

    def counting_view(self, part, start, length):
        total[0] += length
        return view(self, part, start, length)

    def counting_copy(self, parts, starts, lengths, unit, out, targets=None):
        total[0] += out.nbytes
        return copy(self, parts, starts, lengths, unit, out, targets)

    monkeypatch.setattr(Streams, "view", counting_view)
    monkeypatch.setattr(Streams, "copy", counting_copy)
    return total


def test_bounds_and_indexes_spare_most_of_the_reading(db, bytes_read):
    db.create_dimension("rows")
    shuffled = np.random.default_rng(0).permutation(500_000)
    db.create_tensor("time", "int64", ("rows",))
    db.create_tensor("id", "int64", ("rows",))
    db.create_index("id")
    for start in range(0, 500_000, 50_000):
        db.append(
            "rows", {"time": np.arange(start, start + 50_000), "id": shuffled[start:][:50_000]}
        )
    for condition, expected, share in [
        (db["time"] > 499_997, [499_998, 499_999], 0.11),
        (db["id"] == shuffled[77], [77], 0.03),
    ]:
        bytes_read[0] = 0
        assert db.select(condition).positions("rows").tolist() == expected
        assert 0 < bytes_read[0] < share * shuffled.nbytes


@pytest.fixture
def atlas(db):
    db.create_dimension("cells")
    db.create_dimension("genes")
    db.create_tensor("x", dims=("cells", "genes"), data=np.arange(20).reshape(5, 4))
    db.create_tensor("age", dims=("cells",), data=[5, 1, 4, 2, 3])
    db.create_tensor("gene", dims=("genes",), data=list("abcd"))
    return db


def test_a_view_selects_on_several_dimensions_and_stays_at_its_version(atlas):
    view = atlas.select(atlas["age"] > 1, atlas["gene"].isin(["d", "b"]), atlas["age"] < 5)
    atlas["x"][:] = 0
    atlas.delete("cells", 0)
    for same in (view, pickle.loads(pickle.dumps(view))):
        assert same["x"][:].tolist() == [[9, 11], [13, 15], [17, 19]]
        assert same.version == atlas.version - 2 and same.dimensions == {"cells": 3, "genes": 2}
    narrower = view.select(view["age"] != 2, genes=[1, 1, 0])
    assert narrower.positions("cells").tolist() == [2, 4]
    assert narrower["x"][-1].tolist() == [19, 19, 17]
    assert view["x"][view["age"] == 2].tolist() == [[13, 15]]


def test_a_filter_from_another_version_or_view_matches_by_row(atlas):
    old, some = atlas.at(atlas.version), atlas.select(cells=slice(3))
    atlas.delete("cells", 0)
    atlas["age"][2] = 9
    atlas.append("cells", {"x": [[0] * 4], "age": [4]})
    assert atlas.select(atlas["age"] != old["age"]).positions("cells").tolist() == [2]
    assert atlas["age"][~(some["age"] == 1)].tolist() == [4, 9, 3, 4]
    assert atlas["age"][some["age"] != 1].tolist() == [4]


def test_filters_write_and_delete(atlas):
    atlas["x"].oindex[atlas["age"] <= 2, atlas["gene"] == "a"] = -1
    assert atlas.delete("cells", np.int64(4) <= atlas["age"]) == 2
    assert atlas["x"][:, 0].tolist() == [-1, -1, 16]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda db: bool(db["age"] > 1), "no single truth value"),
        (lambda db: 1 < db["age"] < 3, "no single truth value"),
        (lambda db: (db["age"] > 1) & True, "cannot be joined"),
        (lambda db: db["x"] > 1, "has 2 axes"),
        (lambda db: db["age"] == "5", "holds int64, and cannot be compared with '5'"),
        (lambda db: db["age"] == [1, 2], r"use isin\(\)"),
        (lambda db: operator.eq(db["age"], None), r"use is_null\(\)"),
        (lambda db: db["gene"].isin("ab"), "needs a list"),
        (lambda db: db["age"] == db["gene"], "one dimension"),
        (lambda db: db.select((db["age"] > 1) & (db["gene"] == "a")), "different dimensions"),
        (lambda db: db["x"][db["gene"] == "a"], "another dimension"),
        (lambda db: db.select(np.ones(5, bool)), "name the dimension"),
        (lambda db: db.select(cell=[0]), "did you mean 'cells'"),
        (lambda db: db.create_index("x"), "Cannot index"),
        (lambda db: db.groupby("x"), "rank-1"),
        (lambda db: db.groupby("age").agg("gene", ["count"]), "same dimension"),
        (lambda db: db.groupby("age").agg("x", ["median"]), "no statistic 'median'"),
    ],
)
def test_mistakes_are_explained(atlas, mistake, words):
    with pytest.raises(tw.SchemaError, match=words):
        mistake(atlas)


REFERENCE = {
    "sum": np.sum,
    "nnz": np.count_nonzero,
    "min": np.min,
    "max": np.max,
    "first": lambda rows, axis: rows[0],
    "mean": np.mean,
    "var": np.var,
    "std": np.std,
}


@pytest.mark.parametrize("form", ["dense", "sparse", "transposed"])
def test_groupby_matches_numpy_across_blocks(db, form):
    rng = np.random.default_rng(0)
    values = rng.integers(-3, 9, size=(3000, 900), dtype=np.int8) * (rng.random((3000, 900)) < 0.3)
    values[:, :2] = [5, -5]
    names = rng.choice(np.array(["t", "b", "nk", None]), 3000)
    db.create_dimension("cells")
    db.create_tensor("kind", dims=("cells",), data=names, nullable=True)
    dims = (900, "cells") if form == "transposed" else ("cells", 900)
    db.create_tensor(
        "x",
        dims=dims,
        data={"dense": values, "sparse": sparse.csr_array(values), "transposed": values.T}[form],
    )
    labels, found = db.select(cells=slice(5, None)).groupby("kind").agg("x", ["count", *REFERENCE])
    groups = [values[5:][names[5:] == label] for label in ["b", "nk", "t"]]
    assert labels.tolist() == ["b", "nk", "t"]
    assert found["count"].tolist() == list(map(len, groups))
    for name, reference in REFERENCE.items():
        np.testing.assert_allclose(found[name], [reference(g, axis=0) for g in groups], atol=1e-12)


def test_groupby_is_stable_under_a_large_offset_and_skips_nulls(db):
    db.create_dimension("rows")
    db.create_tensor("group", dims=("rows",), data=[0, 0, 0, 0, 1])
    db.create_tensor("x", dims=("rows",), data=[1e15 + 1, None, 1e15 + 2, 1e15 + 3, None])
    _, found = db.groupby("group").agg("x", ["count", "var", "mean"])
    assert found["count"].tolist() == [3, 0] and found["mean"].tolist() == [1e15 + 2, None]
    assert found["var"][0] == pytest.approx(2 / 3, rel=1e-12)
    labels, found = db.select(rows=[]).groupby("group").agg("x", "max")
    assert labels.shape == found["max"].shape == (0,)
