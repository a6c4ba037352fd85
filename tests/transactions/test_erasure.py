"""Once its versions have expired, what was deleted is in no file."""

import base64
import shutil
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import tensorwell as tw

NOW = timedelta(0)
SECRET = 4111111111111111
FORMS = (b"%d" % SECRET, np.int64(SECRET).tobytes())


def traces(location):
    """The files with the secret in them, as text, as bytes, or as base64 in any alignment."""
    encoded = [base64.b64encode(bytes(n) + f)[4:-4] for f in FORMS for n in (3, 4, 5)]
    files = filter(Path.is_file, Path(location).rglob("*"))
    return [p for p in files if any(form in p.read_bytes() for form in (*FORMS, *encoded))]


def deleted_row(db):
    db.append("rows", {"x": [SECRET], "text": [str(SECRET)]})
    yield
    db.delete("rows", db["x"] == SECRET)


def indexed_row(db):
    db.append("rows", {"x": [SECRET, *range(2000)], "text": [""] * 2001})
    db.create_index("x")
    yield
    db.delete("rows", db["x"] == SECRET)


def overwritten_cell(db):
    db["x"][1] = SECRET
    yield
    db["x"][1] = 1


def attribute(db):
    db.attrs["short"], db["x"].attrs["long"] = SECRET, f"{SECRET} " * 1000
    db.attrs[str(SECRET)] = True
    yield
    db.attrs["short"] = 0
    del db["x"].attrs["long"], db.attrs[str(SECRET)]


def dropped_tensor(db):
    with db.transaction():
        db.create_tensor("doomed", data=[SECRET], fill=SECRET)
        db.create_tensor("neighbour", data=[1])
    yield
    del db["doomed"]


def undone_write(db):
    with db.transaction():
        db.create_tensor("neighbour", data=[1])
        with pytest.raises(ZeroDivisionError), db.transaction():
            db["x"][0] = SECRET
            raise ZeroDivisionError
    yield


def cell_of_a_huge_tensor(db):
    db.create_tensor("huge", "int64", (100_000, 100_000))
    db["huge"][5, :], db["huge"][:, 7] = 1, SECRET
    yield
    db["huge"][:, 7] = 2


@pytest.fixture
def rows(location):
    db = tw.open(location, mode="a")
    db.ingest({"x": [0, 1, 2], "text": ["a", "b", "c"]})
    return db


@pytest.mark.parametrize("commits", [0, 45])
@pytest.mark.parametrize(
    "story",
    [
        *(deleted_row, indexed_row, overwritten_cell, attribute),
        *(dropped_tensor, undone_write, cell_of_a_huge_tensor),
    ],
)
def test_gc_erases(rows, location, story, commits):
    steps = story(rows)
    next(steps)
    for number in range(commits):
        rows.append("rows", {"x": [number], "text": [""]})
    assert traces(location)
    next(steps, None)
    expected, reader = rows["x"][:].tolist(), tw.open(location)
    rows.compact()
    rows.gc(keep=NOW)
    assert not traces(location)
    for db in (rows, reader, tw.open(location)):
        assert db["x"][:].tolist() == expected
        db.verify()


def test_a_tag_keeps_its_version_until_it_goes(rows, location):
    for _ in deleted_row(rows):
        rows.tag("kept")
    rows.compact()
    rows.gc(keep=NOW)
    shutil.rmtree(Path(location, "checkpoints"))
    assert tw.open(location).at("kept")["x"][-1] == SECRET
    rows.untag("kept")
    rows.gc(keep=NOW)
    assert not traces(location)


def test_slots_stay_filled_and_an_idle_writer_commits_after_them(rows, location):
    idle = tw.open(location, mode="a")
    for number in range(30):
        with rows.transaction(f"step {number}"):
            rows["x"][0] = number
    rows.gc(keep=NOW)
    last = rows.version
    assert len(list(Path(location).glob("log/main/*/*"))) == last
    idle.append("rows", {"x": [9], "text": [""]})
    assert rows.version == last + 1 and rows["x"][:].tolist() == [29, 1, 2, 9]
    assert "step 3" in [commit.message for commit in tw.open(location).history()]


def test_a_lost_base_is_damage(rows, location):
    rows["x"][0] = 5
    rows.gc(keep=NOW)
    for folder in ("bases", "checkpoints"):
        shutil.rmtree(Path(location, folder))
    with pytest.raises(tw.CorruptionError, match="'bases'"):
        tw.open(location)


def test_collectors_run_beside_each_other_and_a_writer(rows, location):
    done, errors = threading.Event(), []

    def collect():
        db = tw.open(location, mode="a")
        try:
            while not done.wait(0.01):
                db.gc(keep=NOW)
        except Exception as error:
            errors.append(error)

    collectors = [threading.Thread(target=collect) for _ in range(2)]
    for thread in collectors:
        thread.start()
    try:
        for number in range(40):
            rows.append("rows", {"x": [number], "text": [""]})
    finally:
        done.set()
        for thread in collectors:
            thread.join()
    assert not errors and tw.open(location)["x"][3:].tolist() == list(range(40))
    rows.verify()


def test_checkpoints_grow_with_the_changes_and_upkeep_frees_them(location):
    def saved():
        return sum(p.stat().st_size for p in Path(location).glob("checkpoints/**/*") if p.is_file())

    rng, db, sizes = np.random.default_rng(0), tw.open(location, mode="a"), []
    db.ingest({"x": np.arange(1_000_000, dtype="i4")})
    for _ in range(4):
        for _ in range(100):
            db.delete("rows", rng.integers(0, 900_000, 100))
        sizes.append(saved())
    assert sizes[3] < 8 * sizes[0]  # It would be 16 times, if each checkpoint held every gap.
    expected = db["x"][:]
    assert np.array_equal(tw.open(location)["x"][:], expected)
    db.compact()
    db.gc(keep=NOW)
    assert saved() < sizes[3] / 1.5 and np.array_equal(tw.open(location)["x"][:], expected)
