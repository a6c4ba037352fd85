"""Ragged, sparse, image and nullable tensors."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import sparse

import tensorwell as tw

RNG = np.random.default_rng(0)


@pytest.fixture
def db(db):
    db.create_dimension("rows")
    return db


def file_of(pixels, format):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def test_ragged_rows(db):
    tokens = db.create_tensor("tokens", "int32", ("rows", None))
    db.append("rows", {"tokens": [[1, 2, 3], [], np.array([4], np.uint64), (5, 6)]})
    db.append("rows", {"tokens": []})
    found = tokens[[3, 1, 0, 3]]
    assert isinstance(found, tw.Ragged) and tokens.shape == (4, None)
    assert found.values.tolist() == [5, 6, 1, 2, 3, 5, 6] and found.dtype == np.int32
    assert found.shapes.tolist() == [[2], [0], [3], [2]]
    assert found[1:3].pad(-1).tolist() == [[-1, -1, -1], [1, 2, 3]]
    assert found[1:][[2, 1]].tolist() == [[5, 6], [1, 2, 3]]
    assert tokens[:0].pad().shape == (0, 0)
    assert tokens[0, 1:].tolist() == [2, 3] and tokens[0, -1] == 3
    assert tokens[:, :1].tolist() == [[1], [], [4], [5]]
    assert tokens[[0, 3], 0].tolist() == [1, 5]
    tokens[1] = [7, 8]
    tokens[0, 1:] = 0
    tokens[2:] = found[2:]
    assert tokens[:].tolist() == [[1, 0, 0], [7, 8], [1, 2, 3], [5, 6]]


def test_several_ragged_axes_beside_a_fixed_one(db):
    rows = [RNG.random(shape) for shape in [(2, 3, 4), (0, 3, 5), (1, 3, 0), (3, 3, 1)]]
    tensor = db.create_tensor("t", dims=("rows", None, 3, None), data=rows)
    assert [row.shape for row in tensor] == [row.shape for row in rows]
    assert np.array_equal(tensor[:].pad()[3, :, :, :1], rows[3])
    for wrong in (np.zeros((2, 2, 2)), np.zeros(3), 5):
        with pytest.raises(tw.SchemaError, match=r"give rows of the shape \(None, 3, None\)"):
            tensor[0] = wrong


def test_ragged_strings_with_nulls(db):
    rows = [["a", "", "é\0"], None, [], ["b"]]
    tensor = db.create_tensor("t", "string", ("rows", None), data=rows, nullable=True)
    assert tensor[:].tolist() == rows and tensor[1] is None
    assert db.create_tensor("copy", data=tensor)[::-1].tolist() == rows[::-1]
    assert db.create_tensor("inferred", data=rows)[:].tolist() == rows


def test_nullable_rows(db):
    db.create_tensor("id", "int8", ("rows",))
    pairs = db.create_tensor("pairs", "int64", ("rows", 2), nullable=True)
    names = db.create_tensor("names", "string", ("rows",), nullable=True)
    db.append("rows", {"id": [0, 1], "pairs": [[1, 2], None], "names": [None, ""]})
    db.append("rows", {"id": [2]})
    db.append("rows", {"id": [3], "pairs": [None], "names": [None]})
    assert pairs[:].tolist() == [[1, 2], [None, None], [None, None], [None, None]]
    assert pairs[1, 0] is np.ma.masked and names[:].tolist() == [None, "", None, None]
    pairs[0] = None
    pairs[2, 1] = 9
    assert pairs[:3].tolist() == [[None, None], [None, None], [0, 9]]
    assert db.select(pairs.is_null()).positions("rows").tolist() == [0, 1, 3]
    for key, values in [(2, [1, None]), (np.s_[2, :1], None)]:
        with pytest.raises(tw.SchemaError, match="row"):
            pairs[key] = values
    with pytest.raises(tw.SchemaError, match="has nulls"):
        np.asarray(pairs)


def test_sparse_grows_along_both_axes(db):
    db.create_dimension("genes")
    model = (RNG.random((9, 7)) * (RNG.random((9, 7)) < 0.4)).astype("float32")
    tensor = db.create_tensor("x", dims=("rows", "genes"), data=sparse.coo_array(model[:5, :4]))
    db.append("genes", {"x": sparse.csc_matrix(model[:5, 4:])})
    db.append("rows", {"x": model[5:]})
    tensor[2] = model[2] = 0
    tensor[:, 5] = model[:, 5] = np.arange(9)
    tensor.oindex[[7, 1], [3, 0]] = sparse.eye_array(2)
    model[np.ix_([7, 1], [3, 0])] = np.eye(2)
    for _ in range(2):
        found = tensor.oindex[[8, 1, 1], [6, 0, 5, 0]]
        assert isinstance(found, sparse.csr_array) and found.has_canonical_format
        assert np.array_equal(found.toarray(), model[np.ix_([8, 1, 1], [6, 0, 5, 0])])
        assert np.array_equal(tensor[:].toarray(), model)
        assert np.array_equal(tensor[3].toarray(), model[3]) and tensor[4, 5] == 4
        assert tensor[:0].shape == (0, 7) and tensor[:, :0].shape == (9, 0)
        db.compact()


def test_sparse_columns_past_32_bits(db):
    db.create_dimension("features")
    columns = [5, 2**31, 2**32 + 3]
    data = sparse.csr_array(([1, 2, 3], columns, [0, 1, 3]), shape=(2, 2**33))
    tensor = db.create_tensor("x", dims=("rows", "features"), data=data)
    assert tensor[::-1].indices.tolist() == [2**31, 2**32 + 3, 5]
    assert tensor[1, 2**32 + 3] == 3


def test_sparse_counts_past_32_bits_keep_wide_offsets(db):
    kind = db.create_tensor("x", "int8", (2, 2**30), sparse=True)._look(lambda _, node: node.kind)
    offsets, count = np.array([0, 2**31, 2**32 + 2]), 2**32 + 2
    planes = np.broadcast_to(np.int64(0), count), np.broadcast_to(np.int8(1), count)
    found = kind.assemble({"values": ((2, 2**30), offsets, planes)})
    assert found.indptr.tolist() == offsets.tolist()


def test_sparse_duplicates_add_up_and_the_input_is_left_alone(db):
    data = sparse.csr_array(([1, 2, 4], [2, 0, 2], [0, 3]), shape=(1, 3))
    assert db.create_tensor("x", data=data)[:].toarray().tolist() == [[2, 0, 5]]
    assert data.indices.tolist() == [2, 0, 2]


def test_png_is_lossless_and_files_are_kept_as_they_are(db):
    pixels = RNG.integers(256, size=(3, 8, 6, 3), dtype=np.uint8)
    db.create_tensor("id", "int8", ("rows",))
    tensor = db.create_tensor("t", "uint8", ("rows", 8, 6, 3), codec="png", nullable=True)
    file = file_of(pixels[2], "PNG")
    db.append("rows", {"id": [0, 1, 2, 3], "t": [pixels[0], pixels[1], file, None]})
    db.compact()
    assert np.array_equal(tensor[:3], pixels) and tensor[3].mask.all()
    assert np.array_equal(tensor[1:3, 2:5, ::-1, 0], pixels[1:3, 2:5, ::-1, 0])
    assert tensor.encoded[2:].tolist() == [file, None]
    tensor[0, 0] = 0
    assert not tensor[0, 0].any() and np.array_equal(tensor[0, 1:], pixels[0, 1:])


def test_jpegs_of_mixed_sizes(db):
    ramps = [np.indices(shape).sum(axis=0).astype(np.uint8) for shape in [(16, 24, 3), (9, 9)]]
    files = [file_of(ramp, "JPEG") for ramp in ramps]
    tensor = db.create_tensor("t", "uint8", ("rows", None, None, 3), codec="jpeg")
    db.append("rows", {"t": [*files, ramps[0]]})
    assert tensor[:].shapes.tolist() == [[16, 24, 3], [9, 9, 3], [16, 24, 3]]
    assert np.array_equal(tensor[1], Image.open(io.BytesIO(files[1])).convert("RGB"))
    assert np.abs(tensor[2].astype(int) - ramps[0]).max() <= 3
    assert tensor.encoded[0] == files[0]
    copy = db.create_tensor("copy", dims=tensor.dims, data=tensor, codec="jpeg")
    assert copy.encoded[:].tolist() == tensor.encoded[:].tolist()


@pytest.mark.parametrize(
    "image",
    [
        b"not an image",
        file_of(np.zeros((4, 4), np.uint8), "PNG")[:-15],
        file_of(np.zeros((4, 5), np.uint8), "PNG"),
        file_of(np.zeros((4, 4, 3), np.uint8), "PNG"),
        np.full((4, 4), 300),
    ],
    ids=["junk", "cut", "size", "colour", "range"],
)
def test_an_image_that_does_not_fit_is_refused(db, image):
    tensor = db.create_tensor("t", "uint8", ("rows", 4, 4), codec="png")
    with pytest.raises(tw.SchemaError, match="Cannot write to tensor 't'"):
        db.append("rows", {"t": [image]})
    assert len(tensor) == 0
