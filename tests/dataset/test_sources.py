"""Dicts of array-likes, tables, and users' own sources."""

import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import tensorwell as tw
from tests.dataset.rows import Counting, every_kind, joined, numbers, plain
from tests.limits import set_limits

DATA = np.arange(600, dtype=np.float32).reshape(100, 2, 3)
PICKS = [[97, 3, 3, 50, -1], [5, 4, 6], [], [7]]


def as_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("a", data=DATA.astype(">f4"), chunks=(7, 2, 3))
    return h5py.File(folder / "a.h5")["a"]


def as_zarr(folder):
    import zarr

    return zarr.create_array(folder / "a.zarr", data=DATA, chunks=(7, 2, 3))


def as_tiledb(folder):
    import tiledb

    tiledb.from_numpy(str(folder / "a"), DATA).close()
    return tiledb.open(str(folder / "a"))


def as_mapped(folder):
    np.save(folder / "a.npy", DATA)
    return np.load(folder / "a.npy", mmap_mode="r")


def as_torch(folder):
    import torch

    return torch.tensor(DATA, requires_grad=True)


FORMS = {
    "hdf5": as_hdf5,
    "zarr": as_zarr,
    "tiledb": as_tiledb,
    "mapped": as_mapped,
    "torch": as_torch,
    "fortran": lambda _: np.asfortranarray(DATA),
    "big-endian": lambda _: DATA.astype(">f4"),
    "list": lambda _: list(DATA),
}


@pytest.mark.parametrize("form", FORMS)
def test_array_likes_read_as_numpy_does(form, tmp_path):
    array = FORMS[form](tmp_path)
    ds = tw.dataset({"a": array})
    assert ds.schema == {"a": tw.Field("float32", (2, 3))}
    for copy in (ds, pickle.loads(pickle.dumps(ds))):
        for rows in PICKS:
            batch = copy[rows]["a"]
            assert type(batch) is np.ndarray and batch.flags.writeable
            np.testing.assert_array_equal(batch, DATA[rows], strict=True)
    across = tw.dataset({"a": array}, along=2)
    np.testing.assert_array_equal(across[[2, 0]]["a"], np.moveaxis(DATA, 2, 0)[[2, 0]])


def test_a_mapped_file_pickles_by_name(tmp_path):
    assert len(pickle.dumps(tw.dataset({"a": as_mapped(tmp_path)}))) < DATA.nbytes


def test_hdf5_text_and_ragged_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = ["é", "b"]
        file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))[:] = [[1, 2], [3]]
        batch = tw.dataset(file)[[1, 0]]
    assert plain(batch) == {"rows": [[3], [1, 2]], "text": ["b", "é"]}


def test_every_kind_has_its_field():
    extra = {"fixed": np.array(["a", "bc"] * 3), "lists": [[1], [2, 3], None] * 2}
    assert tw.dataset(every_kind(6) | extra).schema == {
        "x": tw.Field("int64"),
        "grid": tw.Field("float32", (2, 3)),
        "text": tw.Field("string"),
        "maybe": tw.Field("int16", nullable=True),
        "tokens": tw.Field("int32", (None,)),
        "counts": tw.Field("float64", (5,), sparse=True),
        "fixed": tw.Field("string"),
        "lists": tw.Field("int64", (None,), nullable=True),
    }


def test_only_axes_that_vary_are_ragged():
    rows = [np.ones((n, 3, n % 2 + 1)) for n in range(4)]
    assert tw.dataset({"r": [*rows, None]}).schema["r"].shape == (None, 3, None)


def test_sparse_rows_come_as_csr():
    ds = tw.dataset({"m": scipy.sparse.eye(4, format="coo")})
    assert isinstance(ds[[1, 0]]["m"], scipy.sparse.csr_array)
    assert plain(ds[2]) == {"m": [0, 0, 1, 0]}


def test_a_batch_can_be_changed_without_changing_the_source():
    ds = numbers(5).with_index()
    for batch in (ds[:], next(iter(tw.Loader(ds, 5)))):
        batch["x"] += 10
        batch["index"] += 10
    assert plain(ds[:]) == {"x": [0, 1, 2, 3, 4], "index": [0, 1, 2, 3, 4]}


def test_pandas_columns_keep_their_types():
    frame = pd.DataFrame(
        {
            0: np.arange(3, dtype=np.uint8),
            "big": pd.array([2**62 + 1, None, 3], dtype="Int64"),
            "text": ["a", None, "c"],
            "kind": pd.Categorical(["u", "v", None]),
            "when": pd.to_datetime(["2020-01-01 01:00+01:00"] * 3).as_unit("s"),
            "rows": [np.arange(n) for n in range(3)],
            "arrow": pd.array([1.5, None, 2.5], dtype="float32[pyarrow]"),
        },
        index=[7, 8, 9],
    )
    batch = tw.dataset(frame)[[1, 0]]
    assert batch.pop("when")[0] == np.datetime64("2020-01-01T00:00")
    assert batch["0"].dtype == np.uint8 and batch["arrow"].dtype == np.float32
    assert plain(batch) == {
        "0": [1, 0],
        "big": [None, 2**62 + 1],
        "text": [None, "a"],
        "kind": ["v", "u"],
        "rows": [[0], []],
        "arrow": [None, 1.5],
    }
    assert plain(tw.dataset({"s": frame["big"]})[2]) == {"s": 3}


