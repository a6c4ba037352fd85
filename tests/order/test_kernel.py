"""The kernel's interleaving and its twin agree with counting by hand."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorwell._kernel import _native, twin
from tensorwell._order.interleave import Pattern

KERNELS = pytest.mark.parametrize("kernel", [_native, twin])


def ints(*values):
    return np.array(values, dtype=np.int64)


def interleaved(kernel, tables, phase, places):
    sources, offsets = np.empty_like(places), np.empty_like(places)
    kernel.interleave(*tables, phase, 2, places, sources, offsets)
    return sources.tolist(), offsets.tolist()


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(0, 2**64 - 1))
def test_an_offset_counts_the_sources_earlier_places(counts, phase):
    tables, places = Pattern(counts).tables, np.arange(5 * sum(counts))
    sources, offsets = interleaved(_native, tables, phase, places)
    assert offsets == [sources[:place].count(source) for place, source in enumerate(sources)]
    assert Counter(sources[: sum(counts)]) == dict(enumerate(counts))
    for some in (places, places + 2**40):
        assert interleaved(twin, tables, phase, some) == interleaved(_native, tables, phase, some)


@KERNELS
@given(labels=st.lists(st.integers(0, 4)))
def test_partition_is_a_stable_sort(kernel, labels):
    values = np.arange(len(labels)) * 10
    places, grouped, stops = np.empty_like(values), np.empty_like(values), np.empty(5, np.int64)
    kernel.partition(ints(*labels), values, places, grouped, stops)
    assert places.tolist() == sorted(range(len(labels)), key=labels.__getitem__)
    assert grouped.tolist() == (places * 10).tolist()
    assert stops.tolist() == [sum(label <= n for label in labels) for n in range(5)]


@KERNELS
def test_bad_tables_and_labels_are_refused(kernel):
    for label in (-1, 1):
        with pytest.raises(IndexError):
            kernel.partition(ints(label), ints(0), ints(0), ints(0), ints(0))
    with pytest.raises(ValueError, match="lengths"):
        kernel.partition(ints(0), ints(), ints(0), ints(0), ints(0))
    for owner, edges in [(1, ints(0, 1)), (-1, ints(0, 1)), (0, ints(0, 2)), (0, ints(0, 0))]:
        with pytest.raises(IndexError):
            interleaved(kernel, (ints(owner), ints(0), ints(0), edges), 0, ints(0))
    with pytest.raises(ValueError, match="lengths"):
        interleaved(kernel, (ints(), ints(), ints(), ints(0)), 0, ints(0))
