"""What follows a pass that was broken off, and a look at one batch."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream

pytestmark = pytest.mark.filterwarnings("error")

SHUFFLES = [True, tw.BlockShuffle(16, block_rows=4)]
DATASETS = {
    "plain": lambda: numbers(48),
    "mix": lambda: tw.mix([numbers(200), numbers(24, 1000)], [1, 1]),
    "random map": lambda: numbers(48).map(lambda b, rng: {"x": rng.random(len(b["x"]))}, rng=True),
}


def shuffled(ds=None, **options):
    """Twelve steps to an epoch."""
    size = 4 // options.get("world_size", 1)
    return tw.Loader(numbers(48) if ds is None else ds, size, **{"shuffle": True} | options)


def take(batches, count):
    return stream(islice(batches, count))


def look(loader):
    return take(loader, 1)


EPOCHS = [stream(loader) for loader in [shuffled()] * 3]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("begin", [iter, tw.Loader.repeat])
def test_broken_passes_add_up_to_the_unbroken_run(shuffle, name, begin):
    loader, unbroken = (shuffled(DATASETS[name](), shuffle=shuffle) for _ in range(2))
    seen = [batch for _ in range(9) for batch in take(begin(loader), 5)]
    assert len(seen) >= 36 and seen == take(unbroken.repeat(), len(seen))


def test_the_pass_after_a_break_ends_with_its_epoch():
    loader = shuffled()
    take(loader, 5)
    assert (loader.epoch, len(loader)) == (0, 12)
    assert [stream(loader), stream(loader)] == [EPOCHS[0][5:], EPOCHS[1]]


@pytest.mark.parametrize("name", DATASETS)
def test_an_unshuffled_loader_starts_again(name):
    loader = shuffled(DATASETS[name](), shuffle=False)
    first = take(loader, 3)
    assert all(take(loader, count) == first[:count] for count in [3] * 3 + [1] * 20 + [3])


@pytest.mark.parametrize("taken", [0, 5, 11])
@pytest.mark.parametrize("resumed", [False, True])
def test_looks_change_nothing_even_at_an_epoch_s_last_batch(taken, resumed):
    loader = shuffled()
    take(loader, taken)
    if resumed:
        loader.load_state_dict(saved(loader))
    assert look(loader) == look(loader) == look(loader) == EPOCHS[0][taken:][:1]
    assert loader.epoch == 0
    assert [stream(loader), stream(loader)] == [EPOCHS[0][taken:], EPOCHS[1]]


def test_a_loop_of_nothing_but_looks_comes_to_every_row():
    loader = shuffled()
    seen = [batch for _ in range(8 + 36) for batch in look(loader)]
    assert seen == EPOCHS[0][:1] * 8 + EPOCHS[0] + EPOCHS[1] + EPOCHS[2]


@pytest.mark.parametrize("passes", range(1, 5))
def test_a_state_saved_after_a_break_goes_on_as_the_loader_does(passes):
    loader, resumed = shuffled(), shuffled(seed=9)
    for _ in range(passes):
        take(loader, 5)
    resumed.load_state_dict(saved(loader))
    for count in (3, 1, 20, 4, 20):
        assert take(resumed, count) == take(loader, count)
        assert saved(resumed) == saved(loader)


@pytest.mark.parametrize("held", [False, True])
def test_set_epoch_gives_the_epoch_again_but_leaves_a_running_loop_alone(held):
    loader = shuffled()
    take(loader, 3)
    batches = iter(loader)
    take(batches, 3)
    if not held:
        del batches
    loader.set_epoch(0)
    assert take(loader, 2) == EPOCHS[0][:2]
    batches = iter(loader)
    next(batches)
    loader.set_epoch(0)
    assert take(batches, 2) == EPOCHS[0][3:5]
    assert stream(loader) == EPOCHS[0][5:]


def test_set_epoch_returns_to_where_a_state_resumed_it():
    loader = shuffled()
    take(loader, 3)
    loader.load_state_dict(saved(loader))
    take(loader, 4)
    unused = iter(loader)
    loader.set_epoch(0)
    assert stream(unused) == EPOCHS[0][3:]


def test_a_refresh_after_a_break_begins_the_next_epoch(db):
    db.ingest({"x": np.arange(40)})
    loader = shuffled(tw.dataset(db))
    look(loader)
    loader.refresh()
    assert loader.epoch == 0
    take(loader, 3)
    db.ingest({"x": np.arange(40, 48)})
    loader.refresh()
    assert stream(loader) == EPOCHS[1]


def test_ranks_stay_in_step_when_one_of_them_looks():
    ranks, seen = [shuffled(rank=rank, world_size=2) for rank in range(2)], []
    for count in (4, 7, 5):
        look(ranks[0])
        first, second = (list(islice(loader, count)) for loader in ranks)
        assert len(first) == len(second)
        seen += joined(first + second, "x")
    assert sorted(seen) == list(range(48)) and saved(ranks[0]) == saved(ranks[1])


def test_a_rank_that_only_ever_looks_is_refused_rather_than_moved_alone():
    loader = shuffled(rank=0, world_size=2)
    with pytest.raises(tw.StateError, match=r"one batch from each of 9 passes.*repeat"):
        for _ in range(10):
            look(loader)
    loader.set_epoch(1)
    assert len(list(loader)) == len(loader)


def test_ranks_whose_own_threads_prefetch_unequally_meet_at_the_next_epoch():
    ranks = [shuffled(rank=rank, world_size=2) for rank in range(2)]
    with ThreadPoolExecutor(1) as prefetching:
        for _ in range(3):
            list(prefetching.map(take, ranks, [5, 9]))
            assert ranks[0].epoch == ranks[1].epoch
    assert ranks[0].epoch == 2
    assert sorted(joined([*ranks[0], *ranks[1]], "x")) == list(range(48))
