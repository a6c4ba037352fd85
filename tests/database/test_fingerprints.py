"""Saved loader states name a view by its selections, so equal ones must always read alike."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from tensorwell._db.query.operand import Operand
from tensorwell._db.query.views import fingerprint_of
from tensorwell._model.filters import Condition, Filter


@pytest.fixture
def rows(db):
    db.create_dimension("rows")
    db.create_tensor("x", dims=("rows",), data=np.arange(4, dtype=np.float32))
    db.create_tensor("time", dims=("rows",), data=np.arange(4).astype("datetime64[s]"))
    db.create_tensor("name", dims=("rows",), data=list("abcd"))
    return db


def identity(db, selector):
    return db.select(rows=selector).__tensorwell_source__().identity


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
    found = [{identity(rows, selector) for selector in group} for group in alike]
    assert list(map(len, found)) == [1] * len(alike) and len(set.union(*found)) == len(alike)


def test_a_fingerprint_never_changes():
    tensor = Operand("database", "uid", "label")
    constants = [np.float32(0.1), 3, 1j, np.datetime64(5, "s"), "é", b"a", np.arange(2), None]
    first, *rest = (Filter(Condition(tensor, "==", constant)) for constant in constants)
    selectors = [~first | first, *rest, slice(1, None, 2)]
    with np.printoptions(legacy="1.13"):
        assert fingerprint_of(selectors) == "e0d7a94a226edc9e"


def test_a_filter_shows_its_text_and_nothing_else(rows):
    condition = (rows["x"] < 5) & ~rows["name"].is_null()
    assert repr(condition) == "<Filter: (Tensor 'x' < 5) & (~(Tensor 'name' is_null))>"
    assert all(name.startswith("_") for name in dir(condition))
