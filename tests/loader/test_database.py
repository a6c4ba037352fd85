"""Datasets and loaders over a database: every kind of tensor, versions, forks and pickles."""

import json
import pickle
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import every_kind, joined, plain, saved, stream

COUNT = 60


def columns():
    pixels = np.arange(COUNT * 48, dtype=np.uint8).reshape(COUNT, 4, 4, 3)
    return every_kind(COUNT) | {"photo": pixels, "packed": pixels.astype(np.int32)}


@pytest.fixture
def kinds(db):
    db.create_dimension("rows")
    db.create_tensor("x", "int64", ("rows",))
    db.create_tensor("grid", "float32", ("rows", 2, 3), chunks=(4, 1, 2))
    db.create_tensor("text", "string", ("rows",))
    db.create_tensor("maybe", "int16", ("rows",), nullable=True)
    db.create_tensor("tokens", "int32", ("rows", None))
    db.create_tensor("counts", "float64", ("rows", 5), sparse=True)
    db.create_tensor("photo", "uint8", ("rows", 4, 4, 3), codec="png")
    db.create_tensor("packed", "int32", ("rows", 4, 4, 3), codec="zstd")
    for start in range(0, COUNT, 7):
        db.append("rows", {name: column[start : start + 7] for name, column in columns().items()})
    return db


@pytest.fixture
def counter(db):
    db.create_dimension("rows")
    db.create_tensor("x", "int64", ("rows",))
    db.create_tensor("y", "int64", ("rows",), fill=0)
    db.append("rows", {"x": np.arange(100)})
    return db


def odd(batch):
    return batch["x"] % 2 == 1


