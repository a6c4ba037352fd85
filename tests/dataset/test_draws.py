"""`balance` and `sample`: how often each row comes."""

import pickle
from collections import Counter

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream


def classes(*counts):
    labels = np.arange(len(counts)).repeat(counts)
    return tw.dataset({"x": np.arange(len(labels)), "label": labels})


@pytest.mark.parametrize(
    ("power", "expected"),
    [(0, [70, 70, 70]), (0.5, [30, 60, 120]), (1, [10, 40, 160]), (-1, [160, 40, 10])],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_classes_come_in_proportion_to_a_power_of_their_counts(power, expected, shuffle):
    ds = classes(4, 16, 64).balance("label", power=power, length=210)
    assert np.bincount(joined(tw.Loader(ds, 32, shuffle=shuffle), "label")).tolist() == expected


@pytest.mark.parametrize("power", [0, 0.3])
def test_a_class_gives_every_row_before_any_repeats_across_epochs(power):
    ds = classes(3, 50, 7).balance("label", power=power)
    batches = list(tw.Loader(ds, 16, shuffle=True).repeat(9))
    xs, labels = (np.array(joined(batches, name)) for name in ("x", "label"))
    assert len(ds) == 60 and len(xs) == 540
    for label, rows in enumerate([range(3), range(3, 53), range(53, 60)]):
        own = xs[labels == label]
        passes = own[: len(own) - len(own) % len(rows)].reshape(-1, len(rows))
        assert (np.sort(passes) == rows).all() and len(set(map(tuple, passes))) > 1


@pytest.mark.parametrize("power", [0, 0.5])
def test_a_hundred_thousand_classes_are_balanced_and_come_in_no_runs(power):
    counts = np.random.default_rng(0).integers(1, 6, 100_000)
    loader = tw.Loader(classes(*counts).balance("label", power=power), 4096, shuffle=True)
    labels = np.concatenate([batch["label"] for batch in loader])
    due = counts**power / (counts**power).sum() * counts.sum()
    assert np.abs(np.bincount(labels) - due).max() < 1.1
    assert np.mean(np.abs(np.diff(labels)) < 3) < 0.001
    assert len(str(saved(loader))) < 600


def test_classes_that_outnumber_an_epoch_all_get_their_turn():
    ds = classes(*[2] * 50).balance("label", length=10)
    assert sorted(joined(tw.Loader(ds, 4, shuffle=True).repeat(5), "label")) == list(range(50))


def test_classes_may_be_text_or_several_fields():
    ds = tw.dataset({"name": ["a"] * 7 + ["b"] * 3, "side": [0] * 6 + [1] * 4})
    assert Counter(ds.balance("name")[:]["name"]) == {"a": 5, "b": 5}
    batch = ds.balance(["name", "side"], length=9)[:]
    found = Counter(zip(batch["name"], batch["side"].tolist(), strict=True))
    assert found == {("a", 0): 3, ("a", 1): 3, ("b", 1): 3}


@pytest.mark.parametrize("shuffle", [False, True, tw.BlockShuffle(4)])
@pytest.mark.parametrize("length", [None, 2, 103])
def test_a_row_comes_its_expected_count_rounded_at_random(shuffle, length):
    weights = np.array([0, 1, 2.5, 0.1, 0, 7, 0.4])
    ds = numbers(7).sample(weights, length=length)
    expected = weights / weights.sum() * (length or 7)
    loader = tw.Loader(ds, 200, shuffle=shuffle, workers=0)
    counts = np.array([np.bincount(batch["x"], minlength=7) for batch in loader.repeat(300)])
    assert ((np.floor(expected) <= counts) & (counts <= np.ceil(expected))).all()
    assert (counts.sum(axis=1) == len(ds)).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected, atol=0.1)


def test_weights_may_be_a_field_a_mask_or_of_any_scale():
    ds = tw.dataset({"x": np.arange(4), "loss": np.array([0, 3, 0, 1], np.float16)})
    for weights in ("loss", [0, 3e300, 0, 1e300], np.array([0, 3, 0, 1], np.uint8) * 80):
        assert ds.sample(weights)[:]["x"].tolist() == [1, 1, 1, 3]
    assert ds.sample([True, False, False, True])[:]["x"].tolist() == [0, 0, 3, 3]


