"""A source that meets tensors whose types came from an earlier one."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import tensorwell as tw


@pytest.fixture
def add(db, tmp_path):
    def add(text, name="table.csv", **options):
        (tmp_path / name).write_text(text)
        return db.ingest(tmp_path / name, **options)

    return add


def test_cells_stay_text_where_the_tensor_is(db, add):
    add("zip,size,day\n01234,large,soon\n")
    add("zip,size,day\n90210,1.50,2024-01-31\n")
    assert db["zip"][:].tolist() == ["01234", "90210"]
    assert db["size"][:].tolist() == ["large", "1.50"]
    assert db["day"][:].tolist() == ["soon", "2024-01-31"]


def test_json_numbers_do_not_become_text(db, add):
    add('{"x": "a"}\n', "a.jsonl")
    add('{"x": "2024-01-31"}\n', "a.jsonl")
    with pytest.raises(tw.SchemaError, match="string"):
        add('{"x": 5}\n', "a.jsonl")
    assert db["x"][:].tolist() == ["a", "2024-01-31"]


@pytest.mark.parametrize(
    ("later", "dtype", "values"),
    [
        ("id,p\n2,\n", "int64", [7, None]),
        ("id,p\n2,1.5\n", "float64", [7, 1.5]),
        ("id\n2\n", "int64", [7, None]),
    ],
)
def test_widen_is_offered_and_keeps_all_else(db, add, later, dtype, values):
    add("id,p\n1,7\n")
    db["p"].attrs["unit"] = "kg"
    db.create_index("p")
    before = db.version
    with pytest.raises(tw.SchemaError, match="widen=True"):
        add(later)
    add(later, widen=True)
    assert db.version == before + 1
    assert db["p"][:].tolist() == values and db["p"].dtype == dtype
    assert db["p"].indexed and db["p"].attrs["unit"] == "kg"
    assert set(db.tensors) == {"id", "p"} and not db["id"].nullable
    assert db.select(db["p"] == 7)["id"][:].tolist() == [1]
    assert not db.at(before)["p"].nullable


@pytest.mark.parametrize(("first", "nulls"), [("id,p\n1,\n", [None]), ("id,p\n", [])])
def test_widen_types_a_column_that_had_no_values(db, add, first, nulls):
    add(first)
    add("id,p\n2,1.5\n", widen=True)
    assert db["p"][:].tolist() == [*nulls, 1.5]


def test_widen_makes_lists_ragged(db, add):
    add('{"t": [1, 2], "w": ["a"]}\n{"t": null, "w": ["b"]}\n', "a.jsonl")
    add('{"t": [3.5], "w": []}\n', "a.jsonl", widen=True)
    assert db["t"][:].tolist() == [[1, 2], None, [3.5]]
    assert db["w"][:].tolist() == [["a"], ["b"], []]


def test_widen_times_and_sparse_matrices_after_a_delete(db):
    days = np.array(["2024-01-30", "2024-01-31"], "M8[D]")
    db.ingest({"t": days, "x": sparse.csr_array(np.eye(2, dtype="i4"))})
    db.delete("rows", [0])
    later = {"t": np.array(["2024-02-01T10:30"], "M8[s]"), "x": sparse.csr_array([[0.5, 0]])}
    db.ingest(later, widen=True)
    assert db["t"][:].astype(str).tolist() == ["2024-01-31T00:00:00", "2024-02-01T10:30:00"]
    assert db["x"][:].toarray().tolist() == [[0, 1], [0.5, 0]]


def test_widen_never_rounds_a_stored_integer(db):
    db.ingest({"id": np.array([2**53 + 1])})
    with pytest.raises(tw.SchemaError, match="'id'"):
        db.ingest({"id": np.array([0.5])}, widen=True)
    assert db["id"][:].tolist() == [2**53 + 1]


def test_a_failed_ingest_widens_nothing(db):
    db.ingest(pa.table({"p": [1], "q": [1]}))
    with pytest.raises(tw.SchemaError, match="'q'") as refusal:
        db.ingest(pa.table({"p": [0.5], "q": ["x"]}), widen=True)
    assert "widen" not in str(refusal.value) and db["p"].dtype == "int64"
