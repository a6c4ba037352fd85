"""What is stored comes back by value, and a write that would change a value is refused."""

import datetime

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import tensorwell as tw
from tests.stored import forms

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64", "complex64", "complex128", "bfloat16"]
TIMES = ["datetime64[ns]", "datetime64[D]", "timedelta64[ns]", "timedelta64[10s]"]


def extremes(name):
    if name in INTEGERS:
        return np.array([np.iinfo(name).min, np.iinfo(name).max, 0, 1], name)
    if name in TIMES:
        return np.array([-(2**63), 2**63 - 1, 0, 1_700_000_000_123_456_789]).view(name)
    if name == "bool":
        return np.array([True, False, False, True])
    return np.array([np.nan, -0.0, np.inf, 1.5], ml_dtypes.bfloat16 if name == "bfloat16" else name)


@pytest.mark.parametrize("codec", ["none", "zstd"])
@pytest.mark.parametrize("name", ["bool", *INTEGERS, *FLOATS, *TIMES])
def test_every_dtype_keeps_its_bits(db, tmp_path, name, codec):
    values = extremes(name)
    db.create_dimension("rows")
    db.create_tensor("t", name, ("rows",), codec=codec)
    db.append("rows", {"t": values})
    db["t"][[0, 1]] = values[:2]
    db.compact()
    found = tw.open(tmp_path / "test.tw")["t"][:]
    assert found.dtype == values.dtype
    assert found.tobytes() == values.tobytes()


def test_text_survives(db):
    texts = ["", "a\0", "\0", "é😀", "\ud800", "x" * 100_000]
    blobs = [b"", b"a\0", bytes(range(256)), bytearray(b"\0\0"), memoryview(b"m")]
    assert db.create_tensor("texts", data=texts)[:].tolist() == texts
    assert db.create_tensor("blobs", data=blobs)[:].tolist() == list(map(bytes, blobs))
    assert db.create_tensor("numpy", data=np.array([["a", "bc"]]))[0, 1] == "bc"
    assert db.create_tensor("scalar", data="one")[()] == "one"
    assert db["texts"].dtype == object and db["blobs"].field.type_name == "bytes"
    assert db.create_tensor("copy", db["blobs"].dtype, (1,))[0] == b""


def awkward_arrays():
    base = np.arange(24, dtype=np.int32).reshape(4, 6)
    frozen = base.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.int32, offset=1).reshape(4, 6)
    strided = np.repeat(base, 2, axis=1)[::-1, ::2]
    repeated = np.broadcast_to(base[1], (4, 6))
    return [base.astype(">i4"), np.asfortranarray(base), strided, frozen, unaligned, repeated]


@pytest.mark.parametrize("values", awkward_arrays())
def test_any_memory_layout_is_stored_by_value(db, values):
    db.create_dimension("rows")
    tensor = db.create_tensor("t", dims=("rows", 6), data=values)
    db.append("rows", {"t": values})
    tensor[2:6] = values
    assert tensor.dtype == np.dtype("int32")
    assert np.array_equal(tensor[:], np.concatenate([values[:2], values, values[2:]]))


def test_changing_the_input_afterwards_changes_nothing(db):
    values, where = np.arange(4), np.array([0, 1])
    with db.transaction():
        tensor = db.create_tensor("t", data=values)
        tensor[where] = values[2:]
        values[:], where[:] = -1, 3
    assert tensor[:].tolist() == [2, 3, 2, 3]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", -1),
        ("uint8", np.array([256], np.uint64)),
        ("int64", 1.5),
        ("int64", np.nan),
        ("int64", 2.0**63),
        ("int64", 2**63),
        ("int64", 2**70),
        ("uint64", [-1]),
        ("int32", np.float16("inf")),
        ("int32", "7"),
        ("int32", None),
        ("int32", np.ma.masked),
        ("int32", object()),
        ("bool", 2),
        ("float32", 1e300),
        ("float32", 2**24 + 1),
        ("float64", 2**63 - 1),
        ("float64", 1j),
        ("float64", np.datetime64("2020")),
        ("bfloat16", 257),
        ("datetime64[s]", np.datetime64("2020-01-01T00:00:00.5")),
        ("datetime64[ns]", np.datetime64("3000-01-01")),
        ("datetime64[ns]", "3000-01-01"),
        ("datetime64[s]", 5),
        ("datetime64[s]", "soon"),
        ("datetime64[s]", np.timedelta64(1, "s")),
        ("datetime64[s]", "2020-01-01T00:00+02:00"),
        ("datetime64[s]", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)),
        ("datetime64[ns]", pd.Series(pd.to_datetime(["2020-01-01"]).tz_localize("Asia/Tokyo"))),
        ("timedelta64[D]", np.timedelta64(1, "M")),
        ("string", b"bytes"),
        ("string", 5),
        ("string", None),
        ("bytes", "text"),
    ],
    ids=lambda value: " ".join(str(value).split()[:2]),
)
def test_a_write_that_would_change_a_value_is_refused(db, dtype, value):
    tensor = db.create_tensor("t", dtype, (1,))
    with pytest.raises(tw.SchemaError, match=r"Cannot write to tensor 't': .*; "):
        tensor[:] = value
    assert db.version == 1


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("uint8", [0.0, 255.0, True], [0, 255, 1]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int64", [2**53 + 1, -1.0], [2**53 + 1, -1]),
        ("float32", [0.1, 2**24], [float(np.float32(0.1)), 2**24]),
        ("float64", [2**70, 1 + 0j], [2.0**70, 1]),
        ("bool", [0, 1], [False, True]),
        ("int8", torch.tensor([1.0, 2.0], requires_grad=True), [1, 2]),
        ("float32", torch.tensor([1.5], dtype=torch.bfloat16), [1.5]),
        (
            "datetime64[D]",
            ["2020-02-29", datetime.date(2020, 2, 29)],
            [datetime.date(2020, 2, 29)] * 2,
        ),
        ("datetime64[ns]", [pd.Timestamp(123_456_789_123)], [123_456_789_123]),
        ("timedelta64[s]", [datetime.timedelta(minutes=1)], [datetime.timedelta(minutes=1)]),
        ("string", pd.Series(["a", "b"], dtype="category"), ["a", "b"]),
        ("string", np.array(["a\0"], np.dtypes.StringDType()), ["a\0"]),
    ],
)
def test_exact_conversions_are_allowed(db, dtype, values, expected):
    assert db.create_tensor("t", dtype, data=values)[:].tolist() == expected


