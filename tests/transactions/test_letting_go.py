"""A reader that has moved on holds no removed file, and maps those that it needs only once."""

import os
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._storage import local

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")


def held(location, process="self"):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    lines += [os.path.realpath(link) for link in Path(f"/proc/{process}/fd").iterdir()]
    return [line for line in lines if location in line and "(deleted)" in line]


@pytest.fixture
def writer(location):
    db = tw.open(location, mode="a")
    db.ingest({"x": np.random.default_rng(0).random((1000, 8))})
    return db


def rewrite(db):
    db.delete("rows", [0])
    db.compact()


def replace(db):
    values = db["x"][1:]
    del db["x"]
    db.delete("rows", [0])
    db.create_tensor("x", "float64", ("rows", 8))[:] = values


@pytest.mark.parametrize("change", [rewrite, replace])
def test_a_handle_lets_go_before_the_files_are_removed(writer, location, change):
    reader = tw.open(location)
    for left in (999, 998):
        reader["x"][:]
        change(writer)
        assert len(reader["x"][:]) == left
        writer.gc(keep=timedelta(0))
        assert not held(location)


def test_a_dataset_lets_go_of_what_it_read_after_its_handle_had_moved_on(writer, location):
    reader = tw.open(location)
    dataset = tw.dataset(reader)
    rewrite(writer)
    version = reader.version
    dataset[np.arange(1000)]
    dataset = dataset.at(version)
    writer.gc(keep=timedelta(0))
    assert len(dataset[np.arange(999)]["x"]) == 999 and not held(location)


def test_a_handle_lets_go_of_past_versions_once_they_expire(writer, location):
    rewrite(writer)
    reader = tw.open(location)
    reader.at(1)["x"][:]
    writer.gc(keep=timedelta(0))
    assert len(reader["x"][:]) == 999 and not held(location)


def test_a_kept_version_holds_no_file_of_a_later_one(writer, location):
    writer.tag("kept")
    reader = tw.open(location)
    kept = reader.at("kept")
    kept["x"][:]
    writer.ingest({"x": np.ones((5, 8))})
    reader["x"][:]
    rewrite(writer)
    writer.gc(keep=timedelta(0))
    assert len(reader["x"][:]) == 1004 and not held(location)


def test_the_files_of_a_failed_transaction_are_let_go(writer, location):
    with pytest.raises(ZeroDivisionError), writer.transaction():
        writer.append("rows", {"x": np.ones((100_000, 8))})
        assert writer["x"][-1, 0].item() / 0
    assert not held(location)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_loader_and_its_workers_let_go(writer, location, executor):
    dataset = tw.dataset(tw.open(location)).map(
        lambda batch: {"pid": np.full(len(batch["x"]), os.getpid())}
    )
    with tw.Loader(dataset, 100, shuffle=True, executor=executor, workers=1) as loader:
        list(loader)
        rewrite(writer)
        loader.refresh()
        processes = {int(batch["pid"][0]) for batch in loader}
        writer.gc(keep=timedelta(0))
        assert not [line for process in ("self", *processes) for line in held(location, process)]


def test_a_commit_does_not_make_a_reader_map_its_files_again(writer, location):
    reader = tw.open(location)
    with mock.patch.object(local, "map_file", wraps=local.map_file) as mapping:
        for _ in range(5):
            reader["x"][0]
            writer.ingest({"x": np.ones((1, 8))})
            reader["x"][-1]
    assert mapping.call_count == 1 + 5
