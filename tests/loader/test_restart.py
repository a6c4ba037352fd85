"""A script that starts again defines its dataset at the latest version, and still resumes."""

import re
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import plain, saved, stream


@pytest.fixture
def atlas(db):
    for name in ("cells", "genes"):
        db.create_dimension(name)
    db.create_tensor("matrix", "int64", ("cells", "genes"), fill=0)
    db.create_tensor("coding", "bool", ("genes",))
    db.create_tensor("tag", "int64", ("cells",), nullable=True)
    db.create_tensor("note", "string", ("cells",), fill="")
    db.append("genes", {"coding": [True, False, True]})
    db.append("cells", {"matrix": np.arange(120).reshape(40, 3), "tag": [1, None, 2, 3] * 10})
    return db


def cells(source, fields=None):
    return tw.dataset(source, fields, along="cells")


EVERY = re.compile(".*")
SCRIPTS = {
    "whole": cells,
    "patterns": lambda db: cells(db, re.compile("[mt].*")).keep(EVERY),
    "view": lambda db: cells(db.select(db["coding"] == np.True_, db["tag"] < 3)),
    "dict": lambda db: tw.dataset({"m": db["matrix"], "t": db["tag"]}).with_index(),
    "maps": lambda db: (
        cells(db)
        .fill_nulls({re.compile("t.*"): 0})
        .filter(lambda batch: batch["matrix"][:, 0] % 2 == 0)
        .map_rows(lambda row, rng: {**row, "draw": rng.random()}, rng=True)
    ),
    "mixed windows": lambda db: tw.mix(
        [part.windows({0: EVERY, 1: "matrix"}) for part in cells(db).split([0.5, 0.5])], [2, 1]
    ),
}
WRITERS = {
    "a new tensor": lambda db: db.create_tensor("twin", "float32", ("cells", 2), fill=1),
    "more genes": lambda db: db.append("genes", {"coding": [True]}),
    "fewer genes": lambda db: db.delete("genes", [0]),
    "a tensor gone": lambda db: db.__delitem__("note"),
    "a tensor renamed": lambda db: db.move("note", "remark"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_goes_on_as_the_unbroken_run_does(atlas, script, writer):
    unbroken = tw.Loader(SCRIPTS[script](atlas), 4, shuffle=tw.BlockShuffle(8), last="pad")
    batches = unbroken.repeat(2)
    list(islice(batches, 2))
    state = saved(unbroken)
    WRITERS[writer](atlas)
    atlas.append("cells", {"tag": [1, 2]})
    resumed = tw.Loader(SCRIPTS[script](atlas), 4, last="pad")
    resumed.load_state_dict(state)
    assert (resumed.schema, saved(resumed)) == (unbroken.schema, state)
    assert stream(resumed.repeat(2)) == stream(batches)


@pytest.mark.parametrize("later_rows", [0, 2])
def test_a_tensor_that_came_before_a_refresh_stays_out(atlas, later_rows):
    unbroken = tw.Loader(cells(atlas), 4, shuffle=True)
    WRITERS["a new tensor"](atlas)
    unbroken.refresh()
    atlas.append("cells", {"tag": [1] * later_rows})
    with tw.Loader(cells(atlas), 4, executor="process", workers=1) as resumed:
        resumed.load_state_dict(saved(unbroken))
        assert stream(resumed) == stream(unbroken)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda db: cells(db, "matrix"), cells),
        (cells, lambda db: cells(db, "matrix")),
        (cells, lambda db: cells(db).keep("twin")),
        (cells, lambda db: cells(db).sort("tag")),
        (lambda db: cells(db.select(genes=[0])), lambda db: cells(db.select(genes=[1]))),
        (lambda db: cells(db).take([3]), lambda db: cells(db).take([41])),
        (lambda db: tw.dataset({"a": db["note"]}), lambda db: tw.dataset({"a": db["other"]})),
    ],
)
def test_another_recipe_is_still_refused(atlas, first, second):
    atlas.create_tensor("other", "string", ("cells",), fill="")
    state = saved(tw.Loader(first(atlas), 4))
    WRITERS["a new tensor"](atlas)
    atlas.append("cells", {"tag": [1, 2]})
    loader = tw.Loader(second(atlas), 4)
    with pytest.raises(tw.StateError):
        loader.load_state_dict(state)
    assert loader.version == atlas.version


def test_tensors_of_two_versions_in_one_dict_each_keep_theirs(atlas):
    before = atlas.at(atlas.version)
    atlas["tag"][0] = 7

    def make():
        return tw.dataset({"new": atlas["tag"], "old": before["tag"], "same": atlas["tag"]})

    state = saved(tw.Loader(make(), None))
    atlas["tag"][0] = 8
    assert plain(make()[0]) == {"new": 8, "old": 1, "same": 8}
    loader = tw.Loader(make(), None)
    loader.load_state_dict(state)
    assert plain(next(iter(loader))) == {"new": 7, "old": 1, "same": 7}


def test_a_checkpoint_keeps_the_tensors_in_order_of_age(atlas, tmp_path):
    unbroken = tw.Loader(cells(atlas), 4)
    atlas.create_tensor("added", "int8", ("cells",), fill=0)
    while not any((tmp_path / "test.tw" / "checkpoints").rglob("*")):
        atlas.attrs["count"] = atlas.version
    unbroken.refresh()
    resumed = tw.Loader(cells(tw.open(tmp_path / "test.tw")), 4)
    resumed.load_state_dict(saved(unbroken))
    assert list(resumed.schema) == ["matrix", "tag", "note"]
