"""`ByLength` and `ByKey`: batches of rows that are alike."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream


def documents(sizes, **others):
    sizes = np.asarray(sizes)
    tokens = tw.Ragged(np.ones(sizes.sum(), np.int8), sizes[:, None])
    return tw.dataset({"x": np.arange(len(sizes)), "size": sizes, "tokens": tokens, **others})


def realistic(count):
    return documents(np.random.default_rng(0).lognormal(4.5, 0.9, count).astype(int).clip(1, 2000))


def steps_of(ds, plan, world_size, **options):
    ranks = [
        tw.Loader(ds, plan, rank=n, world_size=world_size, **options) for n in range(world_size)
    ]
    return list(zip(*ranks, strict=True))


@pytest.mark.parametrize(
    "then",
    [
        lambda ds: ds.pad(multiple=4),
        lambda ds: ds.pad(multiple=4).map(dict),
        lambda ds: ds.map_rows(dict, schema=ds.schema).pad(multiple=4),
    ],
)
def test_a_spectrogram_is_as_long_as_its_axis_that_varies(then):
    frames = [np.ones((50, count), np.int8) for count in range(1, 40)]
    undeclared = tw.dataset({"mel": frames})
    with pytest.raises(tw.SchemaError, match=r"50 in every row.*\(50, None\)"):
        tw.Loader(then(undeclared), tw.ByLength("mel", budget=100))
    ds = then(undeclared.map_rows(dict, schema={"mel": ("int8", (50, None))}))
    batches = [batch["mel"] for batch in tw.Loader(ds, tw.ByLength("mel", budget=45))]
    assert sum(map(len, batches)) == 39 > len(batches)
    assert all(batch[:, 0].size <= 45 for batch in batches)


def test_batches_are_nearly_all_real_and_nearly_use_the_budget_on_every_rank():
    steps = steps_of(realistic(30_000).pad(), tw.ByLength("tokens", budget=4096), 2, shuffle=True)
    batches = [batch for step in steps for batch in step]
    cells, real = [b["tokens"].size for b in batches], sum(b["tokens"].sum() for b in batches)
    assert sorted(joined(batches, "x")) == list(range(30_000))
    assert max(cells) <= 4096 and real / sum(cells) > 0.95 and np.mean(cells) > 0.9 * 4096
    widths = np.array([[batch["tokens"].shape[1] for batch in step] for step in steps])
    assert np.mean(widths.max(axis=1) / widths.min(axis=1)) < 1.03
    assert abs(np.corrcoef(widths[:, 0], np.arange(len(widths)))[0, 1]) < 0.15


def test_a_row_s_company_changes_each_epoch():
    loader = tw.Loader(realistic(4000), tw.ByLength("tokens", rows=8), shuffle=True)
    first, second = ({frozenset(batch["x"]) for batch in loader} for _ in range(2))
    assert set(map(len, first)) == {8} and len(first) == len(loader) == 500
    assert len(first & second) < 10


def test_lengths_and_their_ragged_field_give_the_same_batches_even_if_not_kept():
    ds = realistic(300)
    by_size, by_tokens = (
        [b["x"].tolist() for b in tw.Loader(ds.keep("x"), tw.ByLength(name, budget=2000, rows=20))]
        for name in ("size", "tokens")
    )
    assert by_size == by_tokens and max(map(len, by_size)) == 20


@pytest.mark.parametrize(
    "recipe",
    [
        lambda ds: ds.pad(multiple=64),
        lambda ds: ds.pad(length=100, truncate=True),
        lambda ds: ds.pad(multiple=64).map(lambda batch: {**batch, "tokens": batch["tokens"] * 2}),
        lambda ds: ds.map_rows(lambda row: {**row, "tokens": row["tokens"].repeat(2)[:512]}).pad(),
        lambda ds: ds.map(lambda batch: {**batch, "tokens": batch["tokens"].pad()}),
        lambda ds: ds.map_rows(
            lambda row, rng: {**row, "tokens": row["tokens"][rng.integers(3) :]}, rng=True
        ).pad(),
    ],
)
def test_the_budget_holds_through_pad_and_maps(recipe):
    ds = recipe(documents(np.arange(200) * 37 % 400 + 1))
    batches = list(tw.Loader(ds, tw.ByLength("tokens", budget=1024), shuffle=True))
    assert sorted(joined(batches, "x")) == list(range(200))
    cells = [batch["tokens"].size for batch in batches]
    assert max(cells) <= 1024 and np.mean(cells) > 750


def test_a_map_that_lengthens_only_later_rows_cannot_break_the_budget():
    def lengthened(row):
        return {**row, "tokens": row["tokens"].repeat(9)} if row["x"] == 50 else row

    with pytest.raises(tw.SchemaError, match=r"over the budget, as a map changes 'tokens'"):
        list(
            tw.Loader(documents([3, 4] * 30).map_rows(lengthened), tw.ByLength("tokens", budget=16))
        )


@pytest.mark.filterwarnings("ignore:The last step has no row")
@pytest.mark.parametrize("last", ["keep", "pad", "drop"])
@pytest.mark.parametrize("plan", [tw.ByLength("tokens", budget=4000), tw.ByKey("key", 8)])
def test_every_epoch_of_a_draw_has_the_length_of_the_first(plan, last):
    sizes = realistic(1000)[:]["size"]
    ds = documents(sizes, key=sizes % 5).sample(np.arange(1000) % 7, length=700)
    loader = tw.Loader(ds, plan, shuffle=True, last=last, world_size=2, rank=1)
    length = len(loader)
    assert [len(list(loader)) for _ in range(12)] == [length] * 12


@pytest.mark.parametrize("keys", [["wide", "tall", None], [0.5, 1.5, np.nan], [True, False, False]])
def test_all_ranks_of_a_step_hold_one_key(keys):
    ds = tw.dataset({"x": np.arange(100), "key": [keys[n % 7 % 3] for n in range(100)]})
    steps = steps_of(ds, tw.ByKey("key", 4), 3, shuffle=True, last="pad")
    real = [[x for batch in step for x in batch["x"][batch["mask"]]] for step in steps]
    assert all(len({str(keys[x % 7 % 3]) for x in step}) == 1 for step in real)
    assert sorted(x for step in real for x in step) == list(range(100))
    assert sum(len(step) < 12 for step in real) <= 3


def test_a_mix_s_label_is_a_key_and_keeps_the_proportions():
    ds = tw.mix({"a": numbers(60), "b": numbers(20, 100)}, {"a": 3, "b": 1}, label="source")
    batches = stream(tw.Loader(ds, tw.ByKey("source", 5), shuffle=True))
    assert Counter(tuple(b["source"]) for b in batches) == {("a",) * 5: 12, ("b",) * 5: 4}


@pytest.mark.parametrize(
    ("plan", "kept"),
    [
        (tw.ByLength("size", rows=4), 96),
        (tw.ByLength("size", budget=30), 99),
        (tw.ByKey("size", 4), 84),
    ],
)
def test_drop_leaves_out_only_what_the_ranks_cannot_share(plan, kept):
    steps = steps_of(documents(np.arange(101) % 7 + 1), plan, 3, shuffle=True, last="drop")
    xs = [x for step in steps for x in joined(step, "x")]
    assert len(set(xs)) == len(xs) == kept


def test_a_later_epoch_that_drop_would_empty_is_refused():
    schedule = {0: {"a": 1}, 80: {"a": 1, "b": 1}}
    ds = tw.mix({"a": numbers(9), "b": numbers(9)}, schedule, length=8, label="source")
    with pytest.raises(tw.SchemaError, match="In epoch 10 no key has rows for one whole step"):
        list(tw.Loader(ds, tw.ByKey("source", 8), last="drop").repeat())


def test_keys_that_drop_would_starve_are_warned_of():
    loader = tw.Loader(tw.dataset({"key": [0] * 8 + [1, 2]}), tw.ByKey("key", 4), last="drop")
    with pytest.warns(UserWarning, match="2 values of 'key' have too few rows"):
        assert joined(loader, "key") == [0] * 8


@pytest.mark.parametrize("plan", [tw.ByLength("tokens", budget=9), tw.ByKey("size", 2)])
@pytest.mark.parametrize("last", ["keep", "pad", "drop"])
def test_an_empty_dataset_has_no_batches(plan, last):
    loader = tw.Loader(documents([1, 2]).take([]), plan, last=last)
    loader.load_state_dict(saved(loader))
    assert len(loader) == 0 and list(loader) == list(loader.repeat(2)) == []


def test_the_state_is_small_and_the_loader_pickles_in_mid_epoch():
    loader = tw.Loader(realistic(30_000), tw.ByLength("size", budget=8192), shuffle=True)
    loader.skip(len(loader) // 2)
    assert len(json.dumps(saved(loader))) < 3000
    assert stream(islice(pickle.loads(pickle.dumps(loader)), 3)) == stream(islice(loader, 3))


def test_plain_batches_go_on_in_buckets_but_not_the_reverse():
    ds = realistic(200)
    first, second = (
        tw.Loader(ds, size, shuffle=True) for size in (16, tw.ByLength("size", rows=4))
    )
    batches = list(islice(first, 3))
    second.load_state_dict(saved(first))
    batches += islice(second, 3)
    for other in first, tw.Loader(ds, tw.ByKey("size", 4)):
        with pytest.raises(tw.StateError, match=r"waiting in the buckets of ByLength\('size'\)"):
            other.load_state_dict(saved(second))
    assert sorted(joined([*batches, *second], "x")) == list(range(200))
    first.load_state_dict(saved(second))
    assert first.epoch == 1


def test_a_resume_with_other_padding_repeats_and_skips_no_row():
    ds, plan = documents(np.arange(90) % 7 + 1), tw.ByLength("tokens", budget=16)
    for steps in range(1, 12):
        first, second = (tw.Loader(ds.pad(multiple=n), plan, shuffle=True) for n in (1, 4))
        batches = list(islice(first, steps))
        second.load_state_dict(saved(first))
        assert sorted(joined([*batches, *second], "x")) == list(range(90))


def test_a_state_from_other_lengths_is_refused():
    plan = tw.ByLength("n", rows=4)
    ours, theirs = (
        tw.Loader(numbers(40).map(lambda b, k=k: {"n": b["x"] % k}), plan) for k in (3, 4)
    )
    ours.skip(1)
    with pytest.raises(tw.StateError, match="other lengths or keys in 'n'"):
        theirs.load_state_dict(saved(ours))


def test_a_row_that_is_never_drawn_may_be_over_the_budget():
    ds = documents([2, 99, 3]).sample([1, 0, 2])
    assert sorted(joined(tw.Loader(ds.pad(), tw.ByLength("tokens", budget=4)), "x")) == [0, 2, 2]


def by_length(ds, field="tokens", **options):
    return tw.Loader(ds, tw.ByLength(field, budget=10), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: by_length(documents([1, 2, 11]).take([2, 0])),
            "In row 2 of .* 11, over the budget",
        ),
        (lambda: by_length(documents([1, 9]).pad(multiple=4)), "In row 1 of .* length 12, over"),
        (
            lambda: by_length(tw.mix({"a": documents([1]), "b": documents([1, 12])}, [1, 1])),
            "In row 1 of 'b'",
        ),
        (lambda: by_length(tw.dataset({"n": [1, None]}), "n"), "null or negative in row 1 "),
        (lambda: by_length(tw.dataset({"n": [1, -1]}), "n"), "null or negative in row 1 "),
        (lambda: by_length(tw.dataset({"n": [0.5]}), "n"), "ragged field or one of whole numbers"),
        (lambda: by_length(documents([1]), "token"), "'tokens'"),
        (lambda: by_length(documents([1]), local=True, rank=0, world_size=2), "local=True"),
        (lambda: tw.Loader(documents([1, 2]), tw.ByKey("tokens", 2)), "one value in each row"),
        (lambda: tw.ByLength("tokens"), "give budget, rows or both"),
        (lambda: tw.ByLength("tokens", budget=0), "budget is 0"),
        (lambda: tw.ByLength(["a", "b"], rows=1), "one field"),
        (lambda: tw.ByKey("key", None), "rows is None"),
    ],
)
def test_a_mistake_is_refused_when_the_loader_is_made(make, message):
    with pytest.raises(tw.TensorwellError, match=message):
        make()
