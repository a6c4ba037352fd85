import gzip
import struct

import numpy as np
import pytest

import tensorwell as tw
from tests.formats.support import check, cut, dims_of, ingested, refuses, warns_of_exact_shuffle

CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
IMAGES = np.random.default_rng(0).integers(256, size=(9, 4, 5), dtype="u1")
LABELS = np.arange(9, dtype="u1")


def write(path, array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    data = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_mnist(folder, ending=".gz"):
    for split, rows in (("train", slice(6)), ("t10k", slice(6, None))):
        write(folder / f"{split}-images-idx3-ubyte{ending}", IMAGES[rows])
        write(folder / f"{split}-labels-idx1-ubyte{ending}", LABELS[rows])
    return folder


@pytest.mark.parametrize("name", ["values.idx", "values.idx.gz", "values"])
@pytest.mark.parametrize("dtype", CODES)
def test_every_type(tmp_path, name, dtype):
    array = (np.arange(24) - 3).astype(dtype).reshape(4, 3, 2)
    assert check(write(tmp_path / name, array), {"values": array}).schema["values"].dtype == dtype


def test_a_folder_has_splits(tmp_path):
    write_mnist(write_mnist(tmp_path), "")
    check(tmp_path, {"image": IMAGES[6:], "label": LABELS[6:]}, split="test")
    batch = tw.dataset(tmp_path, ["train/image", "train/label"])[[5]]
    assert batch["train/label"] == [5] and (batch["train/image"] == IMAGES[5]).all()
    with pytest.raises(tw.SchemaError, match=r"'test', 'train'.*split="):
        tw.dataset(tmp_path)
    with pytest.raises(tw.NotFoundError, match="did you mean 'train'"):
        tw.dataset(tmp_path, split="trian")


def test_a_list_of_images_and_labels(tmp_path):
    paths = sorted(write_mnist(tmp_path).glob("train-*"))
    assert not warns_of_exact_shuffle(check(paths, {"image": IMAGES[:6], "label": LABELS[:6]}))


def test_labels_of_another_length_are_refused(tmp_path):
    write(write_mnist(tmp_path) / "train-labels-idx1-ubyte.gz", LABELS[:5])
    with pytest.raises(tw.FormatError, match="6 in 'image'; 5 in 'label'"):
        tw.dataset(tmp_path, split="train")
    with ingested(tmp_path, split="train", like="image") as db:
        assert dims_of(db) == {"image": ("rows", 4, 5), "label": (5,)}


@pytest.mark.parametrize("name", ["a-idx3-ubyte", "a-idx3-ubyte.gz"])
@pytest.mark.parametrize("keep", [0, 0.02, 0.6, 0.99])
def test_cut_files(tmp_path, name, keep):
    cut(write(tmp_path / name, IMAGES), keep)
    refuses(tmp_path / name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_header_that_does_not_match(tmp_path, pack):
    path = tmp_path / "a.idx"
    for data in (b"\0\0\x08\x02" + b"\xff" * 8, b"\0\0\x08\x01\0\0\0\x01ab", b"<html>Not found"):
        path.write_bytes(pack(data))
        refuses(path)


def test_a_wrong_gzip_checksum_is_found_by_any_read(tmp_path):
    path = write(tmp_path / "a.idx.gz", IMAGES)
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    refuses(path, "CRC")
    with pytest.raises(tw.FormatError, match="CRC"):
        tw.dataset(path)[[0]]
