"""Cases of the value rules that once went wrong, each with its right value."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import tensorwell as tw

NUMBERS = tw.dataset({"n": np.arange(8)})


def test_a_null_among_sparse_rows_is_refused():
    ds = NUMBERS.map_rows(lambda r: {"s": None if r["n"] == 5 else scipy.sparse.csr_array([[1.0]])})
    with pytest.raises(tw.SchemaError, match="sparse row is null"):
        ds[:]


@pytest.mark.parametrize("late", [None, b"bytes", 3])
def test_later_text_must_be_as_the_first_rows_were(late):
    ds = NUMBERS.map_rows(lambda row: {"s": late if row["n"] == 6 else "hello"})
    with pytest.raises(tw.SchemaError, match="nullable=True"):
        ds[:]


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, 0.5],
        [np.datetime64("3000-01-01"), np.datetime64("2020-01-01T00:00:00.000000001")],
        [[2**64 - 1], [-1, 2]],
    ],
)
def test_what_no_dtype_holds_is_not_ingested(db, values):
    with pytest.raises(tw.SchemaError):
        db.ingest({"x": values})
    assert db.version == 0


def test_from_rows_casts_as_a_write_does():
    assert tw.Ragged.from_rows([[1.0], []], "int8").tolist() == [[1], []]
    with pytest.raises(tw.SchemaError, match=r"int8 cannot hold the value 1\.5"):
        tw.Ragged.from_rows([[1.5]], "int8")


def test_one_null_stays_one_null(tmp_path):
    rows = [[1, 2, 3], [4, None, 6], None]
    pq.write_table(pa.table({"v": pa.array(rows, pa.list_(pa.int64(), 3))}), tmp_path / "a.parquet")
    tw.export(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert pq.read_table(tmp_path / "b.parquet")["v"].to_pylist() == rows
    joined = tw.concat([tw.dataset(tmp_path / "a.parquet"), tw.dataset({"v": [[1], [2, 3]]})])
    assert joined[:]["v"].tolist() == [*rows, [1], [2, 3]]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("cells", [(1, 2), ("a", "b")])
def test_a_tensor_with_null_items(db, tmp_path, size, cells):
    a, b = cells
    db.create_dimension("rows")
    dtype = "string" if a == "a" else "int16"
    db.create_tensor("plain", dtype, ("rows", size), nullable=True)
    x = db.create_tensor("x", dtype, ("rows", size), nullable="items")
    with pytest.raises(tw.SchemaError, match="nullable='items'"):
        db.append("rows", {"plain": [[a, None]]})
    db.append("rows", {"x": [[a, None], [a, b], None]})
    db.append("rows", {"plain": [[a, a]]})
    x[1] = [None, b]
    x[0, 0] = b
    null = None if size is None else [None, None]
    db.delete("rows", [3])
    db.compact()
    db.verify()
    assert x[:].tolist() == [[b, None], [None, b], null]
    assert db.create_tensor("copy", data=x)[:].tolist() == x[:].tolist()
    for name in "a.parquet", "a.h5", "a.zarr":
        assert tw.dataset(tw.export(x, tmp_path / name))[:]["x"].tolist() == x[:].tolist()


def test_widening_keeps_integers(db):
    db.ingest({"id": np.array([1], "int64"), "hash": np.array([2**64 - 1], "uint64")})
    db.ingest({"id": np.array([3], "uint64"), "hash": [7]}, widen=True)
    assert db["id"][:].dtype == "int64" and db["hash"][:].tolist() == [2**64 - 1, 7]


def test_a_dataset_is_no_field():
    with pytest.raises(tw.SchemaError, match="'a' is a Dataset"):
        tw.dataset({"a": NUMBERS})


def test_negative_numbers_beside_one_over_int64_stay_text(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n-20,1\n18446744073709551615,2\n")
    with pytest.warns(UserWarning, match="exceed 64 bits"):
        assert tw.dataset(path)[:]["a"].tolist() == ["-20", "18446744073709551615"]
