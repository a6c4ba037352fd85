"""A mix keeps its proportions on every rank, and each source carries on."""

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, joined, numbers

SECOND = 1_000_000


def two(first, second, weights, **options):
    return tw.mix([numbers(first), numbers(second, SECOND)], weights, **options)


@pytest.mark.parametrize("shuffle", [False, True, tw.BlockShuffle()])
def test_proportions_are_exact_within_each_period(shuffle):
    xs = np.array(joined(tw.Loader(two(900, 500, [0.9, 0.1]), 64, shuffle=shuffle), "x"))
    assert ((xs >= SECOND).reshape(100, 10).sum(axis=1) == 1).all()
    assert sorted(xs[xs < SECOND]) == list(range(900))
    assert len(set(xs)) == 1000


@pytest.mark.parametrize("weights", [(0.9, 0.1), (0.5, 0.5)])
@pytest.mark.parametrize("world_size", [2, 4, 5, 10, 20])
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_rank_sees_the_proportion(weights, world_size, shuffle):
    ds = two(9000, 9000, weights)
    for rank in range(world_size):
        loader = tw.Loader(ds, 256, shuffle=shuffle, rank=rank, world_size=world_size)
        share = np.mean(np.array(joined(loader, "x")) >= SECOND)
        assert share == pytest.approx(weights[1], abs=0.01)


def test_unshuffled_sources_come_in_order_as_indexing_gives_them():
    ds = two(30, 7, [3, 1])
    xs = joined(tw.Loader(ds, 4), "x")
    assert xs == ds[:]["x"].tolist() and len(xs) == len(ds) == 28
    assert sorted(xs, key=lambda x: x >= SECOND) == [*range(21), *range(SECOND, SECOND + 7)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("length", [None, 7, 150])
def test_each_source_gives_every_row_before_any_repeats(shuffle, length):
    loader = tw.Loader(two(10, 33, [1, 2], length=length), 8, shuffle=shuffle)
    xs = np.array(joined(loader.repeat(20), "x"))
    assert len(xs) == 20 * (length or 30)
    for own, size in ((xs[xs < SECOND], 10), (xs[xs >= SECOND] - SECOND, 33)):
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(set(map(tuple, passes))) == (len(passes) if shuffle else 1)


def test_sources_of_one_length_are_shuffled_differently():
    xs = np.array(joined(tw.Loader(two(50, 50, [1, 1]), 100, shuffle=True), "x"))
    assert (xs[xs < SECOND] != xs[xs >= SECOND] - SECOND).any()


def test_a_source_with_no_weight_is_not_read_and_may_be_empty():
    unused = Counting(5)
    ds = tw.mix([tw.dataset(unused, "x"), numbers(4), numbers(0)], [0, 2, 0])
    assert joined(tw.Loader(ds, 3), "x") == [0, 1, 2, 3] and not unused.reads


def test_windows_and_maps_can_be_mixed():
    spec = {0: "x", 1: "x"}
    ds = tw.mix([numbers(5).windows(spec), numbers(9, SECOND).windows(spec)], [1, 1])
    steps = ds.map(lambda batch: {"step": batch[1]["x"] - batch[0]["x"]})
    assert joined(tw.Loader(steps, 3, shuffle=True), "step") == [1] * 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: two(5, 0, [1, 1]), "empty dataset"),
        (lambda: two(5, 5, [1]), "2 datasets but 1 weights"),
        (lambda: two(5, 5, [0, 0]), "not all zero"),
        (lambda: two(5, 5, [2, -1]), "none negative"),
        (lambda: two(5, 5, [1, float("nan")]), "finite"),
        (lambda: two(5, 5, [1, float("inf")]), "finite"),
        (lambda: two(5, 5, "12"), "list of finite numbers"),
        (lambda: two(5, 5, [1, 1e-9]), "raise its weight"),
        (lambda: two(5, 5, [1, 1], length=-1), "length is -1"),
        (lambda: tw.mix([numbers(2), tw.dataset({"y": [1]})], [1, 0]), "the same fields"),
        (lambda: tw.concat([two(5, 5, [1, 1]), numbers(2)]), "cannot follow a mix"),
    ],
)
def test_a_mistake_is_refused_at_definition(make, message):
    with pytest.raises(tw.SchemaError, match=message):
        make()


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_extended_epoch_skips_no_row_of_a_source(shuffle):
    mixed = tw.mix([numbers(90), numbers(10, -10)], [1, 1])
    seen = joined(tw.Loader(mixed, 5, shuffle=shuffle, samples_per_epoch=30).repeat(6), "x")
    assert sorted(x for x in seen if x >= 0) == list(range(90))
