"""Reads and writes give what NumPy gives, however the tensor is laid out."""

import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorwell as tw


def positions(size):
    if not size:
        return st.just([])
    return st.lists(st.integers(-size, size - 1), max_size=6)


def lists_or_masks(size):
    masks = st.lists(st.booleans(), min_size=size, max_size=size)
    return st.one_of(positions(size), masks.map(lambda mask: np.array(mask, dtype=bool)))


def basic(size):
    return st.one_of(st.slices(size), st.integers(-size, size - 1)) if size else st.slices(0)


@st.composite
def numpy_keys(draw, shape):
    key = [draw(basic(size)) for size in shape]
    if shape and draw(st.booleans()):
        axis = draw(st.integers(0, len(shape) - 1))
        key[axis] = draw(lists_or_masks(shape[axis]))
        if isinstance(key[axis], list) and len(key[axis]) == 4:
            key[axis] = np.reshape(key[axis], (2, 2))
    start = draw(st.integers(0, len(key)))
    ending = draw(st.sampled_from(["whole", "ellipsis", "short"]))
    if ending == "ellipsis":
        key[start : draw(st.integers(start, len(key)))] = [...]
    elif ending == "short":
        del key[start:]
    if draw(st.integers(0, 4)) == 0:
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


def orthogonal_keys(shape):
    return st.tuples(*(st.one_of(basic(size), lists_or_masks(size)) for size in shape))


def as_grid(key, shape):
    """The open grid that an orthogonal key selects, and the shape of its result."""
    axes = [np.arange(size)[item] for item, size in zip(key, shape, strict=True)]
    return np.ix_(*map(np.atleast_1d, axes)), tuple(len(axis) for axis in axes if axis.ndim)


class Numbers:
    def __init__(self, dtype):
        self.dtype, self.used = dtype, 0

    def fresh(self, shape):
        values = (self.used + np.arange(1, 1 + int(np.prod(shape)))).reshape(shape)
        self.used += values.size
        return (
            values.astype(str).astype(object)
            if self.dtype == "string"
            else values.astype(self.dtype)
        )


def grown_tensor(db, data):
    """A tensor and its NumPy model, built by appends and deletes along any axes."""
    numbers = Numbers(data.draw(st.sampled_from(["int32", "float64", "string"])))
    dims = [
        data.draw(st.sampled_from([f"d{a}", f"d{a}", 1, 4]))
        for a in range(data.draw(st.integers(0, 3)))
    ]
    named = [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]
    chunks = data.draw(st.none() | st.tuples(*[st.integers(1, 3)] * len(dims)))
    fill = numbers.fresh(())[()]
    for axis in named:
        db.create_dimension(dims[axis])
    codec = data.draw(st.sampled_from(["auto", "zstd"]))
    tensor = db.create_tensor("t", numbers.dtype, dims, chunks=chunks, codec=codec, fill=fill)
    model = np.full([0 if isinstance(dim, str) else dim for dim in dims], fill, dtype=tensor.dtype)
    for axis in named + data.draw(
        st.lists(st.sampled_from(named), max_size=4) if named else st.just([])
    ):
        shape = list(model.shape)
        shape[axis] = data.draw(st.integers(0, 4))
        if shape[axis] == 1 and model.shape[axis]:
            gone = data.draw(st.integers(0, model.shape[axis] - 1))
            db.delete(dims[axis], gone)
            model = np.delete(model, gone, axis)
        block = numbers.fresh(shape)
        db.append(dims[axis], {"t": block})
        model = np.concatenate([model, block], axis)
    return tensor, model, numbers


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert np.shape(found) == np.shape(expected)
    assert np.array_equal(found, expected)


@settings(max_examples=150)
@given(st.data())
def test_keys_read_and_write_as_in_numpy(data):
    with tempfile.TemporaryDirectory() as folder, tw.open(folder, "a") as db, db.transaction():
        tensor, model, numbers = grown_tensor(db, data)
        assert tensor.shape == model.shape
        for _ in range(5):
            key = data.draw(numpy_keys(model.shape))
            assert_same(tensor[key], model[key])
            shape = np.shape(model[key])
            values = numbers.fresh(shape[data.draw(st.integers(0, len(shape))) :])[()]
            tensor[key] = values
            model[key] = values
            assert_same(tensor[...], model[...])


