"""Recipes that a loop builds, a step at a time."""

import pickle
from functools import reduce

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved


def chained(parts):
    return reduce(lambda so_far, part: tw.concat([so_far, part]), parts)


def test_thousands_of_concats_read_resume_move_and_pickle(tmp_path):
    db = tw.open(tmp_path / "rows.tw", mode="a")
    db.ingest({"x": np.arange(4)})
    ds = chained([tw.dataset(db)] * 2000)
    assert pickle.loads(pickle.dumps(ds)).with_index()[:]["index"].tolist() == [0, 1, 2, 3] * 2000
    assert sum(map(len, ds.filter(db["x"] > 0).split([0.5, 0.5], by="x"))) == 6000
    loader = tw.Loader(ds, 4000, shuffle=tw.BlockShuffle(100))
    state, expected = saved(loader), joined(loader, "x")
    db.ingest({"x": [4]})
    resumed = tw.Loader(ds.at(None), 4000)
    assert len(resumed.dataset) == 10_000
    resumed.load_state_dict(state)
    assert joined(resumed, "x") == expected
    assert len(pickle.loads(pickle.dumps(tw.mix([ds, ds], [1, 1])))[:]["x"]) == 16_000


class Blocked(tw.Source):
    schema = {"x": tw.Field("int64")}  # noqa: RUF012

    def __init__(self, first, blocks):
        self.first, self.blocks = first, blocks

    def __len__(self):
        return 12

    def read(self, rows, fields):
        return {"x": rows + self.first}


def test_nested_concats_keep_their_saved_state_and_order():
    blocks = [2, None, 5, [0, 1, 12], 3, 4]
    parts = [tw.dataset(Blocked(12 * n, own)) for n, own in enumerate(blocks)]
    ds = tw.concat([chained(parts[:4]), tw.concat(parts[4:])])
    for copy in (ds, pickle.loads(pickle.dumps(ds))):
        state = saved(tw.Loader(copy, 4, shuffle=tw.BlockShuffle(12)))
        found = state["recipe"].count("concat of 2"), state["rows"], state["order"]
        assert found == (5, "4204609011c75bd2", "9a5bb110452df9e5")


STEPS = {
    "take": lambda ds: ds.take(slice(None)),
    "filter": lambda ds: ds.filter(lambda batch: batch["x"] >= 0),
    "map": lambda ds: ds.map(dict, schema={"x": ("int64", ())}),
    "sort": lambda ds: ds.sort("x"),
    "split": lambda ds: ds.split([1])[0],
    "keep": lambda ds: ds.keep("x"),
    "concat and take": lambda ds: tw.concat([ds, numbers(1)]).take(slice(3)),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_deepest_recipe_works_and_the_next_is_refused(name):
    ds = numbers(3)
    with pytest.raises(tw.SchemaError, match="more than 200 steps deep"):
        for _ in range(1000):
            ds = STEPS[name](ds)
    loader = tw.Loader(pickle.loads(pickle.dumps(ds)), 2, shuffle=tw.BlockShuffle())
    loader.load_state_dict(saved(loader))
    assert sorted(joined(loader, "x")) == [0, 1, 2]


def test_a_recipe_that_doubles_is_refused():
    ds = numbers(3)
    with pytest.raises(tw.SchemaError, match="more than 4,000,000 steps"):
        for _ in range(1000):
            ds = tw.concat([ds, ds])