RECIPES = {
    "plain": lambda ds: ds.with_index(),
    "filter and sort": lambda ds: ds.filter(odd).sort("text").fill_nulls({"maybe": -1}),
    "split": lambda ds: ds.split([0.5, 0.5])[1].map_rows(dict),
    "windows": lambda ds: ds.windows(10),
    "offsets": lambda ds: ds.windows({-1: re.compile(".*"), 1: "tokens"}, time="maybe"),
    "pack": lambda ds: ds.pack("tokens", 5),
    "mix": lambda ds: tw.mix([ds, ds.filter(odd).keep(re.compile(".*"))], [2, 1]),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_over_every_kind_of_tensor_give_what_arrays_do(kinds, recipe):
    stored, in_memory = (RECIPES[recipe](tw.dataset(source)) for source in (kinds, columns()))
    assert stored.schema == in_memory.schema
    options = {"shuffle": True, "last": "pad"}
    expected = stream(tw.Loader(in_memory, 8, **options))
    assert stream(tw.Loader(stored, 8, **options)) == expected
    with tw.Loader(stored, 8, executor="process", workers=1, **options) as loader:
        assert stream(loader) == expected


def test_a_mix_reads_patched_unwritten_and_deleted_rows(counter):
    counter["y"][[5, 60]] = [1, 2]
    counter["x"][7] = -7
    counter.delete("rows", [0, 1])
    ds = tw.dataset(counter)
    (batch,) = tw.Loader(tw.mix([ds, ds], [1, 1]).with_index(), 200, shuffle=True)
    for name in ("x", "y"):
        assert np.array_equal(batch[name], counter[name][:][batch["index"]])


@pytest.mark.parametrize(
    "source",
    [
        lambda db: tw.dataset(db),
        lambda db: tw.dataset(db).keep("x", "gaps").take(slice(7, 150)),
        lambda db: tw.dataset(db).take(slice(7, 150, 2)),
        lambda db: tw.dataset(db.select(steps=slice(20, 170))),
        lambda db: tw.dataset(db.select(steps=np.arange(190)[::-1], sensors=[2, 0])),
    ],
)
@pytest.mark.parametrize("stride", [1, 3])
def test_windows_cross_commits_patches_deletes_and_unwritten_rows(db, source, stride):
    db.create_dimension("steps")
    db.create_dimension("sensors", size=3)
    db.create_tensor("x", "int32", ("steps", "sensors", 5))
    db.create_tensor("gaps", "int16", ("steps",), fill=-1)
    db.create_tensor("maybe", "int16", ("steps",), nullable=True)
    db.create_tensor("packed", "int16", ("steps",), codec="zstd")
    for steps in np.array_split(np.arange(200), 9):
        rows = {"x": steps[:, None, None] * 15 + np.arange(15).reshape(3, 5), "packed": steps}
        db.append("steps", rows | ({"gaps": steps, "maybe": steps} if steps[0] % 2 else {}))
    db["x"][[30, 31, 77, 120]] = -5
    db.delete("steps", [0, 50, 51, 99])
    ds = source(db)
    whole, windows = ds[:], ds.windows(6, stride=stride)
    for starts in np.array_split(np.random.default_rng(0).permutation(len(windows)), 12):
        members = starts[:, None] * stride + np.arange(6)
        assert plain(windows[starts]) == plain({name: whole[name][members] for name in whole})


def test_rows_along_another_axis_of_a_view(db):
    db.create_dimension("genes", size=3)
    db.create_dimension("cells")
    db.create_tensor("matrix", "int64", ("genes", "cells"))
    matrix = np.arange(18).reshape(3, 6)
    db.append("cells", {"matrix": matrix})
    ds = tw.dataset(db.select(genes=[2, 0], cells=[1, 3, 4]), along="cells").with_index()
    assert plain(ds[1:]) == {"matrix": [[15, 3], [16, 4]], "index": [3, 4]}
    assert plain(tw.dataset({"m": db["matrix"]}, along="cells")[5]) == {"m": [5, 11, 17]}


def test_a_tensor_filter_works_through_other_recipes_and_pickles(counter):
    ds = tw.dataset(counter.select(counter["x"] >= 10)).take(slice(None, None, -2))
    ds = tw.concat([ds, ds]).with_index().filter(counter["x"] < 15)
    for copy in (ds, pickle.loads(pickle.dumps(ds))):
        assert copy[:]["index"].tolist() == [13, 11, 13, 11]
        assert copy.version == counter.version


@pytest.mark.parametrize("source", [lambda db: db, lambda db: {"x": db["x"], "z": db["y"]}])
def test_a_dataset_is_pinned_and_at_runs_its_filters_again(counter, source):
    ds = tw.dataset(source(counter)).filter(counter["x"] >= 96).filter(odd).map(dict)
    first = counter.version
    counter.append("rows", {"x": [101, 3]})
    counter["x"][0] = 111
    assert (ds[:]["x"].tolist(), ds.version) == ([97, 99], first)
    latest = ds.at(counter.version)
    assert latest[:]["x"].tolist() == ds.at(None)[:]["x"].tolist() == [111, 97, 99, 101]
    assert latest.at(first)[:]["x"].tolist() == [97, 99]


def test_a_changed_schema_is_refused(db):
    for name in ("rows", "genes"):
        db.create_dimension(name)
    db.create_tensor("m", "int8", ("rows", "genes"), fill=0)
    ds = tw.dataset(db, along="rows")
    db.append("genes", {"m": np.zeros((0, 2), np.int8)})
    grown = db.version
    del db["m"]
    for version in (grown, None):
        with pytest.raises(tw.SchemaError, match="'m'"):
            ds.at(version)


def test_a_row_keeps_its_side_through_deletes_and_compaction(counter):
    test = tw.dataset(counter).split([0.7, 0.3])[1]
    counter.delete("rows", counter["x"] < 13)
    counter.append("rows", {"x": np.arange(100, 150)})
    counter.compact()
    before, after = (ds[:]["x"].tolist() for ds in (test, test.at(None)))
    assert [x for x in after if x < 100] == [x for x in before if x >= 13] != after


@pytest.mark.parametrize("shuffle", [True, tw.BlockShuffle()])
def test_compaction_never_changes_the_stream(kinds, shuffle):
    before = stream(tw.Loader(tw.dataset(kinds), 8, shuffle=shuffle))
    kinds.compact()
    assert stream(tw.Loader(tw.dataset(kinds), 8, shuffle=shuffle)) == before


def test_refresh_moves_to_the_latest_version_between_epochs(counter):
    loader = tw.Loader(tw.dataset(counter).filter(odd), 16, shuffle=True)
    seen = []
    for batch in loader.repeat(2):
        seen.append(batch)
        if len(seen) == 1:
            counter.append("rows", {"x": [101, 102]})
            with pytest.raises(tw.StateError, match="between epochs"):
                loader.refresh()
        if len(seen) == 4:
            loader.refresh()
    assert sorted(joined(seen[:4], "x")) == list(range(1, 100, 2))
    assert sorted(joined(seen[4:], "x")) == list(range(1, 102, 2))
    assert loader.version == counter.version


@contextmanager
def appending(db):
    done = threading.Event()

    def append():
        while not done.is_set():
            db.append("rows", {"x": [1]})

    writer = threading.Thread(target=append)
    db.append("rows", {"x": [1]})
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()


def test_the_sources_of_one_database_keep_in_step_while_another_commits(counter):
    with appending(counter):
        for _ in range(30):
            ds = tw.dataset({name: counter[name] for name in ("x", "y")})
            both = tw.concat([ds.keep("x"), tw.dataset(counter, "x")]).at(None)
            assert None not in (ds.version, both.version)


RESUME = """
import json, sys
import tensorwell as tw
db = tw.open(sys.argv[1])
loader = tw.Loader(tw.dataset(db).filter(db["x"] < 70), 8)
loader.load_state_dict(json.loads(sys.argv[2]))
print(json.dumps([loader.version, [x for batch in loader.repeat(2) for x in batch["x"].tolist()]]))
"""


def test_a_new_process_resumes_at_the_saved_version_while_another_appends(counter, tmp_path):
    loader = tw.Loader(tw.dataset(counter).filter(counter["x"] < 70), 8, shuffle=True)
    batches = loader.repeat(2)
    list(islice(batches, 3))
    command = [sys.executable, "-c", RESUME, tmp_path / "test.tw", json.dumps(loader.state_dict())]
    counter.delete("rows", [0, 1])
    with appending(counter):
        found = json.loads(subprocess.check_output(command))
    assert found == [loader.version, joined(batches, "x")]


def test_a_mix_of_two_databases_returns_to_both_versions(counter, tmp_path):
    other = tw.open(tmp_path / "other.tw", mode="a")
    other.create_dimension("rows")
    other.create_tensor("x", data=-np.arange(9), dims=("rows",))

    def make():
        ds = tw.mix([tw.dataset({"x": counter["x"]}), tw.dataset(other)], [1, 1])
        return tw.Loader(ds, 4, shuffle=True)

    first = make()
    for db in (counter, other):
        db.append("rows", {"x": [500]})
    second = make()
    second.load_state_dict(saved(first))
    assert stream(second) == stream(first)


def test_a_state_of_another_database_or_an_expired_version_is_refused(counter, tmp_path):
    state = tw.Loader(tw.dataset(counter, "x"), 8).state_dict()
    other = tw.open(tmp_path / "other.tw", mode="a")
    other.create_dimension("rows")
    other.create_tensor("x", data=np.arange(100), dims=("rows",))
    with pytest.raises(tw.StateError, match="other data"):
        tw.Loader(tw.dataset(other), 8).load_state_dict(state)
    counter["x"][0] = 5
    counter.gc(keep=timedelta(0))
    with pytest.raises(tw.ExpiredError):
        tw.Loader(tw.dataset(counter, "x"), 8).load_state_dict(state)


def test_both_sides_of_a_fork_read(counter, tmp_path):
    program = """
import os, sys, tensorwell as tw
loader = tw.Loader(tw.dataset(tw.open(sys.argv[1])), 8, shuffle=True)
list(loader)
child = os.fork()
total = sum(batch["x"].sum() for batch in loader)
if not child:
    os._exit(int(total != 4950))
assert total == 4950 and os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "test.tw"], check=True, timeout=120)


@pytest.mark.parametrize(("buffer_rows", "lanes"), [(5, 1), (256, 3), (4096, 1)])
def test_a_small_buffer_draws_on_many_parts_of_a_database(db, buffer_rows, lanes):
    db.create_tensor("x", data=np.arange(60_001))
    shuffle = tw.BlockShuffle(buffer_rows, lanes=lanes)
    batches = [batch["x"] for batch in tw.Loader(tw.dataset(db), 256, shuffle=shuffle)]
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(60_001))
    assert np.mean([len(set(batch // 6000)) for batch in batches]) > 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda db: tw.dataset(db, along=0), "name one of the workspace's dimensions"),
        (lambda db: tw.dataset({"x": db["x"]}, along=3), "has the dims"),
        (lambda db: tw.dataset({"all": db}), "whole workspace"),
        (lambda db: tw.dataset(db).take(db["x"] < 3), "pass it to filter"),
        (lambda db: tw.dataset(db).take([99]).at(db.version - 1), "take cannot move"),
    ],
)
def test_a_mistake_names_its_remedy(counter, make, message):
    with pytest.raises(tw.SchemaError, match=message):
        make(counter)
