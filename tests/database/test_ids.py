"""Sets of ids behave as Python's sets do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorwell._layout.grid.ids import IdSet

sets = st.sets(st.integers(0, 30))
bounds = st.integers(0, 33)


def ids(members):
    return IdSet.of(np.array(list(members), dtype=np.int64))


@given(sets, sets, bounds, bounds)
def test_algebra(a, b, start, stop):
    assert ids(a) & ids(b) == ids(a & b)
    assert ids(a) - ids(b) == ids(a - b)
    assert IdSet.union([ids(a), ids(b)]) == ids(a | b)
    assert ids(a).between(start, stop) == ids(a & set(range(start, stop)))
    assert ids(a).slice(start, stop) == ids(sorted(a)[start:stop])
    assert IdSet.from_text(ids(a).text) == ids(a)


@given(sets)
def test_ranks(members):
    everything, ordered = np.arange(33), sorted(members)
    assert len(ids(members)) == len(members)
    assert ids(members).to_array().tolist() == ordered
    assert ids(members).take(np.arange(len(members))).tolist() == ordered
    assert ids(members).holds(everything).tolist() == [n in members for n in range(33)]
    below = [sum(member < n for member in members) for n in range(33)]
    assert ids(members).ranks(everything).tolist() == below
    assert [ids(members).rank(n) for n in range(33)] == below
