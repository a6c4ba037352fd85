"""Saved loader states name a view by its selections, so equal ones must always read alike."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

import tensorwell as tw
from tests.release.conftest import unpacked


@pytest.fixture
def rows(db):
    db.create_dimension("rows")
    db.create_tensor("x", dims=("rows",), data=np.arange(4, dtype=np.float32))
    db.create_tensor("time", dims=("rows",), data=np.arange(4).astype("datetime64[s]"))
    db.create_tensor("name", dims=("rows",), data=list("abcd"))
    return db


def identity(view):
    (text,) = tw.Loader(tw.dataset(view), 1).state_dict()["recipe"]
    return text


def test_the_spelling_of_a_selection_does_not_matter(rows):
    x, time, name = rows["x"], rows["time"], rows["name"]
    moment = datetime(1970, 1, 1, 0, 0, 2)
    alike = [
        [x > 2e6, x > np.float32(2e6), x > np.float64(2e6)],
        [x > 1, x > np.uint8(1), x > np.True_],
        [x.isin([1, 2]), x.isin(np.array([2.0, 1.0]))],
        [time < moment, time < pd.Timestamp(moment), time < np.datetime64(2000, "ms")],
        [name == "a", name == np.str_("a")],
        [[1, 2], np.array([1, 2], np.int32), [False, True, True, False]],
        [slice(1, 3), slice(np.int8(1), np.int64(3))],
    ]
    found = [{identity(rows.select(rows=selector)) for selector in group} for group in alike]
    assert list(map(len, found)) == [1] * len(alike) and len(set.union(*found)) == len(alike)


def test_a_fingerprint_never_changes(tmp_path):
    """A fingerprint holds its tensors' random ids, so they come from the frozen database."""
    db = tw.open(unpacked(tmp_path) / "frozen.tw")
    numbers, text = db["dtypes"], db["text"]
    first = numbers["float32"] == np.float32(0.1)
    selectors = [
        ~first | first,
        numbers["int64"] == 3,
        numbers["complex128"] == 1j,
        numbers["datetime64[s]"] == np.datetime64(5, "s"),
        numbers["int64"].isin(np.arange(2)),
        slice(1, None, 2),
    ]
    with np.printoptions(legacy="1.13"):
        for selector in selectors:
            numbers = numbers.select(rows=selector)
        text = text.select(text["string"] == "é", text["bytes"] == b"a", text["nullable"].is_null())
        found = [identity(view).rpartition("/")[2] for view in (numbers, text)]
    assert found == ["58d3bb9cdf63d4a5", "29d5e8300359adc9"]


def test_a_filter_shows_its_text_and_nothing_else(rows):
    condition = (rows["x"] < 5) & ~rows["name"].is_null()
    assert repr(condition) == "<Filter: (Tensor 'x' < 5) & (~(Tensor 'name' is_null))>"
    assert all(name.startswith("_") for name in dir(condition))
