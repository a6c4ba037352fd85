"""The C kernel and its twin give the same results, and refuse the same bad input."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tensorwell._kernel import _native, twin
from tensorwell._order.interleave import Pattern

both = pytest.mark.parametrize("kernel", [_native, twin], ids=["native", "numpy"])
SHIFT = 4
wild = st.one_of(st.integers(-3, 70), st.sampled_from([2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]))


def ints(*values):
    return np.array(values, dtype=np.int64)


def table_of(kernel, buffers, damage=None):
    table = kernel.Table(len(buffers) + 1)
    for part, data in enumerate(buffers):
        sums = kernel.checksums(data, 1 << SHIFT, part)
        # A buffer of its own, so that the sanitizer sees a read past its end.
        stored = np.frombuffer(data, np.uint8).copy()
        if damage and damage[0] == part:
            stored[damage[1]] ^= 1
        table.attach(part, stored, sums, np.zeros(len(sums) // 8, np.uint8), SHIFT, part)
    return table


@both
@given(st.binary(max_size=300), st.integers(1, 100), st.integers(0, 2**64 - 1))
def test_checksums_are_xxh64(kernel, data, block, seed):
    expected = [
        xxhash.xxh64_intdigest(data[start : start + block], (seed + index) % 2**64)
        for index, start in enumerate(range(0, len(data), block))
    ]
    assert np.frombuffer(kernel.checksums(data, block, seed), "<u8").tolist() == expected


@both
@given(st.lists(st.binary(max_size=70)))
def test_ranges_hash_as_xxh64(kernel, cells):
    out = np.empty(len(cells), np.int64)
    kernel.hash_ranges(b"".join(cells), ints(0, *map(len, cells)).cumsum(), out)
    assert out.view(np.uint64).tolist() == list(map(xxhash.xxh64_intdigest, cells))


@both
@pytest.mark.parametrize("offsets", [(0, 4), (-1, 2), (2, 1), (0, 1, 2)])
def test_hashing_outside_the_buffer_is_refused(kernel, offsets):
    with pytest.raises(IndexError):
        kernel.hash_ranges(b"abc", ints(*offsets), ints(0))


@both
@given(st.sets(st.integers(0, 2**40), min_size=1), st.lists(st.integers(0, 2**41), max_size=40))
@pytest.mark.parametrize("repeats", [1, 70])
def test_locate_finds_the_last_run_that_starts_before(kernel, repeats, starts, keys):
    starts = ints(*sorted(starts))
    keys = np.tile(ints(*keys, *starts, *(starts - 1)), repeats)
    shifts, labels = starts * 3 - 7, np.arange(len(starts)) - 1
    shifted, labelled = np.empty((2, len(keys)), np.int64)
    negative = kernel.locate(starts, shifts, labels, keys, shifted, labelled)
    runs = [max([i for i, start in enumerate(starts) if start <= key], default=0) for key in keys]
    assert shifted.tolist() == (keys + shifts[runs]).tolist()
    assert labelled.tolist() == labels[runs].tolist()
    assert negative == runs.count(0)


@given(
    st.one_of(st.integers(1, 3000), st.sampled_from([65_535, 65_536, 65_537, 2**32 + 1, 2**62])),
    st.binary(min_size=24, max_size=24),
)
def test_both_permute_alike(size, key):
    native = np.arange(max(size - 70_000, 0), size)
    numpy = native.copy()
    _native.permute(native, size, key)
    twin.permute(numpy, size, key)
    assert np.array_equal(native, numpy)
    assert len(np.unique(native)) == len(native) and 0 <= native.min() <= native.max() < size


@both
@pytest.mark.parametrize("value", [-1, 10])
def test_a_position_outside_the_permutation_is_refused(kernel, value):
    with pytest.raises(IndexError):
        kernel.permute(ints(value), 10, bytes(24))


@both
@given(st.data(), st.sampled_from([1, 3, 4, 8]), st.booleans(), st.booleans())
def test_copy_gives_the_ranges(kernel, data, unit, with_lengths, with_targets):
    buffers = data.draw(st.lists(st.binary(min_size=24, max_size=120), min_size=1, max_size=4))
    ranges = []
    for part in data.draw(st.lists(st.integers(-1, len(buffers)), max_size=30)):
        room = len(buffers[part % len(buffers)]) // unit
        length = data.draw(st.integers(0, room)) if with_lengths else 1
        ranges.append((part, data.draw(st.integers(0, room - length)), length))
    pieces = [
        buffers[p][s * unit : (s + n) * unit] if 0 <= p < len(buffers) else b"." * n * unit
        for p, s, n in ranges
    ]
    parts, starts, lengths = ints(*ranges).reshape(-1, 3).T.copy()
    targets = lengths.sum() - lengths.cumsum() if with_targets else None
    out = np.full(lengths.sum() * unit, ord("."), np.uint8)
    table = table_of(kernel, buffers)
    table.advise(parts, starts, lengths, unit)
    skipped = table.copy(parts, starts, lengths if with_lengths else None, unit, out, targets)
    assert out.tobytes() == b"".join(pieces[::-1] if with_targets else pieces)
    assert skipped == np.count_nonzero((parts == len(buffers)) & (lengths > 0))


@both
@pytest.mark.parametrize("width", [63, 64, 65, 127, 128, 129, 784, 4095, 4096, 4097])
def test_rows_are_copied_whole_and_no_further_at_any_width(kernel, width):
    rng = np.random.default_rng(width)
    rows, wanted = rng.integers(256, size=(40, width), dtype=np.uint8), rng.permutation(40)
    out = np.zeros((80, width), np.uint8)
    table = table_of(kernel, [rows.tobytes()])
    assert table.copy(np.zeros_like(wanted), wanted, None, width, out, 2 * np.arange(40) + 1) == 0
    assert np.array_equal(out[1::2], rows[wanted]) and not out[::2].any()


@pytest.mark.parametrize("offset", [0, 1, 4, 12])
@pytest.mark.parametrize("unit", [1, 4, 260])
@pytest.mark.parametrize("apart", [0, 1])
def test_results_too_large_for_the_cache_are_exact_at_any_alignment(offset, unit, apart):
    rng = np.random.default_rng(unit)
    data = rng.integers(256, size=1 << 16, dtype=np.uint8)
    lengths, starts = rng.integers(1600 // unit, size=(2, 8000))
    targets = (lengths + apart).cumsum() - lengths
    found = []
    for kernel in (_native, twin):
        found.append(np.zeros(offset + (targets[-1] + lengths[-1]) * unit, np.uint8))
        ranges = np.zeros_like(starts), starts, lengths, unit
        assert table_of(kernel, [data.tobytes()]).copy(*ranges, found[-1][offset:], targets) == 0
    assert len(found[0]) > 4 << 20 and np.array_equal(*found)


@given(st.integers(-1, 2), wild, wild, wild, st.sampled_from([1, 8, 2**40]))
def test_both_check_their_bounds_alike(part, start, length, target, unit):
    def outcome(kernel):
        table, out = table_of(kernel, [bytes(range(64))]), np.zeros(64, np.uint8)
        table.advise(ints(part), ints(start), ints(length), unit)
        try:
            left = table.copy(ints(part), ints(start), ints(length), unit, out, ints(target))
        except IndexError:
            return "refused"
        return left, out.tobytes()

    assert outcome(_native) == outcome(twin)


@both
@pytest.mark.parametrize("out", [np.zeros(48, np.uint8), None], ids=["copy", "check"])
def test_only_a_range_that_touches_a_damaged_block_fails(kernel, out):
    table = table_of(kernel, [bytes(64), bytes(64)], damage=(1, 33))
    assert table.copy(ints(0, 1, 1), ints(2, 1, 3), None, 16, out) == 0
    for _ in range(2):
        assert table.copy(ints(0, 1, 1), ints(32, 0, 30), ints(8, 8, 3), 1, out) == -3


@both
def test_mismatched_arguments_are_refused(kernel):
    table = kernel.Table(1)
    for arguments in [(1, b"x"), (-1, b"x"), (0, bytes(40), bytes(8), bytearray(1), SHIFT, 0)]:
        with pytest.raises(ValueError):
            table.attach(*arguments)
    with pytest.raises(ValueError):
        table.copy(ints(0, 0), ints(0), None, 1, bytearray(2))
    with pytest.raises(ValueError):
        kernel.locate(ints(), ints(), ints(), ints(1), ints(1), ints(1))


def test_the_native_kernel_refuses_arrays_of_another_type():
    with pytest.raises(TypeError):
        _native.Table(1).copy(np.zeros(2, np.int32), ints(0), None, 1, bytearray(1))


@both
def test_offsets_past_four_gigabytes(kernel, tmp_path):
    path = tmp_path / "holes"
    with path.open("wb") as file:
        file.seek(2**32 + 5)
        file.write(b"far")
    table, out = kernel.Table(1), bytearray(3)
    table.attach(0, np.memmap(path, mode="r"))
    table.copy(ints(0), ints(2**32 + 5), ints(3), 1, out)
    assert out == b"far"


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


@both
@given(labels=st.lists(st.integers(0, 4)))
def test_partition_is_a_stable_sort(kernel, labels):
    values = np.arange(len(labels)) * 10
    places, grouped, stops = np.empty_like(values), np.empty_like(values), np.empty(5, np.int64)
    kernel.partition(ints(*labels), values, places, grouped, stops)
    assert places.tolist() == sorted(range(len(labels)), key=labels.__getitem__)
    assert grouped.tolist() == (places * 10).tolist()
    assert stops.tolist() == [sum(label <= n for label in labels) for n in range(5)]


@both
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


@given(st.data(), st.integers(1, 4), st.integers(0, 2**64 - 1))
def test_both_check_interleaving_tables_alike(data, period, phase):
    def some(values, least, most):
        return ints(*data.draw(st.lists(values, min_size=least, max_size=most)))

    near = st.integers(-1, period + 1) | wild
    owners, ranks = some(near, period, period), some(wild, period, period)
    tables = owners, ranks, np.sort(some(wild, period, period)), some(near, 0, 4)
    places = some(st.integers(0, 2**63 - 1), 0, 8)

    def outcome(kernel):
        try:
            return interleaved(kernel, tables, phase, places)
        except IndexError:
            return "refused"

    assert outcome(_native) == outcome(twin)


@both
@pytest.mark.parametrize("short", [0, 1, 2, 4, 5, 6])
def test_interleaving_arrays_of_unequal_lengths_is_refused(kernel, short):
    arrays = [*Pattern([2, 1]).tables, ints(0, 1), ints(0, 0), ints(0, 0)]
    arrays[short] = arrays[short][1:].copy()
    with pytest.raises(ValueError, match="lengths"):
        kernel.interleave(*arrays[:4], 0, 0, *arrays[4:])


@pytest.mark.parametrize("place", range(5))
def test_the_native_kernel_partitions_only_contiguous_int64(place):
    for unfit in (np.zeros(2, np.int32), np.zeros(4, np.int64)[::2], None):
        arrays = list(np.zeros((5, 2), np.int64))
        arrays[place] = unfit
        with pytest.raises((TypeError, ValueError)):
            _native.partition(*arrays)


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.permutations([0, 0, 1, 2, 3]))
def test_partitioning_arrays_that_overlap_stays_inside_them(labels, which):
    arrays = [ints(*labels) for _ in range(4)]
    with suppress(IndexError):
        _native.partition(*(arrays[number] for number in which))
    assert all(0 <= array.min() <= array.max() <= 8 for array in arrays)


def cycled(kernel, values, groups, edges, key=bytes(range(24))):
    values = np.array(values, np.int64)
    kernel.cycle(values, np.array(groups, np.int64), np.array(edges, np.int64), key)
    return values


@both
@pytest.mark.parametrize("size", [1, 2, 3, 5, 64, 257, 1000])
def test_each_cycle_of_a_group_is_another_permutation(kernel, size):
    values = np.arange(9 * size)
    passes = cycled(kernel, values, np.ones_like(values), [0, 4, 4 + size]).reshape(9, size)
    assert (np.sort(passes) == np.arange(4, 4 + size)).all()
    assert len(set(map(tuple, passes))) >= min(size, 9) // 2 + 1


@given(st.data(), st.binary(min_size=24, max_size=24), st.sampled_from([0, 1, 255, 256, 600]))
def test_both_cycle_alike(data, key, count):
    sizes = st.integers(1, 70) | st.sampled_from([2**31, 2**32 + 1, 2**59])
    edges = ints(0, *data.draw(st.lists(sizes, min_size=1, max_size=6))).cumsum()
    rng = np.random.default_rng(count)
    values = rng.integers(0, 2**63, count) >> rng.integers(0, 63, count)
    groups = rng.integers(0, len(edges) - 1, count)
    native, numpy = (cycled(kernel, values, groups, edges, key) for kernel in (_native, twin))
    assert np.array_equal(native, numpy)
    assert ((edges[groups] <= native) & (native < edges[groups + 1])).all()


@given(st.lists(st.tuples(wild, st.integers(-1, 3)), max_size=3), st.lists(wild, max_size=4))
def test_both_check_cycles_alike(pairs, edges):
    def outcome(kernel):
        try:
            return cycled(kernel, *ints(*pairs).reshape(-1, 2).T, edges).tolist()
        except IndexError:
            return "refused"

    assert outcome(_native) == outcome(twin)


@both
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (([-1], [0], [0, 3]), IndexError),
        (([0], [1], [0, 3]), IndexError),
        (([0], [0], [3, 3]), IndexError),
        (([0], [0], [0, 2**62 + 1]), IndexError),
        (([0, 1], [0], [0, 3]), ValueError),
        (([0], [0], [0, 3], b"short"), ValueError),
    ],
)
def test_a_bad_cycle_is_refused(kernel, arguments, error):
    with pytest.raises(error):
        cycled(kernel, *arguments)


@both
@given(st.lists(st.integers(1, 12), max_size=60), st.sampled_from([1, (2**31 - 1) // 12]))
def test_each_size_goes_to_the_first_of_the_fullest_bins_with_room(kernel, sizes, scale):
    used, expected = [], []
    for size in sizes:
        able = [number for number, total in enumerate(used) if total + size <= 12]
        expected.append(max(able, key=used.__getitem__, default=len(used)))
        used += [] if able else [0]
        used[expected[-1]] += size
    kernel.best_fit(ints(*sizes) * scale, 12 * scale, bins := np.empty(len(sizes), np.int64))
    assert bins.tolist() == expected


@both
@pytest.mark.parametrize(
    ("size", "capacity", "bins", "error"),
    [
        (0, 4, 1, IndexError),
        (5, 4, 1, IndexError),
        (-(2**63), 4, 1, IndexError),
        (1, 0, 1, ValueError),
        (1, 2**31, 1, ValueError),
        (1, 4, 0, ValueError),
    ],
)
def test_a_bad_fit_is_refused(kernel, size, capacity, bins, error):
    with pytest.raises(error):
        kernel.best_fit(ints(size), capacity, np.empty(bins, np.int64))
