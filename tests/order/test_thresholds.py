"""Sizes that look like tuning, but decide which order a seed gives.

Each case rests on one of them. Saved states rely on these results, so they are never updated.
"""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, numbers

ROWS = 10**7


def order_of(dataset, shuffle=None):
    """A state's digest of places from all over the first epoch. It reads no row."""
    return tw.Loader(dataset, 1, shuffle=shuffle or tw.BlockShuffle()).state_dict()["order"]


@pytest.mark.parametrize(
    ("length", "order"), [(1023, "5d4d354f9c5b6680"), (1024, "8ad1b699bacd627d")]
)
def test_where_the_exact_shuffle_changes_its_method(length, order):
    assert order_of(numbers(length), True) == order


@pytest.mark.parametrize(
    ("width", "block_rows", "order"),
    [
        pytest.param(92, None, "31fd0187601123bf", id="bytes in a block"),
        pytest.param(None, None, "da6a769de79b6f2b", id="bytes guessed for a ragged row"),
        pytest.param(992, 10_000, "3f97dcf4b4a27b13", id="bytes in a buffer"),
        pytest.param(992, 100_000, "99a09fca2f073849", id="fewest blocks in a buffer"),
    ],
)
def test_the_defaults_of_a_block_shuffle(width, block_rows, order):
    source = Counting(ROWS, width)
    source.blocks = lambda: block_rows
    assert order_of(tw.dataset(source)) == order


@pytest.mark.parametrize(
    ("length", "tensors", "order"),
    [
        pytest.param(10_000, [("uint8", (100,), "none")], "c53d60065d0e9655", id="smallest"),
        pytest.param(10**6, [("uint8", (100,), "none")], "bdf2fdfca38b3893", id="fewest"),
        pytest.param(ROWS, [("uint8", (100,), "none")], "8d4b4aff54cf9915", id="one request"),
        pytest.param(ROWS, [("uint8", (100,), "none")] * 3, "9aa8112f5d4aeedc", id="largest"),
        pytest.param(ROWS, [("string", (), "none")], "a565249d68cb8924", id="text"),
        pytest.param(ROWS, [("uint8", (None, None), "png")], "b8f5cb1442324aa4", id="images"),
    ],
)
def test_the_blocks_of_a_database(db, length, tensors, order):
    db.create_dimension("rows", size=length)
    for number, (dtype, shape, codec) in enumerate(tensors):
        db.create_tensor(f"x{number}", dtype, ("rows", *shape), codec=codec)
    assert order_of(tw.dataset(db)) == order


@pytest.mark.parametrize(
    ("chunks", "order"),
    [
        pytest.param((1, 100), "ef626b41f45d58f8", id="smallest"),
        pytest.param((10**6, 1), "50f923a09fe6eb06", id="largest"),
    ],
)
def test_the_blocks_of_a_chunked_array(tmp_path, chunks, order):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (ROWS, 100), "uint8", chunks=chunks)
    assert order_of(tw.dataset(tmp_path / "a.h5")) == order


@pytest.mark.parametrize(
    ("name", "line", "order"),
    [("a.csv", "{}\n", "20cd43410d928a46"), ("a.jsonl", '{{"x": "{}"}}\n', "221e1e570199fd2e")],
)
def test_the_blocks_of_a_text_file(tmp_path, name, line, order):
    (tmp_path / name).write_text(line.format("x") + line.format("y" * 999) * 7000)
    assert order_of(tw.dataset(tmp_path / name)) == order


def test_the_blocks_of_a_large_row_group(tmp_path):
    cells = pa.FixedSizeListArray.from_arrays(np.zeros(5 * 10**6), 1000)
    pq.write_table(pa.table({"x": cells}), tmp_path / "a.parquet", use_dictionary=False)
    assert order_of(tw.dataset(tmp_path / "a.parquet")) == "2eb510a75185a202"


@pytest.mark.parametrize(
    ("weights", "order"),
    [
        pytest.param([30_001, 35_535], "bac22d274fefd0c7", id="longest exact period"),
        pytest.param([30_001, 35_536], "8e5f9d95b066014c", id="rounded"),
        pytest.param([np.pi, 3e-3], "01b6f4d8bee24820", id="fewest slots"),
        pytest.param([np.pi, 1e-4], "27dfd587ad387e1e", id="longest period"),
    ],
)
def test_the_period_of_a_mix(weights, order):
    assert order_of(tw.mix([tw.dataset(Counting(10**12))] * 2, weights), True) == order


def test_how_many_fields_a_state_names():
    state = tw.Loader(tw.dataset({f"x{n}": [n] for n in range(14)}), 1).state_dict()
    assert state["fields"][-1] == "2 more (b47ff03336d7807d)"
