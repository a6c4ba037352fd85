"""A filter's rows take little memory, however they are spread."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tensorwell._model.rowset import RowSet
from tests.dataset.rows import Counting

runs = st.tuples(st.sampled_from([1, 2, 8, 9, 300, 2**16, 2**32, 2**40]), st.integers(1, 70))


@given(st.lists(runs, max_size=6))
def test_it_gives_back_its_positions(spread):
    gaps = np.array([gap for gap, count in spread for _ in range(count)], dtype=np.int64)
    positions, ranks = gaps.cumsum() - 1, np.arange(len(gaps))[::-1]
    rows = RowSet(positions, int(gaps.sum()))
    for each in (rows, pickle.loads(pickle.dumps(rows))):
        assert each.positions().tolist() == positions.tolist()
        assert each.take(ranks).tolist() == positions[ranks].tolist()


@pytest.mark.parametrize("keeps", [lambda x: x % 2 == 0, lambda x: x // 100_000 % 2 == 0])
def test_half_of_the_rows_take_under_two_bytes_each(keeps):
    ds = tw.dataset(Counting(10**6), "x").filter(lambda batch: keeps(batch["x"]))
    pickled = pickle.dumps(ds._node._rows)
    tracemalloc.start()
    try:
        rows = pickle.loads(pickled)
        assert len(pickled) < 130_000 and tracemalloc.get_traced_memory()[0] < 2 * len(rows)
    finally:
        tracemalloc.stop()