def test_sampling_by_a_stored_loss_follows_refresh_and_can_be_replayed(db):
    db.create_dimension("rows")
    db.create_tensor("x", "int64", ("rows",))
    db.create_tensor("loss", "float32", ("rows",), fill=1)
    db.append("rows", {"x": np.arange(12)})

    def loader():
        return tw.Loader(tw.dataset(db).sample("loss"), 5, shuffle=True)

    running = loader()
    before = saved(running)
    first = stream(running)
    db.delete("rows", [0])
    db["loss"].write(np.arange(6, 12), np.zeros(6, np.float32), as_of=running.version)
    running.refresh()
    after = saved(running)
    second = stream(running)
    assert sorted(joined(first, "x")) == list(range(12))
    assert set(Counter(joined(second, "x")).items()) <= {
        (x, n) for x in range(1, 6) for n in (2, 3)
    }
    db["loss"][:] = np.ones(11, np.float32)
    for state, expected in [(before, first), (after, second)]:
        (replay := loader()).load_state_dict(state)
        assert stream(replay) == expected


def test_draws_pickle():
    for ds in classes(3, 9).balance("label", power=0.5), classes(3, 9).sample(np.arange(12)):
        assert stream(pickle.loads(pickle.dumps(ds))) == stream(ds)


def test_a_state_from_other_weights_or_classes_is_refused():
    for ours, theirs in [
        (numbers(3).sample([1, 2, 3]), numbers(3).sample([3, 2, 1])),
        (classes(2, 4).balance("label"), classes(4, 2).balance("label")),
        (classes(2, 4).balance("label"), classes(2, 4).balance("label", power=0.5)),
    ]:
        with pytest.raises(tw.StateError):
            tw.Loader(ours, 2).load_state_dict(saved(tw.Loader(theirs, 2)))


def with_values(values):
    return tw.dataset({"x": np.arange(4), "v": values}).take([3, 2, 1])


NULL = np.ma.MaskedArray([1, 1, 1, 1], mask=[0, 0, 1, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_values(NULL).balance("v"), "'v' is null or NaN in row 2 "),
        (lambda: with_values([0, np.nan, 1, 1]).balance("v"), "null or NaN in row 1 "),
        (lambda: with_values(["a", "b", None, "a"]).balance("v"), "null or NaN in row 2 "),
        (lambda: with_values(np.ones((4, 2))).balance("v"), "one value in each row"),
        (lambda: classes(2).balance("label", power=np.nan), "power is nan"),
        (lambda: classes(2).balance("label", length=-1), "length is -1"),
        (lambda: classes(0).balance("label"), "empty dataset"),
        (lambda: with_values([1, 1, -2, 1]).sample("v"), "weight is -2.0 in row 2 "),
        (lambda: with_values([1, np.nan, 1, 1]).sample("v"), "null or NaN in row 1 "),
        (lambda: with_values(NULL).sample("v"), "null or NaN in row 2 "),
        (lambda: with_values(list("abcd")).sample("v"), "must be numbers"),
        (lambda: numbers(2).sample([1, np.inf]), "inf in row 1 "),
        (lambda: numbers(2).sample([1, None]), "null or NaN in row 1 "),
        (lambda: numbers(2).sample([0, 0]), "all 0"),
        (lambda: numbers(2).sample([1, 2, 3]), "has 2 rows"),
        (lambda: numbers(2).sample(3), "a number for each row"),
        (lambda: numbers(2).sample({0: 1, 1: 2}), "a number for each row"),
    ],
)
def test_a_mistake_is_refused_at_definition(make, message):
    with pytest.raises(tw.SchemaError, match=message):
        make()


DRAWS = {
    "balance": (lambda ds: ds.balance("label"), "first, and balance last"),
    "sample": (lambda ds: ds.sample("x"), "first, and sample last"),
    "a mix": (lambda ds: tw.mix({"a": ds}, {"a": 1}), "before mixing them|mix the datasets"),
}
CHOICES = {
    "take": lambda ds: ds.take([0]),
    "filter": lambda ds: ds.filter(lambda batch: batch["x"] > 0),
    "sort": lambda ds: ds.sort("x"),
    "split": lambda ds: ds.split([0.5, 0.5]),
    "windows": lambda ds: ds.windows(2),
    "pack": lambda ds: ds.pack("x", 2),
    "concat": lambda ds: tw.concat([ds, ds]),
    "balance": lambda ds: ds.balance("label"),
    "sample": lambda ds: ds.sample("x"),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_choosing_rows_after_a_draw_is_refused_with_the_order_that_works(draw):
    drawn, remedy = DRAWS[draw]
    for name, choose in CHOICES.items():
        with pytest.raises(
            tw.SchemaError, match=rf"{name} cannot follow {draw}.*({remedy}|draw once)"
        ):
            choose(drawn(classes(2, 4)).map(dict))


def test_a_draw_may_follow_a_random_map_but_not_go_by_its_values():
    noisy = classes(2, 4).map_rows(lambda row, rng: {**row, "noise": rng.random()}, rng=True)
    batch = noisy.balance("label")[:]
    assert np.bincount(batch["label"]).tolist() == [3, 3] and len(set(batch["noise"])) == 6
    with pytest.raises(tw.SchemaError, match=r"cannot go by 'noise'.*random"):
        noisy.sample("noise")
