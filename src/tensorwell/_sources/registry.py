"""The registry of outside formats. Each has an entry here, and a module of its name in `formats`.

The module defines `open_format(request, *, option=default, ...) -> Contents`, and if the entry says
`writes`, `write(export, path, *, option=default, ...)`. It imports its library inside functions,
and runs that library's calls within `reading(path)`, so that damage becomes a `FormatError` that
names the file. For a parallel ingest it may define `files_apart` and `options_alone`, which
`_ray/files.py` describes.
"""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from tensorwell._sources.files import ending_of, walk_files
from tensorwell._sources.notes import NOTE_FILE
from tensorwell.errors import FormatError

IMAGE_ENDINGS = frozenset({"png", "jpg", "jpeg", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm"})
ZARR_MARKS = frozenset({"zarr.json", ".zarray", ".zgroup"})
GZIP_MAGIC = b"\x1f\x8b"
IDX_NAME = re.compile(r"[-._]idx\d*([-._][a-z0-9]+)?(\.gz)?$", re.IGNORECASE)


class Flag(NamedTuple):
    """An option of a reader, as the command line offers it."""

    flag: str
    type: Any
    value_name: str | None
    help: str


@dataclass(frozen=True)
class Format:
    name: str
    aliases: tuple[str, ...] = ()
    """Other endings of its files. `format=` takes these too."""
    _: KW_ONLY
    file_name: re.Pattern[str] | None = None
    """For files that are known by more than their ending."""
    magic: bytes | None = None
    """A pattern for a file's first bytes, once any gzip is undone."""
    marks: frozenset[str] = frozenset()
    """A folder that holds one of these is of this format."""
    member_endings: frozenset[str] = frozenset()
    """Endings of files that are its rows, rather than files of the format."""
    whole_folders: bool = False
    """Whether a folder's files are parts of one set of rows, and cannot be read apart."""
    ranged: bool = False
    """Whether its reader takes URLs and `storage_options`. Any other gets a local copy."""
    flags: Mapping[str, Flag] = field(default_factory=dict)
    panel: str = "Reading files"
    """Where the command's help shows the flags."""
    writes: bool = False
    writes_labels: bool = True
    """Whether an export of chosen fields also holds the labels of their dimensions."""

    @property
    def module(self) -> Any:
        return import_module(f"{__package__}.formats.{self.name}")


_LIKE = {
    "like": Flag("--like", str, "NAME", "Of arrays of several lengths, the one whose rows count.")
}
_ARRAYS = {
    "name": Flag("--name", str, "NAME", "The name for a lone array, such as a .npy file's.")
} | _LIKE
_LISTS = {
    "item_masks": Flag(
        "--item-mask", list[str], "NAME", "Mark the null items of this column's lists."
    )
}
_PARTITIONS = {
    "partition_root": Flag(
        "--partition-root", str, "FOLDER", "Below it, folders such as year=2024 become fields."
    )
}
_PARQUET = {"int96": Flag("--int96", str, "UNIT", "The unit for Parquet's INT96 times.")}
_LOOM = {"sparse": Flag("--sparse", bool, None, "Store a loom file's matrices as sparse.")}
_TILEDB = {
    "cells": Flag("--cells", bool, None, "Read a sparse TileDB array as a table of its cells.")
}
_TEXT = {
    "types": Flag("--type", list[str], "NAME=DTYPE", "A column's type. May be repeated."),
    "missing": Flag("--missing", list[str], "TEXT", "A cell that means null. May be repeated."),
    "dates": Flag("--dates", str, "ORDER", "day-first, month-first or year-first."),
    "decimal": Flag("--decimal", str, "MARK", "The decimal mark: a point or a comma."),
    "delimiter": Flag("--delimiter", str, "MARK", "One character, or tab or space."),
    "quote": Flag("--quote", str, "MARK", "The quote mark, or none."),
    "encoding": Flag("--encoding", str, "NAME", "Such as cp1252 or cp932."),
    "skip_rows": Flag("--skip-rows", int, "N", "The lines above the header."),
    "header_rows": Flag("--header-rows", int, "N", "0 if there is no header; 2 to skip units."),
    "skip_footer": Flag("--skip-footer", int, "N", "The lines of totals or notes at the end."),
    "pad_rows": Flag("--pad-rows", bool, None, "Fill out short rows with nulls."),
}
_IMAGES = {
    "channels": Flag("--channels", int, "N", "1 for grey, 3 for colour; 2 or 4 with alpha."),
    "classes": Flag("--class", list[str], "NAME", "Repeat it to number the classes yourself."),
    "skip_damaged": Flag("--skip-damaged", bool, None, "Leave out images that cannot be read."),
}

_ENTRIES = (
    Format("arrow", ("feather", "ipc", "arrows"), magic=rb"ARROW1|\xff{4}", flags=_LISTS),
    Format("h5ad", ("anndata",), writes=True),
    Format(
        "hdf5", ("h5", "hdf", "he5", "nc4"), magic=rb"\x89HDF\r\n\x1a\n", flags=_LIKE, writes=True
    ),
    Format(
        "idx",
        file_name=IDX_NAME,
        magic=rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x20]",
        whole_folders=True,
        flags=_ARRAYS,
    ),
    Format(
        "image_folder",
        ("images",),
        member_endings=IMAGE_ENDINGS,
        whole_folders=True,
        flags=_IMAGES,
        panel="Reading image folders",
    ),
    Format("loom", flags=_LOOM),
    Format(
        "npy",
        magic=rb"\x93NUMPY",
        marks=frozenset({NOTE_FILE}),
        flags=_ARRAYS,
        writes=True,
        writes_labels=False,
    ),
    Format(
        "npz",
        magic=rb"(?s)PK\x03\x04.{0,504}\.npy",
        flags=_ARRAYS,
        writes=True,
        writes_labels=False,
    ),
    Format(
        "parquet",
        ("pq", "parq", "petastorm"),
        magic=b"PAR1",
        marks=frozenset({"_common_metadata", "_metadata"}),
        ranged=True,
        flags=_PARQUET | _LISTS | _PARTITIONS,
        writes=True,
    ),
    Format(
        "text",
        ("csv", "tsv", "tab", "txt", "jsonl", "ndjson"),
        flags=_TEXT | _PARTITIONS,
        panel="Reading CSV, TSV and JSON Lines",
    ),
    Format(
        "tiledb",
        marks=frozenset({"__schema", "__array_schema.tdb", "__tiledb_group.tdb", "__group"}),
        whole_folders=True,
        flags=_ARRAYS | _TILEDB,
    ),
    Format("zarr", marks=ZARR_MARKS, whole_folders=True, flags=_ARRAYS, writes=True),
)
FORMATS = {entry.name: entry for entry in _ENTRIES}


def format_called(word: str) -> Format | None:
    return next((f for f in FORMATS.values() if word == f.name or word in f.aliases), None)


def format_by_name(path: str) -> str | None:
    named = (f for f in FORMATS.values() if f.file_name and f.file_name.search(path))
    found = next(named, None) or format_called(ending_of(path))
    return found.name if found else None


def format_by_content(path: str) -> str | None:
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, 16)
    return next((f.name for f in FORMATS.values() if f.magic and re.match(f.magic, head)), None)


def files_of(paths: Sequence[str], format: str) -> list[str]:
    """`paths`, each folder replaced by the files of that format under it."""
    files: list[str] = []
    is_store = FORMATS[format].whole_folders and FORMATS[format].marks
    for path in paths:
        if is_store or not os.path.isdir(path):
            files.append(path)
            continue
        found = [
            f for f in walk_files(path) if (format_by_name(f) or format_by_content(f)) == format
        ]
        if not found:
            raise FormatError(f"The folder {path!r} holds no {format} files; check the path.")
        files += found
    return files
