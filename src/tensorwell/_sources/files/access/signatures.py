"""The endings and first bytes by which a file of each format is known."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress

from tensorwell._sources.files.access.paths import ending_of, walk_files
from tensorwell.errors import FormatError

#: Each has a module of that name in `formats`.
FORMATS = (
    "arrow", "h5ad", "hdf5", "idx", "image_folder", "loom", "npy", "npz", "parquet", "text",
    "tiledb", "zarr",
)  # fmt: skip
#: Other names that `format=` takes.
ALIASES = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt", "jsonl", "ndjson"], "text"),
    **dict.fromkeys(["feather", "ipc", "arrows"], "arrow"),
    **dict.fromkeys(["h5", "hdf", "he5", "nc4"], "hdf5"),
    **dict.fromkeys(["pq", "parq", "petastorm"], "parquet"),
    "images": "image_folder",
    "anndata": "h5ad",
}
IMAGE_ENDINGS = {"png", "jpg", "jpeg", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"}
ZARR_MARKS = {"zarr.json", ".zarray", ".zgroup"}
GZIP_MAGIC = b"\x1f\x8b"
IDX_NAME = re.compile(r"[-._]idx\d*([-._][a-z0-9]+)?(\.gz)?$", re.IGNORECASE)

_MAGIC = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF\r\n\x1a\n": "hdf5",
}
_IDX_HEADER = re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x20]")


def format_by_name(path: str) -> str | None:
    ending = ending_of(path)
    if IDX_NAME.search(path):
        return "idx"
    return ending if ending in FORMATS else ALIASES.get(ending)


def format_by_content(path: str) -> str | None:
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, 16)
    if head.startswith(b"PK\x03\x04") and b".npy" in head[:512]:
        return "npz"
    if _IDX_HEADER.match(head):
        return "idx"
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def files_of(paths: Sequence[str], format: str) -> list[str]:
    """`paths`, each folder replaced by the files of that format under it."""
    files: list[str] = []
    for path in paths:
        if format in ("zarr", "tiledb") or not os.path.isdir(path):
            files.append(path)
            continue
        found = [
            f for f in walk_files(path) if (format_by_name(f) or format_by_content(f)) == format
        ]
        if not found:
            raise FormatError(f"The folder {path!r} holds no {format} files; check the path.")
        files += found
    return files