def test_a_plain_frame_needs_no_pyarrow():
    program = """
import sys; sys.modules["pyarrow"] = None
import pandas as pd, tensorwell as tw
assert tw.dataset(pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}))[1] == {"a": 2, "b": "y"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("converted_bytes", [0, 1 << 20])
def test_arrow_tables_read_across_chunks(converted_bytes, monkeypatch):
    set_limits(monkeypatch, _CONVERTED_BYTES=converted_bytes)
    rows = [{"n": i or None, "list": [i] * i, "p": {"q": str(i)}} for i in range(6)]
    table = pa.concat_tables([pa.Table.from_pylist(rows[i : i + 3]) for i in (0, 3)])
    ds = pickle.loads(pickle.dumps(tw.dataset(table)))
    assert plain(ds[[4, 0, 4, 2]]) == {
        "n": [4, None, 4, 2],
        "list": [[4] * 4, [], [4] * 4, [2, 2]],
        "p.q": ["4", "0", "4", "2"],
    }
    assert ds[[1]]["n"].flags.writeable and ds[[1]]["list"].values.flags.writeable
    assert plain(ds[[]]) == {"n": [], "list": [], "p.q": []}


def test_a_column_with_no_array_form_is_json_or_refused():
    table = pa.table({"a": [1], "m": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))})
    assert tw.dataset(table)[0] == {"a": 1, "m": '{"k": 1}'}
    frame = pd.DataFrame({"a": [1, 2], "m": [{"k": [1]}, None], "o": [object(), 1]})
    assert tw.dataset(frame, ["m"])[:]["m"].tolist() == ['{"k": [1]}', None]
    with pytest.raises(tw.FormatError, match=r"'o' has no array form.*fields="):
        tw.dataset(frame)


def test_fields_are_named_or_matched_whole():
    data = {name: [1] for name in ("a1", "a2", "ba1", "c")}
    assert list(tw.dataset(data, ["c", re.compile(r"a\d"), "a1"]).schema) == ["c", "a1", "a2"]
    with pytest.raises(tw.NotFoundError, match="did you mean 'ba1'"):
        tw.dataset(data, "ba")
    with pytest.raises(tw.SchemaError, match="matches no field's whole name"):
        tw.dataset(data, re.compile("a"))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"a": [1, 2], "b": [1]}, {}, "'a' has 2 rows, but 'b' has 1"),
        ({"a": 3}, {}, "'a' cannot be read by rows"),
        ({}, {}, "no fields"),
        ({1: [1]}, {}, "named 1"),
        (np.zeros(3), {}, "not a source"),
        ({"a": [1]}, {"along": "rows"}, "no named dimensions"),
        ({"a": [1]}, {"delimiter": ","}, "only files take options"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "Two columns"),
    ],
)
def test_what_is_no_source_is_refused(source, options, message):
    with pytest.raises(tw.SchemaError, match=message):
        tw.dataset(source, **options)


class Ducks:
    def __init__(self, read, field=("int64", ())):
        self.read, self.schema = read, {"x": field}

    def __len__(self):
        return 10


@pytest.mark.parametrize(
    "field", [("int64", ()), tw.Field("int64"), SimpleNamespace(dtype=np.int64, shape=())]
)
def test_a_source_needs_only_length_schema_and_read(field):
    ds = tw.dataset(Ducks(lambda rows, fields: {"x": (rows * 2).tolist()}, field))
    loader = tw.Loader(ds.with_index(), 4, shuffle=tw.BlockShuffle())
    assert sorted(joined(loader, "x")) == list(range(0, 20, 2))
    loader.load_state_dict(loader.state_dict())
    assert ds.version is None


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda rows, fields: [rows], "returned a list"),
        (lambda rows, fields: {}, "left out 'x'"),
        (lambda rows, fields: {"x": np.unique(rows)}, "2 rows of 'x' when asked for 3"),
        (lambda rows, fields: {"x": rows * 0.5}, "float64"),
        (lambda rows, fields: {"x": rows[:, None]}, r"\(1,\)"),
    ],
)
def test_what_a_source_returns_is_checked(read, message):
    with pytest.raises(tw.SchemaError, match=message):
        tw.dataset(Ducks(read))[[1, 1, 2]]


def test_only_the_kept_fields_are_read():
    source = Counting(10)
    tw.dataset(source).keep("x")[:]
    assert [fields for _, fields in source.reads] == [["x"]]


def test_rows_are_selected_as_in_numpy():
    ds = numbers(5)
    assert ds[-1] == ds[np.int8(4)] == ds[np.array(4)] == {"x": 4}
    assert plain(ds[np.arange(5) % 2 == 0]) == plain(ds[::2]) == {"x": [0, 2, 4]}
    assert ds.__getitems__([3, 1]) == [{"x": 3}, {"x": 1}]
    for bad in (5, -6, [0, 5], 2**70, np.array([2**63], np.uint64), [True], "x", 1.0, [[0]]):
        with pytest.raises(IndexError):
            ds[bad]


def test_a_source_may_set_its_optional_members_as_attributes():
    def state_of(version):
        source = Counting(5)
        source.identity, source.costly, source.version = "counted", True, version
        loader = tw.Loader(tw.dataset(source), 2)
        loader.refresh()
        return loader, loader.state_dict()

    loader, state = state_of(1)
    loader.load_state_dict(state)
    with pytest.raises(tw.StateError, match=r"counted 1.*counted 2"):
        state_of(2)[0].load_state_dict(state)


def test_a_sparse_torch_matrix():
    import torch

    matrix = torch.tensor([[0.0, 2.0], [3.0, 0.0], [0.0, 0.0]])
    ds = tw.dataset({"m": matrix.to_sparse()})
    assert ds.schema["m"] == tw.Field("float32", (2,), sparse=True)
    assert plain(ds[[2, 1]]) == {"m": [[0, 0], [3, 0]]}
    with pytest.raises(tw.SchemaError, match="give a matrix"):
        tw.dataset({"m": matrix[0].to_sparse()})
