"""A loader pads many batches in one go. Each must be what padding it alone gives."""

import numpy as np
import pytest

import tensorwell as tw


def rows_of(lengths, dtype="int32", inner=()):
    rng = np.random.default_rng(0)
    return [rng.integers(1, 99, (length, *inner)).astype(dtype) for length in lengths]


@pytest.mark.parametrize("size", [1, 7, tw.ByLength("a", budget=64)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "inner", "value"), [("int8", (), -1), ("float64", (2, 3), 0.5), ("M8[s]", (), 0)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"mask": "real"},
        {"side": "left", "multiple": 4, "mask": {"a": "in_a", "b": "in_b"}},
        {"length": {"b": 5}, "truncate": True, "multiple": 2, "mask": {"b": "real"}},
    ],
    ids=str,
)
def test_batches_are_padded_as_if_alone(size, dtype, inner, value, options):
    lengths = np.random.default_rng(0).integers(12, size=500)
    fields = {"a": rows_of(lengths, dtype, inner), "b": rows_of(lengths)}
    ds = tw.dataset(fields).with_index().pad({"a": value}, **options)
    for batch in tw.Loader(ds, size, shuffle=True, workers=0):
        alone = ds[batch["index"]]
        assert list(batch) == list(alone)
        for name, array in batch.items():
            np.testing.assert_array_equal(array, alone[name], strict=True)
            assert array.flags.writeable and array.flags.c_contiguous


@pytest.mark.parametrize("options", [{"length": {"b": 4}}, {"mask": "real"}], ids=str)
def test_a_row_that_is_refused_fails_in_its_own_batch(options):
    lengths = np.arange(500) % 3 + 2
    fields = {"a": rows_of(lengths), "b": rows_of(np.where(np.arange(500) == 333, 9, lengths))}
    batches = []
    with pytest.raises(tw.SchemaError, match="row 333"):
        batches.extend(tw.Loader(tw.dataset(fields).pad(**options), 10, workers=0))
    assert len(batches) == 33
