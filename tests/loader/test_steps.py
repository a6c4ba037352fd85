"""Looking at a step, skipping steps, and where the time goes."""

import time
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, joined, numbers, plain, saved, stream


def noisy(ds):
    return ds.map(lambda batch, rng: {**batch, "draw": rng.random(len(batch["x"]))}, rng=True)


@pytest.mark.parametrize("batch_size", [4, None, tw.ByLength("x", budget=60)])
def test_batch_at_gives_any_step_and_disturbs_no_loop(batch_size):
    options = {"shuffle": True, "last": "pad", "rank": 1, "world_size": 2}
    loader, twin = (tw.Loader(noisy(numbers(21)), batch_size, **options) for _ in range(2))
    epochs = [stream(twin) for _ in range(3)]
    for step, batch in enumerate(loader):
        assert plain(loader.batch_at(step, epoch=2)) == epochs[2][step]
        assert plain(batch) == epochs[0][step]
    assert plain(loader.batch_at(1)) == epochs[1][1]
    assert loader.stats()["batches"] == len(loader) and stream(loader) == epochs[1]


def test_batch_at_runs_where_the_workers_do():
    ds = numbers(12).map(lambda batch: {"draw": np.random.random(len(batch["x"]))})
    with tw.Loader(ds, 4, executor="process", workers=1) as loader:
        assert stream(loader)[1] == plain(loader.batch_at(1, epoch=0))


@pytest.mark.parametrize("plan", [3, tw.ByLength("x", budget=100)])
def test_after_a_resume_in_other_batches_steps_count_from_the_epoch_s_end(plan):
    first, loader = (tw.Loader(numbers(40), size, shuffle=True) for size in (7, plan))
    first.skip(2)
    loader.load_state_dict(saved(first))
    length, rest = len(loader), stream(loader)
    assert stream(loader.batch_at(n, epoch=0) for n in range(length - len(rest), length)) == rest


def test_rows_at_goes_through_every_recipe_and_reads_nothing():
    source = Counting(20)
    windows = tw.dataset(source, "x").take(slice(10, None)).windows(2)
    assert tw.Loader(windows, 2).rows_at(1).tolist() == [[12, 13], [13, 14]]
    inner = tw.mix({"a": tw.dataset(source, "x").take([9, 8]), "b": numbers(5)}, {"a": 1, "b": 1})
    ds = tw.mix({"inner": inner, "c": numbers(3).sample([0, 0, 1]), "d": numbers(1)}, [2, 1, 0])
    found = plain(tw.Loader(ds, 6).rows_at(0))
    assert found == {"inner": {"a": [9, 8], "b": [0, 1]}, "c": [2, 2], "d": []}
    assert not source.reads
    packs = tw.dataset({"t": [[1], [], [2, 2], [3] * 4]}).pack("t", 4, whole=True)
    assert tw.Loader(packs, 4, last="pad").rows_at(0).tolist() == [0, 2, 3]


def test_a_step_outside_the_epoch_is_refused():
    loader = tw.Loader(numbers(10), 4)
    for ask in loader.batch_at, loader.rows_at:
        with pytest.raises(IndexError, match="step is 3, but epoch 0 has 3"):
            ask(3)
    for ask in loader.batch_at, loader.skip:
        with pytest.raises(tw.SchemaError, match="is -1"):
            ask(-1)


def test_a_step_from_before_the_mix_changed_is_refused():
    sources = {"a": numbers(20), "b": numbers(20, 100)}
    first, second = (tw.Loader(tw.mix(sources, [1, n], length=20), 4) for n in (1, 3))
    first.skip(2)
    second.load_state_dict(saved(first))
    with pytest.raises(tw.StateError, match="before the mix last changed"):
        second.rows_at(1)
    assert plain(second.batch_at(2)) == stream(second)[0]


@pytest.mark.parametrize("batch_size", [4, tw.ByKey("key", 4)])
@pytest.mark.parametrize("last", ["keep", "drop"])
def test_skip_goes_to_any_later_step(batch_size, last):
    ds = tw.dataset({"x": np.arange(30), "key": np.arange(30) % 5 // 4}).balance("key", length=27)
    expected = stream(tw.Loader(ds, batch_size, shuffle=True, last=last).repeat(5))
    for steps in range(0, len(expected), 3):
        loader = tw.Loader(ds, batch_size, shuffle=True, last=last)
        loader.skip(steps)
        assert stream(loader.repeat(5)) == expected[steps:]


def test_skip_reads_nothing_however_far():
    source = Counting(10**9)
    loader = tw.Loader(tw.dataset(source), 10, workers=0)
    loader.skip(3 * 10**8 + 5)
    assert loader.epoch == 3 and not source.reads
    assert joined(islice(loader, 1), "x") == list(range(50, 60))


@pytest.mark.parametrize(
    ("loop", "steps", "expected"),
    [
        (iter, 2, [0, 1, 4, 5]),
        (iter, 0, [0, 1, 2, 3, 4, 5]),
        (iter, 4, [0, 1]),
        (iter, 5, [0, 1]),
        (lambda loader: loader.repeat(2), 7, [0, 1, 3, 4, 5]),
    ],
)
def test_a_loop_goes_on_from_where_it_skips_to(loop, steps, expected):
    loader, seen = tw.Loader(numbers(6), None), []
    for row in loop(loader):
        seen.append(row["x"])
        if len(seen) == 2:
            loader.skip(steps)
    assert seen == expected


def test_two_skips_in_a_loop_add_up():
    loader, seen = tw.Loader(numbers(6), None), []
    for row in loader:
        seen.append(row["x"])
        if len(seen) == 1:
            loader.skip(1)
            loader.skip(2)
    assert seen == [0, 4, 5]


def test_set_epoch_keeps_a_skip_within_that_epoch():
    loader = tw.Loader(numbers(6), 2)
    loader.skip(4)
    loader.set_epoch(1)
    assert joined(loader, "x") == [2, 3, 4, 5]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_stats_tell_the_time_of_each_stage(executor):
    def slow(batch):
        time.sleep(0.01)
        return batch

    ds = tw.dataset({"x": [[1], [2, 3]] * 4}).map(dict).map(slow).pad().map_rows(dict).map(dict)
    with tw.Loader(ds, 2, executor=executor, workers=1) as loader:
        before, _, after = loader.stats(), list(loader), loader.stats()
    stages = ["read", "decode", "map(dict)", "map(slow)", "pad", "map_rows(dict)", "map(dict)#2"]
    names = [f"{stage}_seconds" for stage in stages]
    assert list(after) == ["batches", "rows", "bytes", "wait_seconds", *names]
    assert before == dict.fromkeys(after, 0)
    assert [name for name in names if after[name] <= 0] == ["decode_seconds"]
    assert after["map(slow)_seconds"] >= 0.04


def test_the_maps_of_a_dataset_that_a_source_reads_count_as_reading():
    inner = numbers(6).map(dict)

    class Wrapper(Counting):
        def read(self, rows, fields):
            return inner[rows]

    loader = tw.Loader(tw.dataset(Wrapper(6), "x"), 4)
    assert joined(loader, "x") == list(range(6))
    assert list(loader.stats())[-2:] == ["read_seconds", "decode_seconds"]
