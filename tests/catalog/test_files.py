"""The original files of the datasets that come registered."""

import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tensorwell as tw
from tensorwell import catalog
from tests.catalog.conftest import write_idx
from tests.frameworks.support import FASHION_MNIST

CIFAR_NAMES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]


def whole_test_split(name, **options):
    batches = list(catalog.load(name, batch_size=512, **options).test)
    return [np.concatenate([b[field][b["mask"]] for b in batches]) for field in ("inputs", "label")]


@pytest.mark.filterwarnings("error")
def test_fashion_mnist_from_debian():
    inputs, labels = whole_test_split("fashion_mnist", source=FASHION_MNIST)
    packed = Path(FASHION_MNIST, "t10k-images-idx3-ubyte.gz").read_bytes()
    pixels = np.frombuffer(gzip.decompress(packed), np.uint8, offset=16)
    np.testing.assert_array_equal(inputs, pixels.reshape(10_000, 28, 28, 1) / np.float32(255))
    assert np.bincount(labels).tolist() == [1000] * 10
    assert catalog.load("fashion_mnist", batch_size=8).meta["num_train_examples"] == 60_000


def test_unpacked_idx_files(files):
    for path in list(files.iterdir()):
        (files / path.stem.replace("-idx3", ".idx3")).write_bytes(
            gzip.decompress(path.read_bytes())
        )
        path.unlink()
    assert whole_test_split("mnist", source=files)[1].tolist() == [row % 10 for row in range(21)]


def damage_checksum(path):
    data = bytearray(path.read_bytes())
    data[-8] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (Path.unlink, tw.NotFoundError, "no file named 't10k-labels-idx1-ubyte.gz'"),
        (lambda path: path.write_bytes(path.read_bytes()[:-15]), tw.FormatError, "t10k-labels"),
        (damage_checksum, tw.FormatError, "t10k-labels"),
        (lambda path: path.write_text("<html>Moved</html>"), tw.FormatError, "t10k-labels"),
        (lambda path: write_idx(path, np.zeros((21, 2))), tw.FormatError, r"shape \(21, 2\)"),
        (lambda path: write_idx(path, np.zeros(20)), tw.SchemaError, "'test' split.*20"),
        (lambda path: write_idx(path, np.full(21, 10)), tw.SchemaError, "has the label 10"),
    ],
)
def test_bad_idx_files_are_named(files, damage, error, message):
    damage(files / "t10k-labels-idx1-ubyte.gz")
    with pytest.raises(error, match=message):
        catalog.load("mnist", batch_size=8, source=files)


def cifar_parts():
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    planes = [b"".join(image[..., colour].tobytes() for colour in range(3)) for image in images]
    data = b"".join(bytes([9 - row]) + plane for row, plane in enumerate(planes))
    return images, dict.fromkeys(CIFAR_NAMES, data)


def write_archive(folder, parts):
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name, data in parts.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return folder / "cifar-10-binary.tar.gz"


@pytest.mark.parametrize("form", ["archive", "url", "file url", "unpacked", "inner folder"])
def test_cifar10(files, server, form):
    images, parts = cifar_parts()
    inner = files / "cifar-10-batches-bin"
    if form in ("unpacked", "inner folder"):
        inner.mkdir()
        for name, data in parts.items():
            (inner / name).write_bytes(data)
    else:
        write_archive(files, parts | {"readme.html": b"text"})
    sources = {"url": server.url, "file url": f"{server.url}cifar-10-binary.tar.gz"}
    source = (sources | {"inner folder": inner}).get(form, files)
    inputs, labels = whole_test_split("cifar10", source=source)
    np.testing.assert_array_equal(inputs, images / np.float32(255))
    assert labels.tolist() == [9, 8, 7, 6]
    assert catalog.load("cifar10", batch_size=2, source=source).meta["num_train_examples"] == 20


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({"test_batch.bin": None}, None, "lacks test_batch.bin"),
        ({"data_batch_2.bin": b"short"}, None, "not whole rows"),
        ({"data_batch_2.bin": bytes(3073 * 10_001)}, None, "over 30730000"),
        ({}, damage_checksum, "cannot be read"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:5000]), "cannot be read"),
    ],
    ids=["absent", "short", "long", "checksum", "cut"],
)
def test_bad_cifar_archives(files, changes, damage, message):
    parts = {name: data for name, data in (cifar_parts()[1] | changes).items() if data}
    archive = write_archive(files, parts)
    if damage:
        damage(archive)
    with pytest.raises(tw.FormatError, match=message):
        catalog.load("cifar10", batch_size=2, source=files)


def test_digits_from_scikit_learn_or_its_file():
    import sklearn.datasets

    digits = sklearn.datasets.load_digits()
    for source in (None, Path(sklearn.datasets.__file__).with_name("data")):
        inputs, labels = whole_test_split("digits", source=source)
        np.testing.assert_array_equal(inputs[..., 0], digits.images[4::5] / 16)
        np.testing.assert_array_equal(labels, digits.target[4::5])
    meta = catalog.load("digits", batch_size=8).meta
    assert (meta["num_train_examples"], meta["num_eval_examples"]) == (1438, 359)


@pytest.mark.parametrize("absent", [404, 403])
def test_a_url_may_hold_unzipped_files_under_any_name(server, files, absent):
    (folder := files / "données brutes").mkdir()
    for path in files.glob("*.gz"):
        (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    server.before_reply = lambda h: h.path.endswith(".gz") and not h.send_error(absent)
    data = catalog.load("mnist", batch_size=21, source=server.url + folder.name)
    assert next(iter(data.test))["label"].tolist() == [row % 10 for row in range(21)]


@pytest.mark.parametrize("inside", [".", "cifar-10-batches-bin"])
def test_a_url_may_hold_the_unpacked_cifar_archive(server, files, inside):
    (files / inside).mkdir(exist_ok=True)
    for label, name in enumerate(CIFAR_NAMES):
        (files / inside / name).write_bytes(bytes([label]) * 3073)
    data = catalog.load("cifar10", batch_size=5, source=server.url)
    assert sorted(next(data.train)["label"]) == [0, 1, 2, 3, 4]
