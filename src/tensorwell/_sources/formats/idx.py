"""IDX, the format of MNIST: a small header, then one big-endian array. Plain or compressed."""

import gzip
import os
import re
import struct
from functools import partial
from math import prod

import numpy as np

from tensorwell._sources.arrays.dense import CompressedArray, FileArray, Mapped, Unpacked
from tensorwell._sources.arrays.derived import Joined
from tensorwell._sources.arrays.stored import StoredArray
from tensorwell._sources.arrays.workspaces import arrange
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.compression import is_packed_file, open_unpacked
from tensorwell._sources.files import OpenFile, map_file, reading, unpacked_name
from tensorwell._sources.folders import files_of, split_of
from tensorwell._sources.registry import IDX_NAME
from tensorwell._util.scratch import Scratch
from tensorwell.errors import FormatError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32
_BEST_DEFLATE_RATIO = 1032


def open_format(
    request: OpenRequest, *, name: str | None = None, like: str | None = None
) -> Contents:
    files = files_of(request, "idx")
    if os.path.isdir(request.paths[0]):
        # Downloaders leave the packed file beside the unpacked one.
        files = [p for p in files if unpacked_name(p) == p or unpacked_name(p) not in files]
    labels = [_label(path) for path in files]
    splits = {split for split, _ in labels}
    keep_split = len(splits) > 1 or request.split or os.path.isdir(request.paths[0])
    found: dict[str, list[StoredArray]] = {}
    scratch = Scratch()
    for path, (split, field) in zip(files, labels, strict=True):
        key = f"{split}/{name or field}" if split and keep_split else name or field
        if key in found and os.path.isdir(request.paths[0]):
            raise FormatError(
                f"Both {found[key][0].path!r} and {path!r} would be {key!r}; give a list of the "
                "files that belong together, or a pattern such as 'emnist-digits-*'."
            )
        with reading(path, "IDX"):
            found.setdefault(key, []).append(_array(path, scratch))
    arrays = {key: parts[0] if len(parts) == 1 else Joined(parts) for key, parts in found.items()}
    return arrange(request, files, arrays, like=like)


def _label(path: str) -> tuple[str, str]:
    """The split and the field that a file's name suggests."""
    split, rest = split_of(unpacked_name(IDX_NAME.sub("", os.path.basename(path))))
    role = re.search("image|label", rest.lower())
    return split, role[0] if role else rest


def _array(path: str, scratch: Scratch) -> StoredArray:
    with open_unpacked(path) as file:
        packed, is_gzip = is_packed_file(path), isinstance(file, gzip.GzipFile)
        zeros, code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _DTYPES or not 0 < rank <= _MOST_AXES:
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    dtype, offset, size = np.dtype(_DTYPES[code]), 4 + 4 * rank, os.path.getsize(path)
    expected = offset + prod(shape) * dtype.itemsize
    if not packed:
        if size != expected:
            raise ValueError(f"the shape {shape} takes {expected} bytes, but the file has {size}")
        return Mapped(path, FileArray(OpenFile(path, map_file), offset, shape, dtype), shape, dtype)
    if is_gzip and expected > size * _BEST_DEFLATE_RATIO:
        raise ValueError(f"the shape {shape} cannot fit in {size} packed bytes")
    return Unpacked(
        path,
        CompressedArray(partial(open_unpacked, path), offset, shape, dtype, "C", scratch),
        shape,
        dtype,
    )