@pytest.mark.parametrize(
    "values",
    [
        [2**62 + 1, None],
        np.ma.MaskedArray([2**62 + 1, 5], [False, True]),
        pd.Series([2**62 + 1, None], dtype="Int64"),
        pa.array([2**62 + 1, None]),
    ],
    ids=["list", "masked", "pandas", "arrow"],
)
def test_integers_with_nulls_stay_integers(db, values):
    found = db.create_tensor("t", data=values, nullable=True)[:]
    assert found.dtype == np.int64
    assert found.tolist() == [2**62 + 1, None]


def test_attrs_keep_their_values(db, tmp_path):
    values = {
        "plain": {"a": [1, 2.5, None, True], 3: "é\0", "bytes": b"\xff", "array": "no array"},
        "large": 2**80,
        "long": "x" * 10_000,
    }
    arrays = [np.eye(2, dtype="float16"), np.array(["a", "bc"]), np.array(["a\0"], object)]
    db.attrs.update(values, arrays=arrays, when=np.datetime64(5, "ns"), nan=np.float32("nan"))
    attrs = tw.open(tmp_path / "test.tw").attrs
    assert db.version == 1
    assert {name: attrs[name] for name in values} == values
    for found, array in zip(attrs["arrays"], arrays, strict=True):
        assert found.dtype == array.dtype and found.tolist() == array.tolist()
    assert attrs["when"] == np.datetime64(5, "ns") and np.isnan(attrs["nan"])
    del db.attrs["large"]
    assert "large" not in attrs and len(attrs) == 5
    with pytest.raises(tw.NotFoundError, match="did you mean 'plain'"):
        attrs["plane"]
    with pytest.raises(tw.SchemaError, match=r"attribute 'bad'.*a set cannot be stored"):
        db.attrs["bad"] = {1}


def test_auto_packs_numbers_and_compresses_only_what_shrinks_far_more(db):
    noise = np.random.default_rng(0).integers(256, size=(200, 4096), dtype=np.uint8)
    # What each is stored as, and in what share of its bytes.
    cases = {
        "noise": (noise, "raw", 1, 1.01),
        "six bits": (noise // 4, "raw", 1, 1.01),
        "narrow": (0 * noise[:, :127], "raw", 1, 1.01),
        "small": (0 * noise[:2, :1023], "raw", 1, 1.01),
        "four bits": (noise // 16, "packed", 0.5, 0.52),
        "zeros": (0 * noise, "packed", 0, 0.01),
        "narrow zeros": (0 * noise[:, :128], "packed", 0, 0.02),
        "repeats": (np.tile(noise[:, :64], 64), "zstd", 0, 0.05),
        "few repeats": (np.tile(noise[:, :1024], 4), "raw", 1, 1.01),
        "narrow repeats": (np.tile(noise[:, :8], 127), "raw", 1, 1.01),
    }
    for name, (values, form, least, most) in cases.items():
        tensor = db.create_tensor(name, data=values)
        assert np.array_equal(tensor[::-7], values[::-7])
        assert forms(db, name) == {form}, name
        assert least <= tensor.stored_bytes / values.nbytes < most, name


def test_auto_compresses_only_wide_text_that_shrinks_to_a_third(db):
    noise = np.random.default_rng(0).integers(256, size=(200, 4096), dtype=np.uint8)
    cases = {"zeros": 0 * noise, "noise": noise, "half": noise // 16, "narrow": 0 * noise[:, :784]}
    cases["fifth"] = np.tile(noise[:, :512], 8)
    for name, values in cases.items():
        rows = [row.tobytes() for row in values]
        assert db.create_tensor(name, "bytes", data=rows)[::-7].tolist() == rows[::-7]
        assert forms(db, name) == {"zstd" if name in ("zeros", "fifth") else "raw"}, name


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="long double is double here")
@pytest.mark.parametrize(("wide", "narrow"), [("g", "float64"), ("G", "complex128")])
def test_long_doubles_are_stored_only_rounded(db, wide, narrow):
    values, message = np.ones(2, wide) / 3, f"long double.*use {narrow}"
    with pytest.raises(tw.SchemaError, match=f"tensor 'x'.*{message}"):
        db.ingest({"x": values})
    with pytest.raises(tw.SchemaError, match=f"attribute 'x'.*{message}"):
        db.attrs["x"] = values[0]
    db.create_dimension("rows")
    db.create_tensor("x", narrow, ("rows",))
    db.ingest({"x": values})
    assert db["x"][:].tolist() == values.astype(narrow).tolist()


def test_a_field_refuses_a_negative_length():
    with pytest.raises(tw.SchemaError, match="None for a ragged axis"):
        tw.Field("int8", (-1,))
