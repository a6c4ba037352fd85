"""Folders of images, with one subfolder for each class."""

import io
import mmap
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import numpy as np

from tensorwell._media import images
from tensorwell._model.field import BYTES, STRING, Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.ragged import Ragged
from tensorwell._sources.base import STREAM_BYTES, Contents, FileSource, OpenRequest
from tensorwell._sources.files import reading, walk_files
from tensorwell._sources.joining import is_split
from tensorwell._sources.registry import IMAGE_ENDINGS
from tensorwell._util.arrays import Ints
from tensorwell._util.extras import require
from tensorwell.errors import FormatError, SchemaError

_ROWS_PER_BATCH = 4096
_ENDINGS = tuple(f".{ending}" for ending in (*IMAGE_ENDINGS, "jpe", "jfif", "pbm", "avif"))
_UNREADABLE_ENDINGS = (".heic", ".heif", ".jxl", ".jp2", ".dcm", ".exr")
_KEPT_AS_THEY_ARE = (b"\xff\xd8", b"\x89P")
# Named, because some of Pillow's other formats run outside programs.
_CONVERTED_FORMATS = ["BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
_LOSSLESS_MODES = {"1", "L", "LA", "P", "PA", "RGB", "RGBA", "I;16", "I;16B"}
_MAPPED_FROM_BYTES = 256 << 10


class Picture(NamedTuple):
    #: The path from the folder that was opened.
    name: str
    label: str | None
    info: images.ImageInfo


class ImageFolder(FileSource):
    def __init__(
        self, root: str, pictures: list[Picture], field: Field, codec: str, classes: list[str]
    ) -> None:
        schema = {"image": field, "label": Field("int64"), "path": Field("string")}
        files = [os.path.join(root, picture.name) for picture in pictures]
        super().__init__(files, schema, len(pictures))
        self.images = {"image": codec}
        self._shapes = np.array([(p.info.height, p.info.width, field.shape[2]) for p in pictures])
        self._columns = {"path": np.array([_printable(p.name) for p in pictures], STRING)}
        if pictures[0].label is None:
            del self.schema["label"]
        else:
            numbers: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
            self._columns["label"] = np.array([numbers[p.label] for p in pictures], np.int64)
            self.attrs = {"classes": list(map(_printable, classes))}

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return {n: self._pixels(rows) if n == "image" else self._columns[n][rows] for n in fields}

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        if "image" not in fields:
            return 8 * len(rows)
        return int(self._shapes[rows].prod(axis=1).sum()) * self.schema["image"].dtype.itemsize

    def stream(self, fields: Sequence[str]) -> Iterator[Batch]:
        start = 0
        workers = min(8, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as pool:
            while start < len(self):
                stop = min(start + _ROWS_PER_BATCH, len(self))
                batch: Batch = {}
                if "image" in fields:
                    batch["image"] = np.fromiter(_first_files(self.files[start:stop]), BYTES)
                    stop = start + len(batch["image"])
                    # Damage inside a file shows only in decoding, and is best found now.
                    pairs = list(zip(self.files[start:stop], batch["image"], strict=True))
                    list(pool.map(_check_all, [pairs[at::workers] for at in range(workers)]))
                yield {
                    n: batch[n] if n == "image" else self._columns[n][start:stop] for n in fields
                }
                start = stop

    def _pixels(self, rows: Ints) -> Rows:
        field, shapes = self.schema["image"], self._shapes[rows]
        values = np.empty(shapes.prod(axis=1).sum(), field.dtype)
        start = 0
        for row, shape in zip(rows.tolist(), shapes.tolist(), strict=True):
            path, out = self.files[row], values[start : start + prod(shape)]
            with reading(path):
                data = encoded_image(path)
                if images.probe(data)[1:3] != tuple(shape[:2]):
                    raise FormatError("The image changed its size after the folder was opened.")
                images.decode(data, shape[2], out=out)
            start += len(out)
        if field.ragged:
            return Ragged(values, shapes)
        return values.reshape(len(rows), *self._shapes[0])


def _first_files(paths: Sequence[str]) -> list[bytes]:
    """The encoded images at the start of `paths` that make up one batch."""
    batch, total = [], 0
    for path in paths:
        with reading(path):
            batch.append(encoded_image(path))
        if (total := total + len(batch[-1])) >= STREAM_BYTES:
            break
    return batch


def _check_all(files: list[tuple[str, bytes]]) -> None:
    for path, data in files:
        try:
            images.decode(data)
        except FormatError as error:
            raise with_remedy(FormatError(f"In {path!r}: {error}")) from None


def _printable(name: str) -> str:
    """A file name as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def open_format(
    request: OpenRequest,
    *,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    skip_damaged: bool = False,
) -> Contents:
    root = request.only_path("an image folder")
    if channels not in (None, 1, 2, 3, 4):
        raise SchemaError(
            f"An image cannot have {channels!r} channels; give channels=1, 2, 3 or 4."
        )
    if classes is not None and (isinstance(classes, str) or len(set(classes)) < len(classes)):
        raise SchemaError(f"The classes are {classes!r:.80}; give a list of distinct folder names.")
    # Reading a pipe or a device might never end. A broken link is reported as damage.
    paths = (p for p in walk_files(root, _is_clutter) if os.path.isfile(p) or not os.path.exists(p))
    found = [path.removeprefix(root).lstrip("/") for path in paths]
    _note_left_out(
        root,
        [n for n in found if n.lower().endswith(_UNREADABLE_ENDINGS)],
        "in a format that cannot be read",
    )
    splits = _splits(root, [name for name in found if name.lower().endswith(_ENDINGS)])
    labels = sorted({label for members in splits.values() for label in members.values() if label})
    names = labels if classes is None else list(classes)
    if unknown := set(labels) - set(names):
        raise SchemaError(f"{root!r} has the class {min(unknown)!r}; add it to classes=.")
    pictures = {
        split: _probed(root, members, skip_damaged)
        for split, members in splits.items()
        if request.split not in splits or split == request.split
    }
    infos = {picture.info for members in pictures.values() for picture in members}
    if not infos:
        raise FormatError(f"{root!r} holds no image that can be read; check the path.")
    field = _image_field(infos, channels)
    all_jpeg = all(info.format == "jpeg" for info in infos) and field.shape[2] in (1, 3)
    codec = "jpeg" if all_jpeg else "png"
    return {split: ImageFolder(root, p, field, codec, names) for split, p in pictures.items() if p}


def _is_clutter(name: str) -> bool:
    """Cameras name files "_DSC...", so here "_" hides nothing."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _splits(root: str, names: list[str]) -> dict[str, dict[str, str | None]]:
    """For each workspace, its files with their classes."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    has_splits = bool(tops) and all(is_split(top) for top in tops)
    splits: dict[str, dict[str, str | None]] = {}
    loose = []
    for name in names:
        folders = name.split("/")[:-1]
        if has_splits and not folders:
            loose.append(name)
            continue
        split = folders.pop(0) if has_splits else ""
        splits.setdefault(split, {})[name] = folders[0] if folders else None
    for split, members in splits.items():
        if any(members.values()):
            loose += [name for name, label in members.items() if label is None]
            labelled = ((name, label) for name, label in members.items() if label)
            splits[split] = dict(sorted(labelled, key=lambda item: item[1]))
    _note_left_out(root, loose, "outside the class folders")
    return splits


def _probed(root: str, members: dict[str, str | None], skip_damaged: bool) -> list[Picture]:
    pictures, damaged = [], []
    shared: dict[images.ImageInfo, images.ImageInfo] = {}
    for name, label in members.items():
        path = os.path.join(root, name)
        try:
            with reading(path, "an image"):
                info = probe_file(path)
                if skip_damaged:
                    images.decode(encoded_image(path))
            pictures.append(Picture(name, label, shared.setdefault(info, info)))
        except FormatError as error:
            if not skip_damaged:
                raise with_remedy(error) from None
            damaged.append(name)
    _note_left_out(root, damaged, "damaged")
    return pictures


def _image_field(infos: set[images.ImageInfo], channels: int | None) -> Field:
    """Colour if any image has it; alpha and 16 bits only if all do."""
    sizes = {(info.height, info.width) for info in infos}
    if channels is None:
        colour = any(info.channels >= 3 for info in infos)
        channels = (3 if colour else 1) + all(info.channels % 2 == 0 for info in infos)
    dtype = np.uint16 if all(info.dtype == np.uint16 for info in infos) else np.uint8
    return Field(dtype, (*(sizes.pop() if len(sizes) == 1 else (None, None)), channels))


def _note_left_out(root: str, names: list[str], why: str) -> None:
    if names:
        count = f"{len(names):,} images that are" if len(names) > 1 else "1 image that is"
        warnings.warn(f"Left out of {root!r}: {count} {why}, such as {names[0]!r}.", stacklevel=2)


def probe_file(path: str) -> images.ImageInfo:
    with open(path, "rb", buffering=0) as file:
        head = file.read(_MAPPED_FROM_BYTES)
        if not head.startswith(_KEPT_AS_THEY_ARE):
            return images.probe(encoded_image(path))
        if len(head) < _MAPPED_FROM_BYTES:
            return images.probe(head)
        # Only the two ends are touched. The map closes when its last view goes.
        return images.probe(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encoded_image(path: str) -> bytes:
    """The file's own bytes if it is a PNG or a JPEG, whatever its ending; else a new PNG."""
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    if data.startswith(_KEPT_AS_THEY_ARE):
        return data
    pillow = require("PIL.Image", "images", f"Reading {path!r}")
    pillow.init()
    try:
        image = pillow.open(
            io.BytesIO(data), formats=[f for f in _CONVERTED_FORMATS if f in pillow.OPEN]
        )
    except pillow.UnidentifiedImageError:
        found = f"starts with {data[:8]!r}" if data else "is empty"
        raise FormatError(f"The file is not an image: it {found}.") from None
    if image.format == "TIFF" and image.n_frames > 1:
        raise FormatError(f"The TIFF has {image.n_frames} pages; save each as a file of its own.")
    if image.mode == "I" and image.format == "PPM":
        return images.encode(np.asarray(image).astype(np.uint16), "png")
    if image.mode not in (*_LOSSLESS_MODES, "CMYK", "YCbCr"):
        raise FormatError(f"A PNG cannot hold pixels of the mode {image.mode}; save them as .npy.")
    if not image.mode.startswith("I;16"):
        base = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(base + "A" * image.has_transparency_data)
    return images.encode(np.asarray(image), "png")


def with_remedy(error: FormatError) -> FormatError:
    return FormatError(f"{error} Replace or remove the file, or give skip_damaged=True.")
