"""The rows that `last="drop"` leaves out of a cut epoch come in the next."""

from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream

SHUFFLES = [False, True, tw.BlockShuffle(8, block_rows=4, lanes=1)]


def in_order(ranks, epochs):
    """The real rows of all ranks, by position."""
    rows = []
    for batches in zip(*(loader.repeat(epochs) for loader in ranks), strict=True):
        own = [b["x"][b.get("mask", slice(None))].tolist() for b in batches]
        rows += [part[n] for n in range(len(own[0])) for part in own if n < len(part)]
    return rows


def endless(ds, shuffle, count):
    whole = tw.Loader(ds, 1, shuffle=shuffle)
    return joined(list(islice(whole.repeat(), count)), "x")


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("mixed", [False, True])
def test_cut_epochs_skip_no_row(shuffle, last, world_size, mixed):
    ds = tw.mix([numbers(30), numbers(90, 100)], [1, 1]) if mixed else numbers(60)
    options = {"shuffle": shuffle, "last": last, "samples_per_epoch": 30, "world_size": world_size}
    rows = in_order([tw.Loader(ds, 4, rank=rank, **options) for rank in range(world_size)], 6)
    assert len(rows) >= 120 and rows == endless(ds, shuffle, len(rows))


@pytest.mark.parametrize("samples", [20, 21])
def test_an_unshuffled_epoch_that_dropping_leaves_short_carries_on(samples):
    loader = tw.Loader(numbers(20), 8, last="drop", samples_per_epoch=samples)
    assert joined(loader.repeat(5), "x") == list(range(20)) * 4


def test_an_unshuffled_mix_drops_no_row_for_ever():
    mixed = tw.mix([numbers(10), numbers(40, 100)], [1, 1])
    rows = joined(tw.Loader(mixed, 8, last="drop").repeat(5), "x")
    assert set(rows) == {*range(10), *range(100, 140)}


def test_a_whole_unshuffled_epoch_is_always_the_same():
    assert joined(tw.Loader(numbers(10), 4, last="drop").repeat(3), "x") == list(range(8)) * 3


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_resumes_with_other_batches_skip_and_repeat_nothing(shuffle):
    ds, rows = numbers(60), []
    state = saved(tw.Loader(ds, 1, shuffle=shuffle, samples_per_epoch=30))
    for size, last, steps in [(4, "drop", 9), (7, "drop", 6), (8, "keep", 5), (9, "drop", 8)]:
        loader = tw.Loader(ds, size, last=last)
        loader.load_state_dict(state)
        rows += joined(list(islice(loader.repeat(), steps)), "x")
        state = saved(loader)
    assert rows == endless(ds, shuffle, len(rows))


def test_a_state_that_counts_dropped_rows_as_read_resumes_at_its_row():
    def resumed(shuffle):
        loader = tw.Loader(numbers(60), 4, shuffle=shuffle, last="drop", samples_per_epoch=30)
        state = saved(loader) | {"epoch": 1, "position": 8}
        del state["first"]
        loader.load_state_dict(state)
        loader.load_state_dict(saved(loader))
        return joined(loader.repeat(3), "x")

    order = endless(numbers(60), True, 90)
    assert resumed(True) == order[38:58] + order[60:88]
    assert resumed(False) == [*range(38, 60), *range(26)]


@pytest.mark.parametrize("samples", [7, 25])
def test_a_resumed_loader_refreshes_as_the_unbroken_one_does(db, samples):
    db.ingest({"x": np.arange(10)})
    options = {"last": "drop", "samples_per_epoch": samples}
    loader, resumed = (tw.Loader(tw.dataset(db), 3, **options) for _ in range(2))
    list(loader.repeat(3))
    resumed.load_state_dict(saved(loader))
    db.ingest({"x": np.arange(10, 13)})
    loader.refresh(), resumed.refresh()
    assert stream(resumed.repeat(5)) == stream(loader.repeat(5))
