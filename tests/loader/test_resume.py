"""A saved state goes on at the next row, whatever else has changed."""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.model import recipes
from tests.dataset.rows import Counting, joined, numbers, plain, saved, stream

SHUFFLES = [False, True, tw.BlockShuffle(8, block_rows=3)]


def involved():
    """A filter, windows, a mix and a random map."""
    ds = tw.dataset({"x": np.arange(60), "name": [f"n{i}" for i in range(60)]})
    windows = ds.filter(lambda b: b["x"] % 5 > 0).windows(2, time="x", max_gap=1)
    mixed = tw.mix([windows, ds.take(slice(9)).windows(2)], [4, 1])
    return mixed.map_rows(lambda row, rng: {**row, "draw": rng.random()}, rng=True)


def remainders(states):
    """Runs in a new process."""
    for number, state in enumerate(states):
        loader = tw.Loader(involved(), 4, workers=number % 3)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        yield stream(loader.repeat(2))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_new_process_resumes_from_every_batch_of_two_epochs(shuffle):
    loader = tw.Loader(involved(), 4, shuffle=shuffle, seed=9)
    states, unbroken = [saved(loader)], []
    for _ in range(2):
        for batch in loader:
            unbroken.append(plain(batch))
            states.append(saved(loader))
    program = (
        "import json, sys; from tests.loader.test_resume import remainders; "
        "print(json.dumps(list(remainders(json.load(sys.stdin)))))"
    )
    found = subprocess.check_output(
        [sys.executable, "-c", program],
        input=json.dumps(states),
        text=True,
        cwd=Path(__file__).parents[2],
    )
    assert json.loads(found) == [unbroken[step:] for step in range(len(states))]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("samples", [None, 31, 50])
def test_from_4_ranks_to_3_to_1_no_row_is_repeated_or_skipped(shuffle, samples):
    ds, draws = involved(), []
    options = {"shuffle": shuffle, "samples_per_epoch": samples, "last": "pad"}
    first = state = saved(tw.Loader(ds, 1, world_size=4, **options))
    for world_size, batch_size, steps in [(4, 2, 2), (3, 3, 5), (1, 5, None)]:
        loaders = [
            tw.Loader(ds, batch_size, rank=rank, world_size=world_size, **options)
            for rank in range(world_size)
        ]
        for loader in loaders:
            loader.load_state_dict(state)
        for batches in islice(zip(*(each.repeat(3) for each in loaders), strict=True), steps):
            by_position = [
                np.stack([b[name] for b in batches], 1) for name in ("draw", "x", "mask")
            ]
            draw, x, mask = by_position
            draws += zip(draw[mask].tolist(), x[mask].tolist(), strict=True)
        state = saved(loaders[-1])
        assert all(saved(loader) == state for loader in loaders)
    alone = tw.Loader(ds, 7)
    alone.load_state_dict(first)
    batches = list(alone.repeat(3))
    assert draws == list(zip(joined(batches, "draw"), joined(batches, "x"), strict=True))


@pytest.mark.filterwarnings("ignore:The last step")
@settings(max_examples=80)
@given(recipes(), st.data())
def test_workers_memory_and_a_resume_never_change_the_stream(recipe, data):
    ds = recipe[0]
    if len(ds) and data.draw(st.booleans()):
        ds = tw.mix([ds, ds.take([0])], [data.draw(st.integers(1, 4)), 1], length=17)
    world_size = data.draw(st.integers(1, 3))
    options = {
        "batch_size": data.draw(st.none() | st.integers(1, 5)),
        "shuffle": data.draw(st.sampled_from(SHUFFLES)),
        "last": data.draw(st.sampled_from(["keep", "drop", "pad"])),
        "samples_per_epoch": data.draw(st.none() | st.integers(0, 30)) if len(ds) else None,
        "rank": data.draw(st.integers(0, world_size - 1)),
        "world_size": world_size,
    }

    def loader():
        memory = data.draw(st.sampled_from([1, "20kB", "1GB"]))
        return tw.Loader(ds, workers=data.draw(st.integers(0, 3)), memory=memory, **options)

    unbroken = stream(tw.Loader(ds, workers=0, memory=1, **options).repeat(2))
    first, second = loader(), loader()
    head = stream(islice(first.repeat(2), data.draw(st.integers(0, len(unbroken)))))
    second.load_state_dict(saved(first))
    assert head + stream(second.repeat(2)) == unbroken


