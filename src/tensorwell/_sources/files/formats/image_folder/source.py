"""The images of one split, as a source."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple

import numpy as np

from tensorwell._core.values import images
from tensorwell._core.values.columns import Batch, Column
from tensorwell._core.values.dtypes import STRING, Ints
from tensorwell._core.values.field import Field
from tensorwell._core.values.ragged import Ragged
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.common.source import STREAM_BYTES, FileSource
from tensorwell._sources.files.formats.image_folder.encoding import encoded_image, with_remedy
from tensorwell.errors import FormatError

_ROWS_PER_BATCH = 4096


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
                    batch["image"] = _first_files(self.files[start:stop])
                    stop = start + len(batch["image"])
                    # Damage inside a file shows only in decoding, and is best found now.
                    pairs = list(zip(self.files[start:stop], batch["image"], strict=True))
                    list(pool.map(_check_all, [pairs[at::workers] for at in range(workers)]))
                yield {
                    n: batch[n] if n == "image" else self._columns[n][start:stop] for n in fields
                }
                start = stop

    def _pixels(self, rows: Ints) -> Column:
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
