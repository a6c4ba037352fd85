"""Windows lose nothing at boundaries, and respect gaps and groups."""

import datetime
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, every_kind, numbers, plain

TIMES = np.array([0, 3, 8, 10, 11, 20, 23])


def pairs(times, **options):
    ds = tw.dataset({"t": times, "x": np.arange(len(times))})
    return ds.windows(2, time="t", **options)[:]["x"].tolist()


def test_windows_cross_the_places_where_files_divide():
    ds = tw.dataset({"t": TIMES, "a": TIMES * 10, "file": TIMES // 10})
    spec = {0: ["t", "a"], 1: ["t"]}
    assert plain(ds.windows(spec, time="t", max_gap=4)[:]) == {
        0: {"t": [0, 8, 10, 20], "a": [0, 80, 100, 200]},
        1: {"t": [3, 10, 11, 23]},
    }
    assert ds.windows(spec, time="t", max_gap=4, by="file")[:][0]["t"].tolist() == [0, 10, 20]


def test_with_no_window_the_loader_ends_at_once():
    ds = tw.dataset({"t": np.arange(0, 100, 5)}).windows(2, time="t", max_gap=1)
    assert len(ds) == 0 and ds[:]["t"].shape == (0, 2)
    assert list(tw.Loader(ds, 4, shuffle=True).repeat()) == []


def test_offsets_fields_and_time_by_patterns():
    ds = tw.dataset({"stamp": np.arange(10) * 0.01, "id1": np.arange(10), "id2": np.arange(10)})
    options = {"time": re.compile("st.*"), "max_gap": 0.012}
    assert ds.windows({0: ["id1"]}, **options)[:][0]["id1"].tolist() == list(range(10))
    windows = ds.windows({-1: [re.compile("id.")], 0: ["id1"]}, **options)
    assert windows[0] == {-1: {"id1": 0, "id2": 0}, 0: {"id1": 1}}
    assert windows.schema[-1]["id2"] == tw.Field("int64")


def test_100_rows_in_pieces_of_7_give_91_windows_of_10():
    ds = tw.concat([numbers(min(7, 100 - first), first) for first in range(0, 100, 7)])
    assert ds.windows(10)[:]["x"].tolist() == [list(range(i, i + 10)) for i in range(91)]


def test_interleaved_sensors_lose_none():
    ds = tw.dataset({"sensor": ["b", "a"] * 50, "t": np.arange(100)[::-1] // 2})
    batch = ds.windows(10, time="t", max_gap=1, by="sensor")[:]
    assert batch["t"].tolist() == [list(range(i, i + 10)) for i in range(41)] * 2
    assert batch["sensor"].tolist() == [["a"] * 10] * 41 + [["b"] * 10] * 41


@pytest.mark.parametrize(
    "gap", [np.timedelta64(3, "s"), datetime.timedelta(seconds=3), pd.Timedelta("3s")]
)
def test_a_gap_in_time_is_inclusive(gap):
    assert pairs(TIMES.astype("datetime64[s]"), max_gap=gap) == [[0, 1], [2, 3], [3, 4], [5, 6]]


def test_a_gap_in_months_needs_times_in_months():
    month = np.timedelta64(3, "M")
    assert pairs(TIMES[:3].astype("datetime64[M]"), max_gap=month) == [[0, 1]]
    with pytest.raises(tw.SchemaError, match="vary in length"):
        pairs(TIMES.astype("datetime64[s]"), max_gap=month)


def test_ragged_rows_are_padded_to_the_largest_of_their_window():
    tiles = [np.full((1, 2), 1), np.full((2, 1), 2), None, None]
    ds = tw.dataset({"tile": tiles, "words": [["a"], ["b", "c"], [], ["d"]]}).windows(2)
    assert ds.schema["tile"] == tw.Field("int64", (2, None, None))
    assert plain(ds[:]) == {
        "tile": [[[[1, 1], [0, 0]], [[2, 0], [2, 0]]], [[[2], [2]], [[0], [0]]], [[], []]],
        "tile_shapes": [[[1, 2], [2, 1]], [[2, 1], [None] * 2], [[None] * 2] * 2],
        "words": [[["a", ""], ["b", "c"]], [["b", "c"], ["", ""]], [[""], ["d"]]],
        "words_shapes": [[[1], [2]], [[2], [0]], [[0], [1]]],
    }
    assert plain(ds.keep("words_shapes")[0]) == {"words_shapes": [[1], [2]]}
    with pytest.raises(tw.SchemaError, match="adds 'a_shapes'"):
        tw.dataset({"a": [[1], []], "a_shapes": [1, 0]}).windows(2)


def test_windows_longer_than_the_data_are_none():
    assert numbers(5).windows(2**40)[:]["x"].shape == (0, 2**40)


def test_gaps_do_not_overflow():
    assert pairs(np.array([-128, 126, 127], np.int8), max_gap=1000) == [[0, 1], [1, 2]]
    assert pairs(np.array([-(2**63), 2**63 - 2, 2**63 - 1]), max_gap=1) == [[1, 2]]


def test_a_row_without_a_time_is_in_no_window():
    assert pairs(np.array([0.0, np.nan, 1.0])) == pairs([0, None, 1]) == [[0, 2]]


def test_windows_over_ten_billion_rows_are_not_listed():
    ds = tw.dataset(Counting(10**10), "x").windows(3, stride=2)
    assert ds[-1]["x"].tolist() == [10**10 - 4, 10**10 - 3, 10**10 - 2]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (0, {}, "length of the windows is 0"),
        ({}, {}, "no offset"),
        ({"a": "x"}, {}, "An offset is 'a'"),
        ({0: ["y"]}, {}, "no field is named 'y'"),
        ({0: "x"}, {"max_gap": 1}, "name it with time="),
        ({0: "x"}, {"time": "x", "max_gap": -1}, "not negative"),
        ({0: "x"}, {"time": "text", "max_gap": 1}, "a numeric time"),
        ({0: "x"}, {"time": re.compile("t.*")}, "needs one field"),
        ({0: "x"}, {"by": "grid"}, "one value in each row"),
        ({0: "x"}, {"stride": 0}, "stride is 0"),
    ],
)
def test_a_mistake_is_refused_at_definition(spec, options, message):
    with pytest.raises(tw.SchemaError, match=message):
        tw.dataset(every_kind(5)).windows(spec, **options)


def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "windows.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "across files: [(0, 3), (8, 10), (10, 11), (20, 23)]",
        "within files: [(0, 3), (10, 11), (20, 23)]",
        "too far apart: 0 windows, 0 batches",
        "windows of one: 100 of 100 rows",
        "offsets: [-1, 0], fields: ['sensor_a', 'sensor_b']",
        "with a time axis: (32, 10)",
    ], done.stderr
