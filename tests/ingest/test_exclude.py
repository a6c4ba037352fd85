import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw


def test_a_refused_column_can_be_left_out(db, tmp_path):
    tags = pa.array(pd.period_range("2020", periods=1, freq="Q"))
    pq.write_table(pa.table({"a": [1], "tags": tags, "b": [2]}), tmp_path / "t.parquet")
    with pytest.raises(tw.FormatError, match=r"exclude=\['tags'\]"):
        db.ingest(tmp_path / "t.parquet")
    db.ingest(tmp_path / "t.parquet", exclude=["tags"])
    assert list(db.tensors) == ["a", "b"]


def test_an_ambiguous_column_can_be_left_out(db, tmp_path):
    (tmp_path / "t.csv").write_text("day,n\n01/02/2024,1\n")
    db.ingest(tmp_path / "t.csv", exclude="day")
    assert list(db.tensors) == ["n"]


def test_a_bare_name_counts_in_every_split(db, tmp_path):
    np.savez(tmp_path / "m.npz", x_train=[1, 2], y_train=[3, 4], x_test=[5], y_test=[6])
    db.ingest(tmp_path / "m.npz", exclude="y")
    assert list(db["train"].tensors) == list(db["test"].tensors) == ["x"]


def test_tables_and_exports(db, tmp_path):
    db.ingest({"a": [1], "b": [2], "tmp1": [3]}, exclude=re.compile("tmp.*"))
    tw.export(db, tmp_path / "o.parquet", exclude="a")
    assert pq.read_table(tmp_path / "o.parquet").to_pydict() == {"b": [2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "c"}, "exclude: no field is named 'c'"),
        ({"exclude": ["a", "c"]}, "exclude: no field is named 'c'"),
        ({"exclude": ["a", "b"]}, "Every field"),
        ({"exclude": "a", "fields": "b"}, "give one of them"),
    ],
)
def test_mistakes(db, tmp_path, options, message):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(tw.TensorwellError, match=message):
        db.ingest(tmp_path / "t.csv", **options)
    assert not db.tensors
