import os
import pickle

import numpy as np
import pytest

import tensorwell as tw
from tests.images.samples import by_pillow, picture, saved

PNG, JPEG = saved(picture(), "PNG"), saved(picture(), "JPEG")


def test_subfolders_are_classes_and_stray_files_are_passed_over(folder, db):
    images = {"dog/10.JPG": JPEG, "dog/9.png": PNG, "cat/old/_DSC1.jpeg": JPEG, "cat/a.jpg": PNG}
    stray = ["cat/._a.jpg", "cat/Thumbs.db", "README.txt", "__MACOSX/cat/a.jpg", "notes/a.txt"]
    root = folder(images | dict.fromkeys(stray, b"junk"))
    dataset = tw.dataset(root)
    batch = pickle.loads(pickle.dumps(dataset))[:]
    assert batch["path"].tolist() == ["cat/a.jpg", "cat/old/_DSC1.jpeg", "dog/9.png", "dog/10.JPG"]
    assert batch["label"].tolist() == [0, 0, 1, 1]
    assert dataset.schema["image"] == tw.Field("uint8", (24, 31, 3))
    np.testing.assert_array_equal(
        batch["image"], [by_pillow(images[p], "RGB") for p in batch["path"]]
    )
    db.ingest(root)
    assert dict(db.attrs) == {"classes": ["cat", "dog"]}
    assert list(db["image"].encoded[:]) == [images[path] for path in batch["path"]]


def test_mixed_sizes_are_ragged_and_grey_joins_colour(folder):
    files = {
        "a/1.png": saved(picture(5, 7), "PNG", "L"),
        "a/2.png": saved(picture(9, 4), "PNG", "RGBA"),
        "b/3.jpg": JPEG,
    }
    for channels, mode in [(None, "RGB"), (1, "L")]:
        dataset = tw.dataset(folder(files), channels=channels)
        assert dataset.schema["image"] == tw.Field("uint8", (None, None, len(mode)))
        for pixels, data in zip(dataset[:]["image"], files.values(), strict=True):
            np.testing.assert_array_equal(pixels, by_pillow(data, mode))
        assert len(dataset[:0]["image"]) == 0


@pytest.mark.parametrize("format", ["BMP", "GIF", "TIFF", "WEBP", "PPM"])
def test_other_formats_become_png_with_the_same_pixels(folder, db, format):
    data = saved(picture(), format)
    assert len(db.ingest(folder({f"a/1.{format}": data, "a/2.jpg": data}))) == 2
    for stored in db["image"].encoded[:]:
        assert stored.startswith(b"\x89PNG")
        np.testing.assert_array_equal(by_pillow(stored, "RGB"), by_pillow(data, "RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_kept(folder, format):
    deep = np.array([[0, 300, 65535]], np.uint16)
    # Older Pillows write a 16-bit PPM only from 32-bit pixels.
    file = saved(deep.astype(np.int32) if format == "PPM" else deep, format)
    dataset = tw.dataset(folder({f"1.{format}": file}))
    assert list(dataset.schema) == ["image", "path"]
    np.testing.assert_array_equal(dataset[:]["image"][0, ..., 0], deep, strict=True)


def test_splits_become_workspaces_with_one_numbering(folder, db):
    names = ["train/cat/1.png", "train/dog/1.png", "val/dog/1.png", "test/1.png"]
    root = folder(dict.fromkeys(names, PNG))
    db.ingest(root)
    assert tw.dataset(root, split="val")[:]["label"].tolist() == db["val/label"][:].tolist() == [1]
    assert dict(db["val"].attrs) == dict(db["train"].attrs) == {"classes": ["cat", "dog"]}
    assert "label" not in db["test"].tensors


def test_classes_can_be_numbered_by_the_caller(folder):
    root = folder({"cat/1.png": PNG, "dog/1.png": PNG})
    assert tw.dataset(root, classes=["dog", "ant", "cat"])[:]["label"].tolist() == [2, 0]
    with pytest.raises(tw.SchemaError, match="'cat'"):
        tw.dataset(root, classes=["dog"])


@pytest.mark.parametrize(
    "stray", ["a/2.HEIC", "logo.png", "labels.csv", "a/1.txt", "a/1.xml", "a/clip.mp4"]
)
def test_a_file_that_would_be_left_out_is_named(folder, stray):
    root = folder({"a/1.png": PNG, "a/3.png": PNG, stray: PNG})
    with pytest.raises(tw.FormatError, match=rf"ignore=\['{stray}'\]"):
        tw.dataset(root)
    assert len(tw.dataset(root, ignore=stray)) == 2


@pytest.mark.parametrize(
    "data",
    [b"", b"<html>", JPEG[:-50], PNG[:200] + b"\0" * 8 + PNG[208:], saved(picture(), "BMP")[:-99]],
    ids=["empty", "web page", "cut", "damaged inside", "cut bitmap"],
)
def test_a_damaged_file_is_named_or_skipped(folder, db, data):
    root = folder({"a/good.png": PNG, "a/bad.jpg": data})
    with pytest.raises(tw.FormatError, match=r"bad\.jpg.*skip_damaged=True"):
        db.ingest(root)
    with pytest.warns(UserWarning, match=r"bad\.jpg"):
        assert tw.dataset(root, skip_damaged=True)[:]["path"].tolist() == ["a/good.png"]


def test_a_large_cut_file_is_found_from_its_ends(folder):
    large = saved(picture(500, 500), "PNG")
    assert tw.dataset(folder({"a/1.png": large})).schema["image"].shape == (500, 500, 3)
    with pytest.raises(tw.FormatError, match="cut short"):
        tw.dataset(folder({"a/1.png": large[:-100]}))


def test_links_are_followed_once(folder):
    root = folder({"a/1.png": PNG})
    os.symlink(root, root / "a" / "loop")
    os.symlink(root / "a", root / "b")
    assert tw.dataset(root)[:]["path"].tolist() == ["a/1.png", "b/1.png"]


def test_an_import_keeps_the_bytes_and_reads_as_the_folder_does(folder, db):
    files = {
        "a/deep.png": saved(np.array([[0, 300, 65535]], np.uint16), "PNG"),
        "a/grey.JPG": saved(picture(5, 7), "JPEG", "L"),
        "b/alpha.png": saved(picture(9, 4), "PNG", "RGBA"),
        "b/print.jpg": saved(picture(), "JPEG", "CMYK"),
    }
    root = folder(files)
    db.ingest(root, bits=8)
    assert list(db["image"].encoded[1:]) == list(files.values())[1:]
    assert (db.attrs["classes"], db["label"][:].tolist()) == (["a", "b"], [0, 0, 1, 1])
    assert db["image"][:].tolist() == tw.dataset(root, bits=8)[[0, 1, 2, 3]]["image"].tolist()
    assert db["image"][0][0, :, 0].tolist() == [0, 1, 255]


def test_damage_found_during_an_import_leaves_the_database_unchanged(folder, db):
    with pytest.raises(tw.FormatError, match=r"bad\.png"):
        db.ingest(folder({"a/1.png": PNG, "b/bad.png": PNG[:200] + b"\0" * 8 + PNG[208:]}))
    assert (db.version, list(db.tensors)) == (0, [])
