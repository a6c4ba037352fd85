"""Mixes by name: schedules, labels, and weights and members that change on resume."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream

SOURCES = {"web": numbers(50), "code": numbers(30, 100), "books": numbers(20, 200)}


def mixed(weights, names=None, **options):
    return tw.mix({name: SOURCES[name] for name in names or weights}, weights, **options)


def resumed(ds, state, batch_size=4, **options):
    loader = tw.Loader(ds, batch_size, **options)
    loader.load_state_dict(state)
    return loader


def take(loader, steps):
    return stream(islice(loader.repeat(), steps))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_schedule_counts_rows_across_epochs_and_ranks(shuffle):
    schedule = {0: {"web": 3, "code": 1}, 60: {"code": 1, "books": 1}, 100: {"books": 2}}
    ds = mixed(schedule, SOURCES, length=40, label="source")
    ranks = [tw.Loader(ds, 10, shuffle=shuffle, rank=n, world_size=2).repeat(3) for n in (0, 1)]
    steps = list(zip(*ranks, strict=True))
    expected = [{"web": 15, "code": 5}] * 3 + [{"code": 10, "books": 10}] * 2 + [{"books": 20}]
    assert [Counter(joined(step, "source")) for step in steps] == expected
    for step in steps:
        assert [list(SOURCES)[x // 100] for x in joined(step, "x")] == joined(step, "source")


def test_a_shuffled_batch_is_no_run_of_neighbouring_sources():
    parts = [numbers(10, 10 * n) for n in range(200)]
    named = {f"s{n:03}": part for n, part in enumerate(parts)}
    for ds in tw.mix(parts, [1] * 200), tw.mix(named, dict.fromkeys(named, 1)):
        xs = np.array(joined(tw.Loader(ds, 32, shuffle=True), "x"))
        assert sorted(xs) == list(range(2000))
        assert np.mean(np.abs(np.diff(xs // 10)) == 1) < 0.03


def test_a_source_that_is_due_less_than_once_an_epoch_gets_its_turn():
    for ds in (
        mixed({"web": 99, "code": 1}, length=10),
        tw.mix([numbers(50), numbers(30, 100)], [99, 1], length=10),
    ):
        assert sum(x >= 100 for x in joined(tw.Loader(ds, 10).repeat(30), "x")) == 3


def test_new_weights_hold_at_once_and_each_name_goes_on():
    first = tw.Loader(mixed({"web": 1, "code": 1}), 4)
    assert sorted(joined(take(first, 3), "x")) == [*range(6), *range(100, 106)]
    second = resumed(mixed({"books": 3, "web": 1}), saved(first))
    assert sorted(joined(take(second, 2), "x")) == [6, 7, *range(200, 206)]
    third = resumed(mixed({"code": 1, "web": 0, "books": 1}), saved(second))
    assert sorted(joined(take(third, 1), "x")) == [106, 107, 206, 207]
    fourth = resumed(mixed({"web": 1}), saved(third))
    assert joined(take(pickle.loads(pickle.dumps(fourth)), 1), "x") == [8, 9, 10, 11]


def test_a_schedule_may_gain_a_later_phase_on_resume():
    first = tw.Loader(mixed({"web": 1, "code": 1}), 4)
    take(first, 2)
    second = resumed(
        mixed({0: {"web": 1, "code": 1}, 12: {"code": 1}}, ["web", "code"]), saved(first)
    )
    assert sorted(joined(take(second, 2), "x")) == [4, 5, *range(104, 110)]


@pytest.mark.parametrize("batch_size", [5000, tw.ByKey("source", 5000)])
def test_awkward_weights_change_far_into_a_run(batch_size):
    sources = {name: numbers(200_000, n * 200_000) for n, name in enumerate("abc")}
    state, xs = None, []
    for weights in [np.pi, 1, np.e], [1, 0.001, 2**0.5], [1, 1, 1]:
        ds = tw.mix(sources, weights, length=300_000, label="source")
        loader = tw.Loader(ds, batch_size, shuffle=True)
        loader.load_state_dict(state or saved(loader))
        xs += [batch["x"] for batch in islice(loader, 9 if weights[1] != weights[2] else None)]
        state = saved(loader)
    xs = np.sort(np.concatenate(xs))
    assert len(xs) == 300_000
    for name, count in zip(sources, np.bincount(xs // 200_000), strict=True):
        (alone,) = tw.Loader(tw.mix({name: sources[name]}, [1], length=count), count, shuffle=True)
        assert np.array_equal(np.sort(alone["x"]), xs[:count])
        xs = xs[count:]


def test_a_map_s_error_names_the_rows_of_each_source_however_they_were_made():
    tokens = tw.dataset({"t": [[1], [2, 2, 2], [3, 3]]})
    sources = {"packs": tokens.pack("t", 2).keep("t"), "rows": tokens.take([2]).pad(length=2)}
    ds = tw.mix(sources, [1, 1]).map(lambda batch: 1 / 0, schema={"t": ("int64", (2,))})
    with pytest.raises(ZeroDivisionError, match=r"rows \{'packs': \[0, 1\], 'rows': \[2\]\}"):
        ds[:2]


def test_a_name_cannot_go_on_with_other_data():
    state = saved(tw.Loader(mixed({"web": 1, "code": 1}), 4))
    for other in numbers(31), SOURCES["code"].sort("x"), mixed({"code": 1}):
        with pytest.raises(tw.StateError, match=r"'code' of the mix cannot go on.*a new name"):
            resumed(tw.mix({"web": SOURCES["web"], "code": other}, {"web": 1, "code": 1}), state)
    with pytest.raises(tw.StateError, match="other data"):
        resumed(SOURCES["web"], state)


def test_the_state_stays_small_however_often_the_mix_changes():
    state, sizes = saved(tw.Loader(mixed({"web": 1}), 4, shuffle=True)), []
    for turn in range(30):
        loader = resumed(mixed({"web": 1, "code": 1 + turn, "books": turn % 2}), state)
        take(loader, 3)
        sizes.append(len(json.dumps(state := saved(loader))))
    assert max(sizes) < 1500 and sizes[-1] < sizes[1] + 50


def test_a_damaged_state_is_refused():
    loader = tw.Loader(mixed({"web": 1, "code": 1}), tw.ByLength("x", budget=400))
    take(loader, 2)
    state = saved(loader)
    for name in ("mix", "buckets"):
        for damaged in 7, "text", state[name][:-1], [state[name][0], [[]], *state[name][2:]]:
            with pytest.raises(tw.StateError):
                loader.load_state_dict(state | {name: damaged})
    assert saved(loader) == state


def test_a_name_with_rows_waiting_in_buckets_comes_back_only_under_them():
    plan = tw.ByLength("x", rows=4)
    first = tw.Loader(mixed({"web": 1, "code": 1}), plan, shuffle=True)
    seen = [x for x in joined(take(first, 3), "x") if x < 100]
    second = resumed(mixed({"books": 1}), saved(first), plan)
    list(second)
    state = saved(resumed(mixed({"books": 1}), saved(second)))
    with pytest.raises(tw.StateError, match=r"'web'.*waiting in .*buckets"):
        resumed(mixed({"web": 1}), state)
    third = resumed(mixed({"web": 1}, length=50 - len(seen)), state, plan)
    assert sorted(seen + joined(third, "x")) == list(range(50))


@pytest.fixture
def stored(db):
    for name, first in [("web", 0), ("code", 100)]:
        ws = db.create_workspace(name)
        ws.create_dimension("rows")
        ws.create_tensor("x", "int64", ("rows",))
        ws.append("rows", {"x": np.arange(first, first + 12)})

    def make(**weights):
        return tw.mix({name: tw.dataset(db[name]) for name in weights}, weights)

    return make


@pytest.mark.parametrize("batch_size", [4, tw.ByLength("x", rows=4)])
def test_a_resume_reads_each_name_at_its_saved_version(db, stored, batch_size):
    first = tw.Loader(stored(web=1, code=1), batch_size, shuffle=True)
    seen, state = take(first, 2), saved(first)
    db["web"].append("rows", {"x": [12, 13]})
    db["code"].append("rows", {"x": [112]})
    assert take(resumed(stored(web=1, code=1), state, batch_size), 9) == take(first, 9)
    loader = resumed(stored(web=1), state, batch_size)
    assert sorted(x for x in joined(seen + stream(loader), "x") if x < 100)[-1] == 11
    assert max(joined(take(resumed(stored(code=1), saved(loader), batch_size), 9), "x")) == 111


@pytest.mark.parametrize("batch_size", [4, tw.ByLength("x", rows=4)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_refresh_brings_in_new_rows_and_other_names_go_on(db, stored, batch_size, shuffle):
    loader = tw.Loader(stored(web=2, code=1), batch_size, shuffle=shuffle)
    xs = joined(loader, "x")
    db["web"].append("rows", {"x": np.arange(12, 16)})
    loader.refresh()
    state, later = saved(loader), stream(loader.repeat(4))
    code = [x for x in xs + joined(later, "x") if x >= 100]
    assert len(code) == 30 and set(Counter(code).values()) == {2, 3}
    assert set(joined(later, "x")) >= set(range(16))
    db["web"].append("rows", {"x": [16]})
    assert stream(resumed(stored(web=2, code=1), state, batch_size).repeat(4)) == later


def test_refresh_goes_on_within_a_source_that_has_grown(db, stored):
    loader = tw.Loader(tw.mix({"web": tw.dataset(db["web"])}, {"web": 1}, length=8), 8)
    assert joined(loader.repeat(2), "x") == [*range(12), *range(4)]
    db["web"].append("rows", {"x": np.arange(12, 15)})
    loader.refresh()
    assert joined(loader.repeat(4), "x") == [*range(4, 15), *range(5)]


def test_a_resume_that_would_renumber_classes_is_refused(db):
    for name, classes in {"pets": ["cat", "dog"], "farm": ["cow", "dog"]}.items():
        ws = db.create_workspace(name)
        ws.create_tensor("label", data=np.array([0, 1] * 4)).attrs["classes"] = classes

    def make(**weights):
        return tw.mix({name: tw.dataset(db[name]) for name in weights}, weights)

    state = saved(tw.Loader(make(pets=1, farm=1), 4))
    for renumbered in make(farm=1, pets=1), make(farm=1):
        with pytest.raises(tw.StateError, match=r"numbers the classes of 'farm'.*weight of 0"):
            resumed(renumbered, state)
    loader = resumed(make(pets=0, farm=1), state)
    assert loader.dataset.classes() == ["cat", "dog", "cow"]
    assert joined(take(loader, 1), "label") == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"web": 1, "code": -1}, {}, "give 'code' -1"),
        ({"web": float("nan")}, {}, "give 'web' nan"),
        ({"web": 0}, {}, "not all zero"),
        ({}, {}, "not all zero"),
        ({"web": 1, "cod": 1}, {}, "'cod', which is no dataset.*'code'"),
        ({0: {"web": 1}, 1000: {"chat": 1}}, {}, "from row 1,000 name 'chat'"),
        ({0: {"web": 1}, 9: {"web": -1}}, {}, "from row 9 give 'web' -1"),
        ({5: {"web": 1}}, {}, "weights for row 0"),
        ({0: {"web": 1}, -1: {"web": 1}}, {}, "is -1"),
        ({0: [1, 1, 1]}, {}, "by name|no dataset"),
        ({"web": 1}, {}, "lack 'code'"),
        ([1, 1, 1], {"label": "x"}, "named 'x' already"),
        ([1, 1, 1], {"label": 3}, "label is 3"),
    ],
)
def test_a_mistake_is_refused_at_definition(weights, options, message):
    with pytest.raises(tw.TensorwellError, match=message):
        tw.mix(SOURCES, weights, **options)
