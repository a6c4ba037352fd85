"""NumPy's .npz, a zip of .npy files; also the sparse matrices that SciPy saves in one."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from tensorwell._sources.arrays.dense import CompressedArray, Unpacked, dense_entries
from tensorwell._sources.arrays.sparse import ENTRIES_AT_ONCE, Csr, Scattered, csc
from tensorwell._sources.arrays.stored import PICKLED, ArrayEntry, StoredArray, no_form
from tensorwell._sources.arrays.workspaces import arrange
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import Stamp
from tensorwell._sources.formats.npy import check_size, every_table, read_header, write_arrays
from tensorwell._sources.joining import open_each
from tensorwell._sources.notes import NOTE, dump_note, load_note
from tensorwell._sources.writing import IN_ARCHIVE, Export, Paths
from tensorwell._util.arrays import Array
from tensorwell._util.scratch import Scratch
from tensorwell.errors import FormatError


def open_format(
    request: OpenRequest, *, name: str | None = None, like: str | None = None
) -> Contents:
    scratch = Scratch()

    def open_one(path: str) -> Contents:
        entries, names = _entries(path, scratch)
        arrays = {key: entry for key, entry in entries.items() if isinstance(entry, StoredArray)}
        if {"format", "shape", "data"} <= set(arrays) and arrays["format"].scalar:
            entries = {name or request.stem: _sparse(arrays)}
        return arrange(request, [path], entries, like=like, names=names)

    return open_each(request, "npz", open_one)


@contextmanager
def _member(stamp: Stamp, name: str) -> Iterator[IO[bytes]]:
    stamp.check()
    with zipfile.ZipFile(stamp.path) as archive, archive.open(name) as member:
        yield member


def _entries(path: str, scratch: Scratch) -> tuple[dict[str, ArrayEntry], dict[str, list[str]]]:
    """The members, and the true names that an export noted in their comments."""
    entries: dict[str, ArrayEntry] = {}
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
            packed = CompressedArray(opener, offset, shape, dtype, order, scratch)
            entries |= dense_entries(Unpacked, name, path, packed, shape, dtype)
    return entries, names


def _sparse(arrays: dict[str, StoredArray]) -> StoredArray:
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


def write(job: Export, path: Path) -> None:
    # A zip is written a member at a time, but a dataset's maps must run once for all fields.
    folder, paths = path.with_name("members"), Paths(IN_ARCHIVE)
    with zipfile.ZipFile(path, "w") as archive:
        for place, table in every_table(job):
            files = {name: folder / f"{index}.npy" for index, name in enumerate(table.schema)}
            write_arrays(job, table, files)
            for name, file in files.items():
                stem = paths.tensor(place, name, ".npy")
                archive.write(file, f"{stem}.npy")
                if (steps := paths.true_steps[stem]) != stem.split("/"):
                    archive.filelist[-1].comment = dump_note({NOTE: steps}).encode()
                file.unlink()
