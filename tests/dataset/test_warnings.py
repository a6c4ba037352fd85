"""The process's warning filters are the program's own, even for the length of a call."""

import sys
import warnings

import numpy as np
import pytest

import tensorwell as tw


@pytest.fixture
def db(tmp_path):
    db = tw.open(tmp_path / "rows.tw", mode="a")
    db.ingest({"time": np.array(["2024-01-01T10:30"], "datetime64[s]"), "blob": [b"a\0"]})
    return db


def test_times_and_zarr_leave_the_filters_alone(db, tmp_path):
    import zarr  # noqa: F401  # Its import adds filters.

    swappers = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code is warnings.catch_warnings.__enter__.__code__:
            swappers.append(frame.f_back.f_globals["__name__"])

    with warnings.catch_warnings(action="error"):
        sys.setprofile(watch)
        try:
            assert len(tw.dataset(db).filter(db["time"].isin(["2024-01-01 10:30"]))) == 1
            tw.export(db, tmp_path / "rows.zarr")
            assert tw.dataset(tmp_path / "rows.zarr")[0]["blob"] == b"a\0"
        finally:
            sys.setprofile(None)
    assert not [name for name in swappers if name.startswith("tensorwell")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ending", ["Z", "+01", ":30-05:00", ":30:00.5 +0100"])
def test_a_zone_is_refused_whatever_the_filters(db, ending):
    with pytest.raises(tw.SchemaError, match="has a time zone"):
        db["time"][0] = f"2024-01-01T10{ending}"
