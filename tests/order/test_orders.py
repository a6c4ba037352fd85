"""Orders are permutations, and well mixed."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tensorwell._order.interleave import Pattern, slots_per_period
from tensorwell._order.shuffler import Shuffler


def order_of(size, shuffle=True, seed=0, blocks=None):
    return Shuffler.seeded(shuffle, seed).order(size, lambda: blocks, 100)


def whole_pass(order, turn=0):
    return order.rows(turn, np.arange(order.size))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 1023, 1024, 1025, 65_535, 65_536, 65_537])
@pytest.mark.parametrize("shuffle", [False, True, tw.BlockShuffle(), tw.BlockShuffle(lanes=7)])
def test_a_pass_is_a_permutation(size, shuffle):
    assert np.array_equal(np.sort(whole_pass(order_of(size, shuffle))), np.arange(size))


@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=12),
    buffer_rows=st.none() | st.integers(1, 300),
    block_rows=st.none() | st.integers(1, 50),
    lanes=st.integers(1, 9),
    turn=st.integers(0, 3),
)
def test_any_block_shuffle_is_a_permutation_in_any_pieces(
    sizes, buffer_rows, block_rows, lanes, turn
):
    shuffle = tw.BlockShuffle(buffer_rows, block_rows=block_rows, lanes=lanes)
    order = order_of(sum(sizes), shuffle, blocks=np.cumsum([0, *sizes]))
    rows = whole_pass(order, turn)
    assert sorted(rows) == list(range(order.size))
    assert np.array_equal(order.rows(turn, np.arange(order.size)[1::3]), rows[1::3])


def test_small_orders_are_equally_likely():
    counts = Counter(tuple(whole_pass(order_of(4, seed=seed))) for seed in range(4800))
    assert len(counts) == 24
    assert 140 < min(counts.values()) <= max(counts.values()) < 260


@pytest.mark.parametrize("size", [500, 50_000])
def test_seeds_and_epochs_give_unrelated_orders(size):
    orders = [whole_pass(order_of(size, seed=seed), turn) for seed in (0, 1) for turn in (0, 1)]
    correlations = np.corrcoef([np.arange(size), *orders]) - np.eye(5)
    assert np.abs(correlations).max() < 4 / size**0.5


def label_spread(shuffle):
    """The variance of a label's count in a batch of sorted data, over that of random draws."""
    labels = whole_pass(order_of(256_000, shuffle)) // 25_600
    counts = np.stack([np.bincount(batch, minlength=10) for batch in labels.reshape(-1, 256)])
    return counts.var() / (256 * 0.1 * 0.9)


def test_batches_of_sorted_data_hold_the_labels_in_proportion():
    assert 0.9 < label_spread(True) < 1.1


@pytest.mark.parametrize("blocks", [16, 128])
def test_a_block_shuffle_widens_the_spread_by_batch_rows_over_buffered_blocks(blocks):
    spread = label_spread(tw.BlockShuffle(blocks * 100, block_rows=100))
    assert spread == pytest.approx(1 + 256 / blocks, rel=0.25)


def test_lanes_read_different_blocks_and_few_at_a_time():
    rows = whole_pass(order_of(40_000, tw.BlockShuffle(1000, block_rows=100, lanes=4)))
    lanes = [rows[lane::4] // 100 for lane in range(4)]
    assert sum(len(set(blocks)) for blocks in lanes) == 400
    assert all(len(set(buffer)) == 10 for blocks in lanes for buffer in blocks.reshape(-1, 1000))


def test_each_buffer_has_its_own_order():
    rows = whole_pass(order_of(6400, tw.BlockShuffle(64, block_rows=64)))
    steps = np.diff(rows.reshape(100, 64)) % 64
    assert len({tuple(np.sort(own)) for own in steps}) > 50


@pytest.mark.parametrize("shuffle", [True, tw.BlockShuffle(lanes=1024)])
def test_ten_billion_rows_need_no_table(shuffle):
    size = 10**10 + 7
    places = np.concatenate([np.arange(5000), size - 1 - np.arange(5000)])
    rows = order_of(size, shuffle, blocks=1000).rows(3, places)
    assert len(set(rows.tolist())) == 10_000
    assert rows.min() >= 0 and 2**33 < rows.max() < size


@pytest.mark.parametrize(
    ("shares", "slots"),
    [([0.9, 0.1], [9, 1]), ([1 / 3, 2 / 3], [1, 2]), ([1.0], [1]), ([0.5, 0.3, 0.2], [5, 3, 2])],
)
def test_simple_weights_get_the_shortest_period(shares, slots):
    assert slots_per_period(shares) == slots


def test_awkward_weights_are_rounded_finely():
    shares = np.array([np.pi, np.e, 1e-3]) / (np.pi + np.e + 1e-3)
    slots = np.array(slots_per_period(shares.tolist()))
    np.testing.assert_allclose(slots / slots.sum(), shares, rtol=0.01)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 60)), min_size=1, max_size=5))
def test_a_natural_epoch_uses_up_one_source_and_overruns_none(sources):
    counts, sizes = zip(*sources, strict=True)
    pattern = Pattern(counts)
    left = np.subtract(sizes, pattern.quotas(pattern.natural_length(sizes)))
    assert left.min() == 0


@pytest.mark.parametrize("bad", [{"buffer_rows": 0}, {"block_rows": 1.5}, {"lanes": -1}])
def test_a_bad_block_shuffle_is_refused(bad):
    with pytest.raises(tw.SchemaError, match=next(iter(bad))):
        tw.BlockShuffle(**bad)


def order_of_pieces(size, shuffle, blocks):
    return Shuffler.seeded(shuffle, 0).order(size, lambda: blocks, 8, divisible=True)


@given(st.integers(1, 3000), st.integers(1, 200), st.integers(1, 60), st.integers(1, 5))
def test_pieces_of_blocks_make_a_permutation(size, buffer_rows, block_rows, lanes):
    order = order_of_pieces(size, tw.BlockShuffle(buffer_rows, lanes=lanes), block_rows)
    rows = order.rows(0, np.arange(size))
    assert np.array_equal(np.sort(rows), np.arange(size))
    assert np.array_equal(order.rows(0, np.arange(1, size, 7)), rows[1::7])


def test_the_order_of_pieces_is_pinned():
    order = order_of_pieces(10_000, tw.BlockShuffle(64, lanes=2), 100)
    assert order.rows(0, np.arange(8)).tolist() == [6476, 4953, 8998, 514, 7764, 4914, 6471, 555]
