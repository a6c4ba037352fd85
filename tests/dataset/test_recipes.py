"""take, sort, filter, split, concat, fill_nulls, with_index and pack, and their mistakes."""

import pickle
import re

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, every_kind, joined, numbers, plain


def xs(ds):
    return ds[:]["x"].tolist()


def even(batch):
    return batch["x"] % 2 == 0


def test_a_range_of_ten_billion_rows_is_taken_without_listing_it():
    ds = tw.dataset(Counting(10**10)).take(range(10**10 - 1, -1, -3)).take(slice(1, None))
    assert len(ds) == 3_333_333_333
    assert ds.with_index()[0]["index"] == 10**10 - 4


def test_sort_is_stable_with_unknown_values_last():
    key = np.ma.MaskedArray([2.0, np.nan, 1.0, 9.0, 2.0], mask=[0, 0, 0, 1, 0])
    ds = tw.dataset({"x": np.arange(5), "key": key, "name": ["b", None, "a", "b", "a"]})
    assert xs(ds.sort("key")) == [2, 0, 4, 1, 3]
    assert xs(ds.sort("key", descending=True)) == [0, 4, 2, 1, 3]
    assert xs(ds.sort(["name", "key"])) == [2, 4, 0, 3, 1]


def test_a_filter_runs_once_and_pickles_as_a_bitmap():
    source = Counting(80_000)
    ds = tw.dataset(source).filter(even, fields="x")
    assert len(source.rows_read()) == 80_000
    assert {tuple(fields) for _, fields in source.reads} == {("x",)}
    source.reads.clear()
    pickled = pickle.dumps(ds)
    assert len(pickled) < 12_000
    assert xs(pickle.loads(pickled)) == list(range(0, 80_000, 2))


def test_a_null_in_a_filters_mask_drops_the_row():
    assert xs(tw.dataset(every_kind(6)).filter(lambda b: b["maybe"] >= 0)) == [0, 2, 3, 5]


def test_a_split_is_disjoint_in_proportion_and_stable_as_data_grows():
    small, large = (numbers(n).split([0.7, 0.2, 0.1], seed=3) for n in (1000, 5321))
    assert [len(part) for part in small] == [700, 200, 100]
    assert sorted(x for part in large for x in xs(part)) == list(range(5321))
    for before, after in zip(small, large, strict=True):
        assert xs(before) == [x for x in xs(after) if x < 1000]
    assert xs(numbers(1000).split([0.7, 0.2, 0.1], seed=4)[0]) != xs(small[0])


def test_a_row_keeps_its_side_whatever_was_filtered_before():
    whole, part = (ds.split([0.5, 0.5])[0] for ds in (numbers(500), numbers(500).filter(even)))
    assert xs(part) == [x for x in xs(whole) if x % 2 == 0]


def test_a_split_of_a_split_is_in_proportion():
    train = numbers(10_000).split({"train": 0.5, "test": 0.5})["train"]
    assert len(train.split([0.5, 0.5])[0]) == pytest.approx(2500, rel=0.05)


@pytest.mark.parametrize("form", [np.int32, np.float32, str, "datetime64[D]"])
def test_a_key_keeps_its_side(form):
    def sides(keys):
        ds = tw.dataset({"x": keys, "key": keys.astype(form)})
        return [set(xs(part)) for part in ds.split([0.8, 0.2], by="key")]

    train, test = sides(np.arange(3000) % 1000)
    assert not train & test and 150 < len(test) < 250
    assert sides(np.arange(2000)[::-1])[1] & set(range(1000)) == test


@pytest.mark.parametrize("parts", [2, 12])
def test_concat_reads_any_rows_of_every_kind(parts):
    whole = tw.dataset(every_kind(parts * 3))
    ds = tw.concat([whole.take([]), *(whole.take(slice(3 * n, 3 * n + 3)) for n in range(parts))])
    for rows in ([5, 0, 3, 3, -1], [1, 2], []):
        assert plain(ds.with_index()[rows]) == plain(whole.with_index()[rows])


def test_concat_widens_to_nullable_and_ragged():
    a = tw.dataset({"n": [1], "t": [[1, 2]]})
    b = tw.dataset({"t": [[3], [4, 5, 6]], "n": [None, 2]})
    ds = tw.concat([a, b])
    assert plain(ds[:]) == {"n": [1, None, 2], "t": [[1, 2], [3], [4, 5, 6]]}
    assert isinstance(ds[[0]]["t"], tw.Ragged) and np.ma.isMaskedArray(ds[[0]]["n"])


def test_fill_nulls_on_every_kind():
    data = {
        "n1": [1, None],
        "n2": [None, 0.5],
        "s": [None, "a"],
    }
    data["t"] = data["u"] = tw.Ragged.from_rows([None, [1]])
    ds = tw.dataset(data).fill_nulls({re.compile("n."): 7, "s": "?", "t": [], "u": [8, 9]})
    batch = ds[:]
    assert type(batch["n1"]) is np.ndarray and batch["n1"].dtype == np.int64
    assert not any(field.nullable for field in ds.schema.values())
    assert plain(batch) == {
        "n1": [1, 7],
        "n2": [7, 0.5],
        "s": ["?", "a"],
        "t": [[], [1]],
        "u": [[8, 9], [1]],
    }


