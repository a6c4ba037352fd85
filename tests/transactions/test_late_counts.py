"""A delete by filter takes rows appended meanwhile, unless its count could have been seen."""

import subprocess
import sys

import numpy as np
import pytest

import tensorwell as tw


@pytest.fixture
def pair(tmp_path):
    (db := tw.open(tmp_path / "db", mode="a")).ingest({"label": [0, 1, 0]})
    return db, tw.open(tmp_path / "db", mode="a")


def test_a_count_that_is_dropped_makes_no_conflict(pair):
    db, other = pair
    with db.transaction():
        db.delete("rows", db["label"] == 0)
        other.append("rows", {"label": [0, 2]})
    assert db["label"][:].tolist() == [1, 2]


def test_transact_returns_the_count_of_its_commit(pair):
    db, other = pair
    calls = []

    def delete():
        calls.append(other.append("rows", {"label": [0, 2]}))
        return db.delete("rows", db["label"] == 0)

    assert db.transact(delete) == 3 and len(calls) == 1
    assert db["label"][:].tolist() == [1, 2]


@pytest.mark.parametrize(
    "keep",
    [
        lambda db, counts: counts.append(db.delete("rows", db["label"] == 0)),
        lambda db, counts: counts.extend(map(db.delete, ["rows"], [db["label"] == 0])),
        lambda db, counts: db.delete("rows", db["label"] == 0),
    ],
)
def test_a_count_that_may_be_seen_is_a_read(pair, keep):
    db, other = pair
    with pytest.raises(tw.ConflictError), db.transaction():
        keep(db, [])
        other.append("rows", {"label": [0]})


def test_a_slow_commit_gets_its_turn(tmp_path):
    db = tw.open(tmp_path / "db", mode="a")
    db.ingest({"label": np.random.default_rng(0).integers(0, 4, 4_000_000, np.int8)})
    db.delete("rows", db["label"] == 1)
    program = (
        "import sys, time, tensorwell as tw; db = tw.open(sys.argv[1], mode='a')\n"
        "while True: db.append('rows', {'label': [0, 2]}); print(flush=True); time.sleep(0.02)"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "db"], stdout=-1) as appender:
        try:
            appender.stdout.readline()
            assert db.transact(lambda: db.delete("rows", db["label"] == 0)) > 900_000
        finally:
            appender.kill()
    version = next(c.version for c in reversed(db.history()) if "delete" in c.changes[0])
    assert not (db.at(version)["label"][:] == 0).any()