@settings(max_examples=150)
@given(st.data())
def test_oindex_selects_along_each_axis(data):
    with tempfile.TemporaryDirectory() as folder, tw.open(folder, "a") as db, db.transaction():
        tensor, model, numbers = grown_tensor(db, data)
        for _ in range(5):
            key = data.draw(orthogonal_keys(model.shape))
            grid, shape = as_grid(key, model.shape)
            assert np.array_equal(tensor.oindex[key], np.reshape(model[grid], shape))
            values = numbers.fresh(shape)
            tensor.oindex[key] = values
            model[grid] = values.reshape(np.shape(model[grid]))[()]
            assert_same(tensor[...], model[...])


@pytest.fixture
def matrix(db):
    return db.create_tensor("matrix", data=np.arange(600).reshape(10, 60))


def test_many_scattered_columns(matrix):
    model = matrix[...]
    matrix[2:5, 10:50] = model[2:5, 10:50] = -np.arange(120).reshape(3, 40)
    for key in [np.s_[:, ::2], np.s_[[7, 3, 3], ::-3], np.s_[1:, np.arange(60) % 3 > 0]]:
        assert_same(matrix[key], model[key])


def test_results_own_their_memory(matrix):
    for key in [0, np.s_[:], np.s_[2:4, 1], [1, 1], np.s_[None, 3]]:
        result = matrix[key]
        assert result.flags.owndata and result.flags.writeable
        result[...] = -1
    assert matrix[...].min() == 0


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (10, "Position 10 is out of range for axis 0 of tensor 'matrix', whose length is 10"),
        (-11, "Position -11"),
        (np.s_[0, [1, 60]], "Position 60 is out of range for axis 1"),
        (np.array([2**63], np.uint64), "out of range"),
        (2**70, "out of range"),
        (np.s_[0, 0, 0], "has 2 axes, and cannot take 3 indices"),
        (np.s_[[0], [0]], "use tensor.oindex"),
        (np.ones(9, bool), "A mask of 9 values"),
        (1.5, "1.5 cannot select positions"),
        ("a", "'a' cannot select positions"),
        (True, "True cannot select positions"),
        (np.s_[::0], "step cannot be zero"),
        (np.s_[0.5:], "cannot select from axis 0"),
    ],
)
def test_a_bad_key_is_refused_and_writes_nothing(db, matrix, key, words):
    version = db.version
    with pytest.raises(IndexError, match=words):
        matrix[key]
    with pytest.raises(IndexError, match=words):
        matrix[key] = 0
    assert db.version == version


def test_values_that_do_not_broadcast_are_refused(matrix):
    with pytest.raises(tw.SchemaError, match=r"tensor 'matrix'.*shape \(3,\).*shape \(2, 60\)"):
        matrix[:2] = [1, 2, 3]


def test_positions_past_32_bits(db):
    db.create_dimension("far", size=2**33 + 9)
    tensor = db.create_tensor("t", "int16", ("far", 2), fill=7)
    wide = db.create_tensor("wide", "uint8", (2, "far"))
    places = [2**31, 2**32 + 1, 2**33 + 8]
    tensor[places] = [[1, 2], [3, 4], [5, 6]]
    wide[1, places] = [1, 2, 3]
    db.compact()
    assert len(tensor) == 2**33 + 9
    assert tensor[2**32 : 2**32 + 3].tolist() == [[7, 7], [3, 4], [7, 7]]
    assert tensor[[1, -1, 2**31]].tolist() == [[7, 7], [5, 6], [1, 2]]
    assert wide[:, 2**32 : 2**32 + 2].tolist() == [[0, 0], [0, 2]]
    assert tensor.stored_bytes < 1000


def test_iteration_and_conversion(matrix):
    model = np.arange(600).reshape(10, 60)
    assert np.array_equal(list(matrix), model)
    assert_same(np.asarray(matrix), model)
    assert np.asarray(matrix, dtype="float32").dtype == np.float32