def test_with_index_sees_through_every_recipe():
    ds = numbers(20, first=100).filter(even).take([3, 1, 2])
    assert plain(ds.map(lambda b: (b["x"],)).with_index()[:]) == ([106, 102, 104], [6, 2, 4])
    assert plain(ds.windows(2).with_index()[:])["index"] == [[6, 2], [2, 4]]
    assert plain(ds.windows({0: "x", -2: "x"}).with_index("i")[0]) == {
        0: {"x": 104, "i": 4},
        -2: {"x": 106, "i": 6},
    }
    mixed = tw.mix([ds, numbers(50, first=100)], [1, 1]).with_index()
    for batch in tw.Loader(mixed, 4, shuffle=True):
        assert np.array_equal(batch["x"], batch["index"] + 100)


def test_pack_cuts_documents_and_drops_only_the_last_partial_row():
    ds = tw.dataset({"t": [[1, 2], [], None, [3, 4, 5, 6, 7, 8, 9], [10]], "other": [0] * 5})
    assert plain(ds.pack("t", 4).with_index()[:]) == {
        "t": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "segment_ids": [[1, 1, 2, 2], [1, 1, 1, 1]],
        "positions": [[0, 1, 0, 1], [0, 1, 2, 3]],
        "index": [[0, 0, 3, 3], [3, 3, 3, 3]],
    }


class Blocked(Counting):
    def blocks(self):
        return [0, 10, 40, 60, 100]


@pytest.mark.parametrize(
    "recipe",
    [
        lambda ds: ds,
        lambda ds: ds.filter(even),
        lambda ds: ds.take(slice(5, 95, 2)),
        lambda ds: ds.take(slice(94, 3, -3)),
        lambda ds: ds.windows({0: "x", 3: "x"}).map(lambda b: b[0]),
        lambda ds: tw.concat([ds.take(slice(40)), ds.take(slice(40, None))]),
    ],
)
def test_a_block_shuffle_follows_the_sources_blocks_through_recipes(recipe):
    loader = tw.Loader(recipe(tw.dataset(Blocked(100))), 16, shuffle=tw.BlockShuffle(1))
    for _ in range(4):
        blocks = np.searchsorted([10, 40, 60], joined(loader, "x"), side="right")
        assert np.count_nonzero(np.diff(blocks)) == 3


MISTAKES = {
    "keep: no field is named 'txt'; did you mean 'text'": lambda ds: ds.keep("txt"),
    "keep names no field": lambda ds: ds.keep(),
    "strings or re.Patterns": lambda ds: ds.keep(3),
    "one value in each row": lambda ds: ds.sort("grid"),
    "one boolean for each row": lambda ds: ds.filter(lambda b: b["x"]),
    "for a batch of 6 rows": lambda ds: ds.filter(lambda b: True),
    "A ready mask goes to take": lambda ds: ds.filter(np.ones(6, bool)),
    "positions is null": lambda ds: ds.take(np.ma.MaskedArray([1, 2], [False, True])),
    "sum to 0.9": lambda ds: ds.split([0.5, 0.4]),
    "none negative": lambda ds: ds.split([1.5, -0.5]),
    "give a list": lambda ds: ds.split(0.8),
    "cannot put 1.5 in 'maybe'": lambda ds: ds.fill_nulls({"maybe": 1.5}),
    "cannot put 70000": lambda ds: ds.fill_nulls({"maybe": 70_000}),
    "cannot put 0 in 'text'": lambda ds: ds.fill_nulls({"text": 0}),
    "for a ragged field a whole row": lambda ds: ds.fill_nulls({"tokens": 0}),
    "named 'x' already": lambda ds: ds.with_index("x"),
    "differ in their first axis only": lambda ds: ds.pack("x", 4),
    "pack's length is 0": lambda ds: ds.pack("tokens", 0),
    "only one of datasets 0 and 1 has 'counts', 'grid'": lambda ds: tw.concat([ds, ds.keep("x")]),
    "one dtype and shape for 'x'": lambda ds: tw.concat([numbers(2), tw.dataset({"x": [0.5]})]),
    "one or more datasets": lambda ds: tw.concat([]),
    "only one over a database": lambda ds: ds.at(3),
    "made the batches tuples": lambda ds: ds.map(lambda b: (b["x"],)).keep("x"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_definition(message):
    with pytest.raises(tw.SchemaError, match=re.escape(message)):
        MISTAKES[message](tw.dataset(every_kind(6)))


@pytest.mark.parametrize(
    "recipe",
    [
        lambda ds: ds.take([0]),
        lambda ds: ds.sort("x"),
        lambda ds: ds.filter(even),
        lambda ds: ds.split([0.5, 0.5]),
        lambda ds: ds.windows(2),
        lambda ds: ds.pack("tokens", 2),
    ],
)
def test_rows_cannot_change_after_a_mix_or_a_random_map(recipe):
    ds = tw.dataset(every_kind(6))
    with pytest.raises(tw.SchemaError, match="cannot follow a mix"):
        recipe(tw.mix([ds, ds], [1, 1]).with_index())
    with pytest.raises(tw.SchemaError, match="cannot follow a map with rng=True"):
        recipe(ds.map(lambda batch, rng: batch, rng=True).with_index())
