"""NumPy's .npz, a zip of .npy files; also the sparse matrices that SciPy saves in one."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from tensorwell._core.values.dtypes import Array
from tensorwell._sources.files.access.handles import Stamp
from tensorwell._sources.files.access.scratch import Scratch
from tensorwell._sources.files.arrays.dense import Packed, Unpacked, dense_entries
from tensorwell._sources.files.arrays.sparse import ENTRIES_AT_ONCE, Csr, Scattered, csc
from tensorwell._sources.files.arrays.stored import PICKLED, Entry, Stored, no_form
from tensorwell._sources.files.arrays.workspaces import arrange
from tensorwell._sources.files.common.chain import open_each
from tensorwell._sources.files.common.notes import NOTE, load_note
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.formats.npy import check_size, read_header
from tensorwell.errors import FormatError


def open_format(request: Request, *, name: str | None = None, like: str | None = None) -> Contents:
    scratch = Scratch()

    def open_one(path: str) -> Contents:
        entries, names = _entries(path, scratch)
        arrays = {key: entry for key, entry in entries.items() if isinstance(entry, Stored)}
        if {"format", "shape", "data"} <= set(arrays) and arrays["format"].scalar:
            entries = {name or request.stem: _sparse(arrays)}
        return arrange(request, [path], entries, like=like, names=names)

    return open_each(request, "npz", open_one)


@contextmanager
def _member(stamp: Stamp, name: str) -> Iterator[IO[bytes]]:
    stamp.check()
    with zipfile.ZipFile(stamp.path) as archive, archive.open(name) as member:
        yield member


def _entries(path: str, scratch: Scratch) -> tuple[dict[str, Entry], dict[str, list[str]]]:
    """The members, and the true names that an export noted in their comments."""
    entries: dict[str, Entry] = {}
    names: dict[str, list[str]] = {}
    stamp = Stamp(path)
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if name == info.filename:
                if not info.is_dir():
                    entries[name] = no_form(name, path, "it is not a .npy file")
                continue
            if info.comment.startswith(b'{"%s": ' % NOTE.encode()):
                names[name] = load_note(info.comment)[NOTE]
            with archive.open(info) as member:
                shape, dtype, order = read_header(member)
                offset = member.tell()
            if dtype.hasobject:
                entries[name] = no_form(name, path, PICKLED)
                continue
            check_size(shape, dtype, info.file_size - offset)
            opener = partial(_member, stamp, info.filename)
            packed = Packed(opener, offset, shape, dtype, order, scratch)
            entries |= dense_entries(Unpacked, name, path, packed, shape, dtype)
    return entries, names


def _sparse(arrays: dict[str, Stored]) -> Stored:
    layout, shape = arrays["format"].slab()[0], arrays["shape"].slab().tolist()
    values = arrays["data"]
    layout = layout.decode() if isinstance(layout, bytes) else layout
    if len(shape) == 2 and layout in ("csr", "csc"):
        return (Csr if layout == "csr" else csc)(shape, values, arrays["indices"], arrays["indptr"])
    if len(shape) != 2 or layout != "coo":
        raise FormatError(f"The sparse array is {layout} of the shape {shape}; save it as CSR.")

    def triples() -> Iterator[tuple[Array, Array, Array]]:
        parts = arrays["row"], arrays["col"], values
        return zip(*(part.pieces(ENTRIES_AT_ONCE) for part in parts), strict=True)

    return Scattered(values.path, shape, values.field.dtype, values.length, triples)
