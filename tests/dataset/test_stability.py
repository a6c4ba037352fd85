"""What seeds give and what saved states hold. Users rely on these values: never change one."""

import datetime

import numpy as np
import pandas as pd
import pytest

import tensorwell as tw
from tests.dataset.rows import joined

SECOND = np.timedelta64(1, "s")


class Table(tw.Source):
    identity = "table"

    def __init__(self):
        x = np.arange(40)
        self.columns = {
            "x": x,
            "key": x * 7 % 11,
            "name": np.array([f"é{n % 13}" for n in x], dtype=object),
            "time": (x * 3 // 2).astype("datetime64[s]"),
            "score": x / 8,
            "tokens": tw.Ragged.from_rows([np.arange(n % 5) for n in x], np.int32),
        }
        self.schema = tw.dataset(self.columns).schema

    def __len__(self):
        return 40

    def read(self, rows, fields):
        return {name: self.columns[name][rows] for name in fields}


def state_of(ds):
    return tw.Loader(ds, 4, shuffle=True).state_dict()


def in_windows(ds, gap=SECOND, name=str):
    return ds.windows(2, time=name("time"), max_gap=gap)


RECIPES = {
    "take a slice": lambda ds: ds.take(slice(3, None, 2)),
    "take a list": lambda ds: ds.take([5, 1, 1]),
    "filter": lambda ds: ds.filter(lambda batch: batch["key"] > 4),
    "sort": lambda ds: ds.sort(["name", "key"], descending=True),
    "split": lambda ds: ds.split([0.7, 0.3], seed=5, by="name")[1],
    "windows": in_windows,
    "offsets": lambda ds: ds.windows({-1: "x", 1: "x"}, by="key").sort("x"),
    "pack": lambda ds: ds.pack("tokens", 6),
    "concat": lambda ds: tw.concat([ds, ds]),
    "mix": lambda ds: tw.mix([ds] * 3, [0.1, 0.2, 0.3], length=50),
}
STATES = {
    "take a slice": ("take", "9e1a752656fc66da"),
    "take a list": ("take", "07e68e033948b2cc"),
    "filter": ("filter", "280ad36601531a0b"),
    "sort": ("sort([name, key], descending=True)", "56602099977cdbcc"),
    "split": ("split([0.7, 0.3], seed=5, by=[name])[1]", "34860a0133e4b168"),
    "windows": ("windows(2, time=[time], by=[], stride=1)", "2d7367d378362258"),
    "offsets": ("sort([-1/x, 1/x], descending=False)", "6d26c72d5fdab75a"),
    "pack": ("pack(tokens, 6)", "d0df231d9bf631b2"),
    "concat": ("concat of 2", "c27afebb41b6d849"),
    "mix": ("mix([1, 2, 3], length=50)", "879c891beb4f6c16"),
}
SIDES = {
    None: [3, 7, 9, 26, 31, 35, 38],
    "key": [1, 2, 4, 7, 9, 12, 13, 15, 18, 20, 23, 24, 26, 29, 31, 34, 35, 37],
    "name": [1, 10, 14, 23, 27, 36],
    "time": [2, 4, 11, 16, 18, 23, 25, 31],
    "score": [3, 7, 10, 17, 18, 24, 25, 30, 35, 36],
    ("key", "name"): [9, 11, 13, 23, 36],
}
DRAWS = {
    "map": [533, 533, 934, 934, 515, 515, 149, 149],
    "map_rows": [533, 583, 934, 775, 515, 491, 149, 127],
}


def saved(recipe):
    state = state_of(RECIPES[recipe](tw.dataset(Table())))
    return state["recipe"][-1], state["rows"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_state_names_each_recipe_as_it_always_has(recipe):
    assert saved(recipe) == STATES[recipe]


@pytest.mark.parametrize(
    "gap", [np.timedelta64(1000, "ms"), datetime.timedelta(seconds=1), pd.Timedelta("1s")]
)
def test_a_state_does_not_depend_on_how_arguments_are_spelled(gap):
    names = ["time", "key"]
    plain, other = (tw.dataset(Table(), given).sort("key") for given in (names, np.array(names)))
    assert state_of(in_windows(plain)) == state_of(in_windows(other, gap, np.str_))


def test_a_state_from_windows_with_another_gap_is_refused():
    ds = tw.dataset({"time": np.array([0, 1, 3, 10, 11, 12])})
    narrow, wide = (ds.windows(2, time="time", max_gap=gap) for gap in (1, 2))
    with pytest.raises(tw.StateError):
        tw.Loader(wide, 4).load_state_dict(state_of(narrow))


def held_out(by):
    return tw.dataset(Table()).split([0.75, 0.25], seed=1, by=by)[1][:]["x"].tolist()


@pytest.mark.parametrize("by", [None, "key", "name", "time", "score", ("key", "name")])
def test_a_seed_gives_the_split_that_it_always_has(by):
    assert held_out(by) == SIDES[by]


@pytest.mark.parametrize(
    "forms",
    [
        ["int16", "uint64", "float16", "float64"],
        ["M8[D]", "M8[h]", "M8[10s]", "M8[us]", "M8[ns]"],
        ["M8[Y]", "M8[M]", "M8[D]", "M8[ms]"],
        ["m8[W]", "m8[m]", "m8[ns]"],
        ["m8[ns]", "m8[ps]"],
    ],
)
def test_a_key_keeps_its_side_in_a_wider_dtype(forms):
    keys = np.arange(500).astype(forms[0])
    tables = [tw.dataset({"x": np.arange(500), "key": keys.astype(form)}) for form in forms]
    first, *others = (ds.split([0.5, 0.5], by="key")[0][:]["x"].tolist() for ds in tables)
    assert 200 < len(first) < 300
    assert all(other == first for other in others)


def raw_draw(rng):
    """The bits, since NumPy may change what its distributions make of them."""
    return rng.bit_generator.random_raw() % 1000


def draws(recipe):
    ds = tw.dataset(Table(), "x").take(slice(4))
    if recipe == "map":
        ds = ds.map(lambda batch, rng: {"x": batch["x"] * 0 + raw_draw(rng)}, rng=True)
    else:
        ds = ds.map_rows(lambda row, rng: {"x": raw_draw(rng)}, rng=True)
    return joined(tw.Loader(ds, 2, seed=3).repeat(2), "x")


@pytest.mark.parametrize("recipe", ["map", "map_rows"])
def test_a_seed_gives_the_draws_that_it_always_has(recipe):
    assert draws(recipe) == DRAWS[recipe]
