"""A log that is missing, in whole or in part, is damage. Nothing builds on it or judges by it."""

import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest

import tensorwell as tw
from tests.transactions.simulated import SimulatedStore

NOW = timedelta(0)


def build(db, commits):
    for number in range(commits):
        db.ingest({"x": [number]})


@pytest.mark.parametrize("commits", [1, 25])
@pytest.mark.parametrize("lost", [["log"], ["log", "checkpoints"]])
@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_copy_without_its_log_does_not_open(location, commits, lost, mode):
    build(tw.open(location, mode="a"), commits)
    for folder in lost:
        shutil.rmtree(Path(location, folder))
    files = set(Path(location).rglob("*"))
    with pytest.raises(tw.CorruptionError, match=r"log/main/.* is missing"):
        tw.open(location, mode)
    assert set(Path(location).rglob("*")) == files


def test_an_open_handle_removes_nothing_once_a_record_has_gone(location):
    build(db := tw.open(location, mode="a"), 25)
    db.compact()
    sorted(Path(location).glob("log/main/*/*"))[3].unlink()
    files = set(Path(location).rglob("*"))
    for upkeep in (lambda: db.gc(keep=NOW), db.verify):
        with pytest.raises(tw.CorruptionError, match="0000000000000004"):
            upkeep()
    assert set(Path(location).rglob("*")) == files


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("commits", "width"), [(3, 1), (7, 5), (19, 17), (30, 25), (70, 65)])
def test_an_idle_writer_never_commits_into_a_gap(remote, commits, width):
    store = SimulatedStore(remote=remote)
    build(idle := store.open(), 1)
    build(store.open(), commits)
    for key in sorted(key for key in store.files if key.startswith("log/"))[1 : 1 + width]:
        del store.files[key]
    before = set(store.files)
    time.sleep(0.02)
    with pytest.raises(tw.CorruptionError, match="is missing"):
        build(idle, 1)
    assert set(store.files) == before


def test_the_files_of_a_first_transaction_are_no_sign_of_damage(location):
    db = tw.open(location, mode="a")
    with db.transaction():
        db.create_tensor("x", data=range(1_000_000), codec="none")
        assert list(Path(location, "data").iterdir()) and tw.open(location).version == 0


@pytest.mark.parametrize("commits", [1, 3, 30])
def test_a_rebuilt_database_is_named_as_such(location, commits):
    build(old := tw.open(location, mode="a"), 3)
    shutil.rmtree(location)
    build(tw.open(location, mode="a"), commits)
    for use in (lambda: old["x"][:], lambda: build(old, 1), lambda: old.gc(keep=NOW), old.verify):
        with pytest.raises(tw.StateError, match="now holds another database"):
            use()
    assert tw.open(location)["x"][:].tolist() == list(range(commits))
