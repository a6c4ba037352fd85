"""The datasets that come registered."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tensorwell._catalog.entry import CatalogEntry
from tensorwell._dataset import dataset
from tensorwell._util.arrays import Array
from tensorwell._util.extras import require
from tensorwell.errors import FormatError, NotFoundError

_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_PARTS = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_CIFAR_FILES = tuple(name for part in _CIFAR_PARTS.values() for name in part)
_CIFAR_FOLDER = "cifar-10-batches-bin"
_CIFAR_ROW_BYTES = 1 + 3 * 32 * 32
_CIFAR_PART_BYTES = 10_000 * _CIFAR_ROW_BYTES
_DIGITS_FILE = "digits.csv.gz"
_IDX_FILES = tuple(
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
)
_IDX_UNPACKED = (_IDX_FILES, tuple(name.replace("-idx", ".idx") for name in _IDX_FILES))


def _find(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise NotFoundError(
        f"{str(folder)!r} has no file named {' or '.join(map(repr, names[:2]))}; give source= the "
        "folder that holds the dataset's original files."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise FormatError(f"{str(path)!r} cannot be read ({error}); get a new copy.") from None


def _idx(folder: Path, stem: str, rank: int) -> Array:
    names = [f"{stem}{joint}idx{rank}-ubyte{end}" for joint in "-." for end in (".gz", "")]
    path = _find(folder, names)
    (array,) = dataset(path)[:].values()
    if array.ndim != rank or array.dtype != np.uint8:
        raise FormatError(
            f"{str(path)!r} holds {array.dtype} of the shape {array.shape}, not uint8 with {rank} "
            "axes; give the dataset's original file."
        )
    return np.asarray(array)


def _mnist_like(folder: Path) -> dict[str, Any]:
    return {
        split: {
            "inputs": _idx(folder, f"{prefix}-images", 3)[..., None],
            "label": _idx(folder, f"{prefix}-labels", 1),
        }
        for split, prefix in {"train": "train", "test": "t10k"}.items()
    }


def _cifar_files(folder: Path) -> dict[str, bytes]:
    names = _CIFAR_FILES
    path = _find(folder, [_CIFAR_ARCHIVE, names[0], f"{_CIFAR_FOLDER}/{names[0]}"])
    if path.name != _CIFAR_ARCHIVE:
        paths = [_find(path.parent, [name]) for name in names]
        with _reading(path.parent):
            return {part.name: part.read_bytes() for part in paths}
    found = {}
    # Members are read into memory and never unpacked, so their paths lead nowhere.
    with _reading(path), gzip.open(path) as packed, tarfile.open(None, "r|", packed) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                if member.size > _CIFAR_PART_BYTES:
                    raise ValueError(f"{name} has {member.size} bytes, over {_CIFAR_PART_BYTES}")
                found[name] = file.read()
        while packed.read(1 << 20):  # gzip's checksum comes last.
            pass
        if absent := [name for name in names if name not in found]:
            raise ValueError(f"it lacks {absent[0]}, which CIFAR-10's binary form has")
    return found


def _cifar10(folder: Path) -> dict[str, Any]:
    files = _cifar_files(folder)
    for name, data in files.items():
        if not data or len(data) % _CIFAR_ROW_BYTES:
            raise FormatError(
                f"{name!r} in {str(folder)!r} has {len(data)} bytes, which are not whole rows of "
                f"{_CIFAR_ROW_BYTES}; get a new copy of CIFAR-10's binary form."
            )
    splits = {}
    for split, names in _CIFAR_PARTS.items():
        data = b"".join(files.pop(name) for name in names)
        rows = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_ROW_BYTES)
        images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits[split] = {"inputs": np.ascontiguousarray(images), "label": rows[:, 0].copy()}
    return splits


def _digits(folder: Path | None) -> dict[str, Any]:
    if folder is None:
        bundled = require("sklearn.datasets", "digits", "The digits dataset").load_digits()
        images, labels = bundled.images.astype(np.uint8), bundled.target.astype(np.uint8)
    else:
        path = _find(folder, [_DIGITS_FILE, _DIGITS_FILE.removesuffix(".gz")])
        with _reading(path):
            table = np.loadtxt(path, np.uint8, delimiter=",", ndmin=2)
            images, labels = table[:, :-1].reshape(len(table), 8, 8), table[:, -1]
    held_out = np.arange(len(labels)) % 5 == 4
    return {
        split: {"inputs": images[rows, :, :, None], "label": labels[rows]}
        for split, rows in {"train": ~held_out, "test": held_out}.items()
    }


def _idx_files(*checksums: str) -> dict[str, str]:
    return dict(zip((f"{name}.gz" for name in _IDX_FILES), checksums, strict=True))


# The addresses and checksums are those that TensorFlow Datasets records.
BUILTIN = [
    CatalogEntry(
        "mnist",
        _mnist_like,
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        num_classes=10,
        unpacked=_IDX_UNPACKED,
    ),
    CatalogEntry(
        "fashion_mnist",
        _mnist_like,
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        num_classes=10,
        unpacked=_IDX_UNPACKED,
        repacked=(  # Debian's dataset-fashion-mnist
            "b0564c3eedabfbf835052cff8503ea422014ce006caf5b757f851416ee8300c7",
            "0ae29f65d86684f32d1b9c85147786c547b9c6aebcaf235f0400a0cce308b056",
            "cc1d090a38ace84dfa1aa66e3ada7c336ef481a96936906477e6dd344da56eaa",
            "8d3605d196f4be44669e46906da9733c8131fef761fdbfec72c424d5222f1a05",
        ),
    ),
    CatalogEntry(
        "cifar10",
        _cifar10,
        "https://www.cs.toronto.edu/~kriz/",
        {_CIFAR_ARCHIVE: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        num_classes=10,
        unpacked=(_CIFAR_FILES, tuple(f"{_CIFAR_FOLDER}/{name}" for name in _CIFAR_FILES)),
    ),
    CatalogEntry(
        "digits",
        _digits,
        files={_DIGITS_FILE: None},
        num_classes=10,
        maximum=16,
        unpacked=((_DIGITS_FILE.removesuffix(".gz"),),),
        bundled=True,
    ),
]
