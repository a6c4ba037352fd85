"""Which format a path holds: by its ending, or else by its content."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from tensorwell._sources.files.base import reading
from tensorwell.errors import FormatError

#: Each format's module in this package.
FORMATS = {
    "arrow": "ipc",
    "h5ad": "h5ad",
    "hdf5": "hdf5",
    "idx": "idx",
    "image_folder": "image_folder",
    "loom": "loom",
    "npy": "npy",
    "npz": "npz",
    "parquet": "parquet",
    "petastorm": "parquet",
    "text": "text",
    "tiledb": "tiledb",
    "zarr": "zarr",
}
#: Other names that `format=` takes.
ALIASES = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt", "jsonl", "ndjson"], "text"),
    **dict.fromkeys(["feather", "ipc", "arrows"], "arrow"),
    **dict.fromkeys(["h5", "hdf", "he5", "nc4"], "hdf5"),
    **dict.fromkeys(["pq", "parq"], "parquet"),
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
_FILES_TO_JUDGE_BY = 2000


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def ending_of(path: str) -> str:
    """The last ending in lower case, without its dot or a ".gz" after it."""
    return os.path.splitext(path.rstrip("/").lower().removesuffix(".gz"))[1][1:]


def is_hidden(name: str) -> bool:
    """Whether Spark, Hive and the shell would pass over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def format_by_name(path: str) -> str | None:
    ending = ending_of(path)
    if IDX_NAME.search(path):
        return "idx"
    return ending if ending in FORMATS else ALIASES.get(ending)


def detect_format(paths: Sequence[str]) -> str:
    """The one format of all `paths`. Raises `FormatError` if there is none."""
    found = {_format_of(path): path for path in paths}
    if len(found) > 1:
        listed = " and ".join(f"{path!r} is {name}" for name, path in found.items())
        raise FormatError(f"The files differ in format: {listed}; open each kind on its own.")
    return next(iter(found))


def _format_of(path: str) -> str:
    if is_url(path):
        return format_by_name(path) or "parquet"
    with reading(path):
        if os.path.isdir(path):
            name = _folder_format(path)
        else:
            # In a folder a .json file is mostly metadata, so only one that is named is data.
            by_name = "text" if ending_of(path) == "json" else format_by_name(path)
            name = by_name or _format_by_content(path)
    if name is None:
        raise FormatError(
            f"Cannot tell the format of {path!r} from its name or its content; "
            f"give format= as one of {', '.join(FORMATS)}."
        )
    return name


def _format_by_content(path: str) -> str | None:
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


def _folder_format(folder: str) -> str | None:
    entries = set(os.listdir(folder))
    if entries & ZARR_MARKS:
        return "zarr"
    if entries & {"__schema", "__array_schema.tdb", "__tiledb_group.tdb", "__group"}:
        return "tiledb"
    if "tensorwell.json" in entries:
        raise FormatError(f"{folder!r} is a Tensorwell database; open it with tw.open.")
    if entries & {"_common_metadata", "_metadata"}:
        return "parquet"
    if any(IDX_NAME.search(name) and ending_of(name) != "idx" for name in entries):
        return "idx"
    if any(name.endswith(".zarr") for name in entries):
        raise FormatError(f"{folder!r} holds Zarr stores; name them, as in '{folder}/*.zarr'.")
    files = list(islice(walk_files(folder), _FILES_TO_JUDGE_BY))
    votes = ["image_folder" if ending_of(f) in IMAGE_ENDINGS else format_by_name(f) for f in files]
    # Notes and label lists often lie beside the data, so text wins only when it is alone.
    binary = [vote for vote in votes if vote not in (None, "text")]
    if binary:
        return max(sorted(set(map(str, binary))), key=binary.count)
    if "text" in votes:
        return "text"
    return _format_by_content(files[0]) if files else None


def files_of(paths: Sequence[str], format: str) -> list[str]:
    """`paths`, each folder replaced by the files of that format under it."""
    files: list[str] = []
    for path in paths:
        if format in ("zarr", "tiledb") or not os.path.isdir(path):
            files.append(path)
            continue
        found = [
            f for f in walk_files(path) if (format_by_name(f) or _format_by_content(f)) == format
        ]
        if not found:
            raise FormatError(f"The folder {path!r} holds no {format} files; check the path.")
        files += found
    return files


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """Sorts "part-2" before "part-10"."""
    return [(text, int(n or -1), n) for text, n in re.findall(r"([^0-9]*)([0-9]*)", name)]


def walk_files(folder: str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files under `folder` that are not hidden, in natural order. Links are followed."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        if not is_hidden(entry.name):
            if entry.is_dir():
                yield from walk_files(entry.path, _above | {real})
            else:
                yield entry.path
