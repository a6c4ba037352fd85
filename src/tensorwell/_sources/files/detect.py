"""Which format some paths hold, be they files or folders."""

import os
from collections.abc import Sequence
from itertools import islice

from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.paths import ending_of, is_url, walk_files
from tensorwell._sources.files.access.signatures import (
    FORMATS,
    IDX_NAME,
    IMAGE_ENDINGS,
    ZARR_MARKS,
    format_by_content,
    format_by_name,
)
from tensorwell._sources.files.common.notes import NOTE_FILE
from tensorwell.errors import FormatError

_FILES_TO_JUDGE_BY = 2000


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
            name = by_name or format_by_content(path)
    if name is None:
        raise FormatError(
            f"Cannot tell the format of {path!r} from its name or its content; "
            f"give format= as one of {', '.join(FORMATS)}."
        )
    return name


def _folder_format(folder: str) -> str | None:
    entries = set(os.listdir(folder))
    if NOTE_FILE in entries:
        return "npy"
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
    return format_by_content(files[0]) if files else None
