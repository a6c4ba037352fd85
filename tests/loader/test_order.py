"""What each rank gets: steps, last batches, epoch lengths, and the pinned orders."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.rows import Counting, every_kind, joined, numbers, plain, stream


def ranks(ds, batch_size, world_size, **options):
    return [
        tw.Loader(ds, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def first_rows(ds, epoch=0, **options):
    loader = tw.Loader(ds, 8, **{"shuffle": True, **options})
    loader.set_epoch(epoch)
    return next(iter(loader))["x"].tolist()


def pinned():
    huge = tw.dataset(Counting(10**10))
    mixed = tw.mix([numbers(100), numbers(2000, 1000)], [1, 3])
    lanes = tw.BlockShuffle(400, block_rows=100, lanes=2)
    draws = numbers(8).map_rows(lambda _, rng: {"x": rng.bit_generator.random_raw() % 99}, rng=True)
    return {
        "ten": first_rows(numbers(10)),
        "seed 1": first_rows(numbers(60_000), seed=1),
        "epoch 1": first_rows(numbers(60_000), epoch=1),
        "huge": first_rows(huge, seed=7),
        "blocks": first_rows(numbers(10_050), shuffle=lanes),
        "default blocks": first_rows(numbers(60_000), shuffle=tw.BlockShuffle()),
        "mix": first_rows(mixed, epoch=2),
        "split": numbers(80).split([0.9, 0.1], seed=5)[1][:]["x"].tolist(),
        "split by": numbers(80).split([0.9, 0.1], by="x")[1][:]["x"].tolist(),
        "draws": first_rows(draws),
    }


def test_the_orders_that_saved_states_rely_on():
    assert pinned() == {
        "ten": [0, 4, 9, 5, 1, 2, 3, 8],
        "seed 1": [53417, 3834, 10705, 30659, 8529, 32827, 26796, 5158],
        "epoch 1": [40347, 25186, 18566, 35544, 9704, 9897, 27409, 10566],
        "huge": [
            8922333930,
            3019140427,
            5021744236,
            1064399779,
            3870074198,
            5866709412,
            251952298,
            8695026103,
        ],
        "blocks": [7252, 5032, 7283, 140, 2658, 5079, 7278, 8500],
        "default blocks": [16734, 38227, 31050, 34309, 42817, 19386, 37591, 31732],
        "mix": [2315, 16, 2093, 1769, 2702, 2545, 2560, 2],
        "split": [4, 18, 40, 42, 71, 78, 79],
        "split by": [22, 29, 32, 35, 39, 46, 60, 63, 76],
        "draws": [90, 31, 71, 42, 37, 18, 91, 29],
    }


@pytest.mark.parametrize("count", [0, 1, 2, 3, 64, 65_535, 65_536, 65_537])
@pytest.mark.parametrize("world_size", [1, 4])
def test_ranks_take_equal_steps_over_one_permutation(count, world_size):
    size = 16 if count < 100 else 4096
    whole = joined(tw.Loader(numbers(count), 1000, shuffle=True), "x")
    assert sorted(whole) == list(range(count))
    for rank, loader in enumerate(
        ranks(numbers(count), size, world_size, shuffle=True, last="pad")
    ):
        batches = list(loader)
        assert len(batches) == len(loader) == -(-count // (size * world_size))
        assert all(len(batch["x"]) == size for batch in batches)
        assert [x for b in batches for x in b["x"][b["mask"]].tolist()] == whole[rank::world_size]


@given(st.integers(0, 40), st.integers(1, 6), st.integers(1, 5), st.sampled_from(["keep", "drop"]))
def test_last_batches_are_kept_or_dropped(count, size, world_size, last):
    steps = count // (size * world_size) if last == "drop" else -(-count // (size * world_size))
    for rank, loader in enumerate(ranks(numbers(count), size, world_size, last=last)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batches = [batch["x"].tolist() for batch in loader]
        own = list(range(count))[rank::world_size]
        expected = [own[step * size :][:size] for step in range(steps)]
        repeats = [] in expected
        assert len(batches) == len(loader) == steps
        assert batches[: steps - repeats] == expected[: steps - repeats]
        assert ['"pad"' in str(warning.message) for warning in caught] == [True] * repeats
        assert not repeats or len(batches[-1]) == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_every_kind_is_padded_with_zeros_after_transforms(rank):
    ds = tw.dataset(every_kind(5)).with_index().map(lambda b: {**b, "x": b["x"] + 1})
    *_, last = stream(tw.Loader(ds, 2, last="pad", mask="real", rank=rank, world_size=2))
    assert last["real"] == [rank == 0, False] and last["x"] == [5 * (rank == 0), 0]
    assert last.pop("index")[1] >= 2**31 - 1
    zeros = {"x": 0, "grid": [[0] * 3] * 2, "text": "", "maybe": 0, "tokens": [], "counts": [0] * 5}
    assert {name: column[1] for name, column in last.items()} == zeros | {"real": False}


@pytest.mark.parametrize("recipe", ["map", "map_rows"])
def test_a_tuple_gets_its_mask_last_and_its_index_out_of_range(recipe):
    ds = getattr(numbers(3).with_index(), recipe)(lambda b: (b["x"], b["index"]))
    loader = tw.Loader(ds, 2, last="pad")
    assert stream(loader)[1] == ([2, 0], [2, 2**31 - 1], [True, False])
    assert loader.schema[2] == tw.Field("bool")


def test_offset_windows_get_a_mask_for_each_offset():
    (batch,) = tw.Loader(numbers(2).windows({-1: "x", 0: "x"}), 2, last="pad")
    assert plain(batch) == {
        -1: {"x": [0, 0], "mask": [True, False]},
        0: {"x": [1, 0], "mask": [True, False]},
    }


def test_single_rows():
    ds = tw.dataset(every_kind(7))
    assert stream(tw.Loader(ds, None)) == stream(ds)
    loader = tw.Loader(numbers(3), None, last="pad", rank=1, world_size=2)
    assert list(loader) == [{"x": 1, "mask": True}, {"x": 0, "mask": False}]


@pytest.mark.parametrize("shuffle", [False, True, tw.BlockShuffle(4, block_rows=2)])
def test_a_cut_epoch_carries_on_in_the_next(shuffle):
    cut = tw.Loader(numbers(10), 3, shuffle=shuffle, samples_per_epoch=4)
    assert len(cut) == 2
    whole = tw.Loader(numbers(10), 3, shuffle=shuffle)
    assert joined(cut.repeat(5), "x") == joined(whole.repeat(2), "x")


def test_an_extended_epoch_holds_every_row_before_any_repeats():
    loader = tw.Loader(numbers(10), 4, shuffle=True, samples_per_epoch=23)
    passes = []
    for _ in range(3):
        xs = joined(loader, "x")
        assert len(xs) == 23 and len(set(xs[20:])) == 3
        passes += [xs[:10], xs[10:20]]
    assert (np.sort(passes) == np.arange(10)).all() and len(set(map(tuple, passes))) == 6


def test_local_ranks_of_unequal_data_take_equal_steps_and_see_every_row():
    for rank, count in enumerate([101, 101, 100]):
        options = {"local": True, "samples_per_epoch": 101, "rank": rank, "world_size": 3}
        loader = tw.Loader(numbers(count), 10, shuffle=True, **options)
        for _ in range(3):
            batches = list(loader)
            assert len(batches) == 11 and set(joined(batches, "x")) == set(range(count))


def test_under_a_block_shuffle_ranks_read_different_blocks():
    loaders = ranks(numbers(4000), 50, 4, shuffle=tw.BlockShuffle(block_rows=100))
    assert [len({x // 100 for x in joined(loader, "x")}) for loader in loaders] == [10] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": {"x": [1]}}, "wrap it in tw.dataset"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"shuffle": "yes"}, "shuffle is 'yes'"),
        ({"seed": None}, "seed is None"),
        ({"last": "wrap"}, "last is 'wrap'"),
        ({"last": "pad", "mask": "x"}, "another name with mask="),
        ({"samples_per_epoch": -1}, "samples_per_epoch is -1"),
        ({"samples_per_epoch": 5, "dataset": numbers(0)}, "dataset is empty"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"world_size": 0}, "world_size is 0"),
        ({"workers": -1}, "workers is -1"),
        ({"workers": 0, "executor": "process"}, "1 or more workers"),
        ({"executor": "threads"}, "did you mean 'thread'"),
        ({"memory": "lots"}, "memory is 'lots'"),
        ({"memory": "0MB"}, "memory is '0MB'"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with pytest.raises(tw.SchemaError, match=message):
        tw.Loader(**{"dataset": numbers(3), "batch_size": 2, **options})