def test_the_state_after_the_batches_that_a_prefetching_consumer_has_used():
    def make():
        return tw.Loader(numbers(10), 4, shuffle=True)

    loader, unbroken = make(), stream(make().repeat(4))
    list(loader)
    list(islice(loader.repeat(), 7))
    for consumed in range(8):
        resumed = make()
        resumed.load_state_dict(saved(loader, consumed=consumed))
        assert stream(resumed.repeat(4)) == unbroken[3 + consumed :]
    with pytest.raises(tw.StateError, match="handed out 7"):
        loader.state_dict(consumed=8)


@pytest.mark.parametrize("shuffle", [True, tw.BlockShuffle()])
def test_a_resume_among_ten_billion_rows_reads_nothing_before_it(shuffle):
    source = Counting(10**10)
    loader = tw.Loader(tw.dataset(source), 8, shuffle=shuffle, rank=9, world_size=1024, workers=0)
    state = saved(loader) | {"position": 9 * 10**9}
    assert len(json.dumps(state)) < 500
    loader.load_state_dict(state)
    assert next(iter(loader))["x"].tolist() == source.rows_read()


def test_the_state_of_a_thousand_fields_is_small():
    ds = tw.dataset({f"column {n}": [n] for n in range(1000)})
    assert len(json.dumps(tw.Loader(ds, 1).state_dict())) < 1000


def odd(ds):
    return ds.filter(lambda batch: batch["x"] % 2 == 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: odd(numbers(30)), "length: it has 10 rows, where this loader has 15"),
        (lambda: odd(numbers(20, 100)), "recipe: it has source arrays"),
        (lambda: numbers(20).take(slice(10)), "it has filter, where this loader has take"),
        (lambda: odd(numbers(20)).sort("x"), "has sort"),
        (lambda: numbers(20).filter(lambda b: b["x"] < 10), "chose other rows"),
        (lambda: odd(tw.dataset({"x": np.arange(20.0)})), "x: int64.*x: float64"),
    ],
)
def test_a_state_from_other_data_is_refused_and_changes_nothing(other, message):
    state = saved(tw.Loader(odd(numbers(20)), 2, shuffle=True))
    loader = tw.Loader(other(), 2)
    with pytest.raises(tw.StateError, match=message):
        loader.load_state_dict(state)
    assert stream(loader) == stream(tw.Loader(other(), 2))


def test_a_state_is_refused_if_the_blocks_have_changed():
    source = Counting(1000)
    state = saved(tw.Loader(tw.dataset(source), 2, shuffle=tw.BlockShuffle()))
    source.blocks = lambda: 50
    with pytest.raises(tw.StateError, match="blocks differ"):
        tw.Loader(tw.dataset(source), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: None, "no loader's state"),
        (lambda state: {}, "it lacks"),
        (lambda state: {k: v for k, v in state.items() if k != "rows"}, "it lacks 'rows'"),
        (lambda state: state | {"algorithm": 99}, "algorithm 99"),
        (lambda state: state | {"position": -1}, "position is -1"),
        (lambda state: state | {"position": 20}, "beyond an epoch"),
        (lambda state: state | {"shuffle": {"colour": 1}}, "no loader's state"),
        (lambda state: state | {"versions": []}, "versions"),
        (lambda state: state | {"local": True}, "local=True"),
    ],
)
def test_a_damaged_state_is_refused(spoil, message):
    loader = tw.Loader(numbers(20), 2)
    with pytest.raises(tw.StateError, match=message):
        loader.load_state_dict(spoil(saved(loader)))
