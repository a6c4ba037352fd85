"""`pad`: ragged fields as dense arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.rows import plain, stream

ROWS = [[1, 2, 3], [4], [], [5, 6]]


def ragged(rows=ROWS, dtype=np.int32, **others):
    return tw.dataset({"x": tw.Ragged.from_rows(rows, dtype), **others})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [4, 0, 0]]),
        ({"value": -1, "side": "left"}, [[1, 2, 3], [-1, -1, 4]]),
        ({"multiple": 2}, [[1, 2, 3, 0], [4, 0, 0, 0]]),
        ({"length": 4}, [[1, 2, 3, 0], [4, 0, 0, 0]]),
        ({"length": 2, "truncate": True}, [[1, 2], [4, 0]]),
        ({"length": 2, "truncate": True, "side": "left"}, [[1, 2], [0, 4]]),
        ({"length": 2, "truncate": True, "multiple": 3}, [[1, 2, 0], [4, 0, 0]]),
    ],
)
def test_options(options, expected):
    ds = ragged().pad(mask="real", **options)
    batch = ds[:2]
    assert batch["x"].dtype == np.int32 and batch["x"].tolist() == expected
    assert batch["real"].tolist() == (np.array(expected) > 0).tolist()
    width = len(expected[0]) if "length" in options else None
    assert ds.schema == {"x": tw.Field("int32", (width,)), "real": tw.Field("bool", (width,))}


@given(
    st.sampled_from([(None,), (None, 2), (2, None), (None, None), (None, 3, None)]),
    st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 5, 300])] * 3), min_size=1, max_size=4),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 1, 4]),
)
def test_every_varying_axis_is_padded_as_numpy_does(shape, sizes, side, length):
    shapes = [[fixed or n for fixed, n in zip(shape, own, strict=False)] for own in sizes]
    rows = [np.arange(1, np.prod(own) + 1).reshape(own) for own in shapes]
    ds = tw.dataset({"n": np.arange(len(rows))}).map_rows(
        lambda row: {"x": rows[row["n"]]}, schema={"x": ("int64", shape)}
    )
    batch = ds.pad(-1, side=side, length=length, truncate=bool(length), mask="real")[:]
    widths = [fixed or length or n for fixed, n in zip(shape, np.max(shapes, 0), strict=True)]
    for row, found, real in zip(rows, batch["x"], batch["real"], strict=True):
        row = row[tuple(map(slice, widths))]
        gaps = [(0, gap) if side == "right" else (gap, 0) for gap in np.subtract(widths, row.shape)]
        np.testing.assert_array_equal(found, np.pad(row, gaps, constant_values=-1), strict=True)
        assert (real == (found > 0).any(tuple(n for n, fixed in enumerate(shape) if fixed))).all()


def test_each_batch_has_its_own_width_and_rows_are_as_they_were():
    ds = ragged().pad()
    assert stream(tw.Loader(ds, 2)) == [{"x": [[1, 2, 3], [4, 0, 0]]}, {"x": [[0, 0], [5, 6]]}]
    assert (
        [row["x"] for row in stream(ds)]
        == [row["x"] for row in stream(tw.Loader(ds, None))]
        == ROWS
    )
    assert ds[:0]["x"].shape == (0, 0) and ds[2:3]["x"].shape == (1, 0)


def test_values_lengths_and_masks_by_field():
    ds = ragged(y=tw.Ragged.from_rows([[7], [8, 9], [7], [7]], np.int8), n=np.arange(4))
    padded = ds.pad({"y": -100}, length={"y": 3}, mask={"x": "x_real", "y": "y_real"})
    assert plain(padded[1:3]) == {
        "x": [[4], [0]],
        "y": [[8, 9, -100], [7, -100, -100]],
        "n": [1, 2],
        "x_real": [[True], [False]],
        "y_real": [[True, True, False], [True, False, False]],
    }
    with pytest.raises(tw.SchemaError, match=r"both 'x' and 'y'.* row 0 .*mask=\{'x'"):
        ds.pad(mask="real")


@pytest.mark.parametrize("length", [None, 2])
def test_nulls_stay_null(length):
    ds = tw.dataset({"x": [[1, None], None, [3]], "words": [["a", "b"], None, ["c"]]})
    assert plain(ds.pad(length=length, mask="real")[:]) == {
        "x": [[1, None], [None, None], [3, 0]],
        "words": [["a", "b"], [None, None], ["c", ""]],
        "real": [[True, True], [False, False], [True, False]],
    }


def test_text_times_and_floats_take_their_own_values():
    days = tw.Ragged.from_rows([np.arange(n).astype("M8[D]") for n in (1, 2)])
    ds = tw.dataset({"words": [["a"], ["b", "c"]], "days": days, "sound": [[0.5], [1.0, 2.0]]})
    batch = ds.pad({"words": "<pad>", "days": np.datetime64("NaT"), "sound": np.nan})[:]
    assert batch["words"].tolist() == [["a", "<pad>"], ["b", "c"]]
    assert np.isnat(batch["days"][0, 1]) and np.isnan(batch["sound"][0, 1])


@pytest.mark.parametrize(
    "then",
    [
        lambda ds: ds,
        lambda ds: ds.map(dict),
        lambda ds: ds.map_rows(dict),
        lambda ds: ds.map(lambda batch: {"x": batch["x"] + 0}),
        lambda ds: ds.map_rows(lambda row: {"x": row["x"] + 0}),
        lambda ds: ds.map_rows(dict, schema={"x": ("int32", (None,))}),
        lambda ds: ds.take(slice(None)).with_index().keep("x"),
        lambda ds: ds.pad(),
    ],
)
@pytest.mark.parametrize("join", [tw.concat, lambda parts: tw.mix(parts, [1, 1])])
def test_padded_datasets_join_at_one_width_whatever_follows(then, join):
    short, long = ragged([[1]] * 20), ragged([[2, 2]] * 19 + [[3] * 5])
    after = stream(tw.Loader(join([short, long]).pad(-1), 6, shuffle=True))
    for ds in (
        join([then(short.pad(-1)), then(long.pad(-1))]),
        then(tw.concat([short, long]).pad(-1)),
    ):
        batches = list(tw.Loader(ds, 6, shuffle=True))
        assert all(type(batch["x"]) is np.ndarray for batch in batches)
        assert max(batch["x"].shape[1] for batch in batches) == 5
    joined = join([then(short.pad(-1)), then(long.pad(-1))])
    assert stream(tw.Loader(joined, 6, shuffle=True)) == after


def test_a_padded_last_batch_is_masked_along_both_axes():
    *_, last = tw.Loader(ragged().pad(9, mask="real"), 3, last="pad")
    assert type(last["x"]) is np.ndarray
    assert plain(last) == {
        "x": [[5, 6], [0, 0], [0, 0]],
        "real": [[True, True], [False, False], [False, False]],
        "mask": [True, False, False],
    }


def test_tuples_and_windows_by_offset_are_padded():
    pairs = ragged().map(lambda batch: (batch["x"],)).pad(mask="real")
    assert plain(pairs[1:3]) == ([[4], [0]], [[True], [False]])
    windows = ragged().windows({0: "x", 1: "x"}).pad(mask="real")
    assert plain(windows[1:]) == {
        0: {"x": [[4], [0]], "real": [[True], [False]]},
        1: {"x": [[0, 0], [5, 6]], "real": [[False, False], [True, True]]},
    }


@pytest.mark.parametrize(
    "options",
    [
        {"length": 4, "side": "left"},
        {"length": {"x": 5, "y": 5}, "mask": "real"},
        {"length": 2, "truncate": True, "mask": {"x": "real"}},
        {"multiple": 2, "mask": "real"},
        {"mask": "real"},
    ],
)
@pytest.mark.parametrize("size", [2, tw.ByLength("x", budget=10)])
def test_rows_of_one_length_are_padded_as_ragged_ones_are(options, size):
    rows = np.arange(1, 16).reshape(5, 3)
    dense, varying = (
        tw.dataset({"x": x, "y": x, "n": np.arange(5)}).pad({"y": -100}, **options)
        for x in (rows, tw.Ragged.from_rows(rows))
    )
    assert stream(tw.Loader(dense, size)) == stream(tw.Loader(varying, size))
    assert not dense.schema["x"].ragged


def test_beside_ragged_fields_only_the_named_dense_ones_are_padded():
    ds = ragged(y=np.ones((4, 2), int), z=np.ma.masked_equal([[1, 2], [3, 0]] * 2, 0))
    assert plain(ds.pad(length=3)[1:2]) == {"x": [[4, 0, 0]], "y": [[1, 1]], "z": [[3, None]]}
    _, batch = stream(tw.Loader(ds.pad(length={"y": 3, "z": 3}), 2))
    assert batch == {"x": [[0, 0], [5, 6]], "y": [[1, 1, 0]] * 2, "z": [[1, 2, 0], [3, None, 0]]}


def test_a_row_over_the_length_is_refused_by_position():
    with pytest.raises(tw.SchemaError, match=r"row 0 of .* length 3, over pad's 2.*truncate=True"):
        ragged().take([1, 0]).pad(length=2)[:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ragged().pad(0.5), "int32 field 'x' cannot hold"),
        (lambda: ragged(dtype=np.uint16).pad(-100), "uint16 field 'x' cannot hold"),
        (lambda: ragged(n=np.arange(4)).pad(length={"n": 2}), "asked for 'n'"),
        (lambda: tw.dataset({"x": np.ones((4, 3))}).pad(length=2), "Every row.*truncate=True"),
        (lambda: tw.dataset({"x": np.ones((4, 3, 8, 8))}).pad(length=9), "length={'x': 9}"),
        (lambda: ragged().pad(side="both"), "side is 'both'"),
        (lambda: ragged().pad(multiple=0), "multiple is 0"),
        (lambda: ragged().pad(length=0), "length is 0"),
        (lambda: ragged().pad(truncate=True), "no length"),
        (lambda: ragged().pad(mask="x"), "named 'x' already"),
        (lambda: ragged().pad(mask=True), "mask is True"),
        (lambda: ragged().pad({"y": 1}), "'y'"),
        (lambda: ragged().pad().pack("x", 2), "pad afterwards"),
        (lambda: ragged().pad().fill_nulls({"x": []}), "pad afterwards"),
        (lambda: ragged().pad().windows(2), "pad afterwards"),
        (lambda: tw.mix([ragged().pad(), ragged()], [1, 1]), "pad after the mix"),
    ],
)
def test_a_mistake_is_refused_at_definition(make, message):
    with pytest.raises(tw.TensorwellError, match=message):
        make()


def test_only_a_pad_with_a_length_can_be_stored(db):
    with pytest.raises(tw.SchemaError, match="give pad a length"):
        db.ingest(ragged().pad())
    db.ingest(ragged().pad(length=3))
    assert db["x"][1].tolist() == [4, 0, 0]
