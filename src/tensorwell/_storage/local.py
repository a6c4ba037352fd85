"""A store in a folder."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

from tensorwell._core.dtypes import Array
from tensorwell._core.lazy import cached_property
from tensorwell._storage.mapping import is_on_network, map_file
from tensorwell._storage.store import ByteRange, Entry, Store, UnclearWriteError
from tensorwell.errors import SchemaError, StorageError

SCRATCH = "tmp"
_WRITE_BACK_BYTES = 8 << 20
_ABSENT = (FileNotFoundError, NotADirectoryError)
_DRAFT = re.compile(f"{SCRATCH}/[0-9a-f]{{32}}")
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REFUSALS = (errno.EACCES, errno.EDQUOT, errno.ENOENT, errno.ENOSPC, errno.EROFS, errno.EXDEV)


def is_draft(key: str) -> bool:
    """Whether the key is a file on its way to its name, or one that a dead process left."""
    return bool(_DRAFT.fullmatch(key))


class LocalStore(Store):
    def __init__(self, path: str) -> None:
        if "\0" in path:
            raise SchemaError(f"The path {path!r:.80} holds a NUL character; remove it.")
        self.location = os.path.abspath(os.path.expanduser(path))
        self._durable_folders: set[str] = set()

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}"

    def _failure(self, verb: str, key: str, error: OSError) -> StorageError:
        failure = StorageError(
            f"Cannot {verb} {self._path(key)!r}: {error.strerror or error}. "
            "Check the disk's free space and the folder's permissions, then try again."
        )
        # Pickling keeps only what is in the dict.
        failure.errno = failure.__dict__["errno"] = error.errno
        return failure

    @contextmanager
    def _reporting(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (StorageError, UnclearWriteError):
            raise
        except OSError as error:
            raise self._failure(verb, key, error) from error

    def read(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                return file.readall()
        except _ABSENT:
            return None
        except OSError as error:
            raise self._failure("read", key, error) from error

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for key, run in groupby(ranges, lambda wanted: wanted.key):
            group = list(run)
            with self._reporting("read", key):
                try:
                    with _opened(self._path(key)) as file:
                        size = os.fstat(file).st_size
                        found += [_read(file, at, min(n, size - at)) for _, at, n in group]
                except _ABSENT:
                    found += [None] * len(group)
        return found

    @cached_property
    def _mappable(self) -> bool:
        return not is_on_network(self.location)

    def map(self, key: str) -> Array | None:
        if self._mappable:
            # Reading in ranges will meet the same error, and report it.
            with suppress(OSError), _opened(self._path(key)) as file:
                return map_file(file)
        return None

    def create(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with self._reporting("write", key):
            self._make_folder(os.path.dirname(path))
            with self._draft(data, durable=True) as draft:
                if not _link(draft, path):
                    return False
        try:
            _sync_folder(os.path.dirname(path))
        except OSError as error:
            raise UnclearWriteError(f"{path!r} was written but not synced: {error}") from error
        return True

    def put(self, key: str, buffers: Sequence[Any]) -> None:
        path = self._path(key)
        with self._reporting("write", key):
            self._make_folder(os.path.dirname(path))
            _write(path, buffers, durable=False)

    def sync(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._reporting("sync", key), _opened(self._path(key)) as file:
                _sync(file)
        for folder in {os.path.dirname(key) for key in keys}:
            with self._reporting("sync", folder):
                _sync_folder(self._path(folder))

    def replace(self, key: str, data: bytes) -> None:
        with self._reporting("write", key), self._draft(data, durable=False) as draft:
            self._make_folder(os.path.dirname(self._path(key)))
            os.replace(draft, self._path(key))

    def entries(self, folder: str) -> Iterator[Entry]:
        with self._reporting("list", folder):
            try:
                found = list(os.scandir(self._path(folder)))
            except _ABSENT:
                return
        for entry in found:
            key = f"{folder}/{entry.name}".lstrip("/")
            if entry.is_dir(follow_symlinks=False):
                # The root of a volume has this folder, which only the superuser may open.
                yield from () if key == "lost+found" else self.entries(key)
                continue
            with self._reporting("list", key), suppress(FileNotFoundError):
                status = entry.stat()
                yield Entry(key, status.st_size, status.st_mtime)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._reporting("delete", key), suppress(FileNotFoundError):
                os.unlink(self._path(key))

    @contextmanager
    def _draft(self, data: bytes, *, durable: bool) -> Iterator[str]:
        self._make_folder(self._path(SCRATCH))
        path = self._path(f"{SCRATCH}/{os.urandom(16).hex()}")
        try:
            _write(path, [data], durable=durable)
            yield path
        finally:
            with suppress(OSError):
                os.unlink(path)

    def _make_folder(self, folder: str) -> None:
        if folder in self._durable_folders:
            return
        parent = os.path.dirname(folder)
        if parent.startswith(self.location) or not os.path.isdir(parent):
            self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        # Also when it exists: whoever made it may not have synced yet. The database's own
        # parent may be a folder that we can enter but not open.
        with suppress(PermissionError):
            _sync_folder(parent)
        self._durable_folders.add(folder)


@contextmanager
def _opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    file = os.open(path, flags, 0o666)
    try:
        yield file
    finally:
        os.close(file)


def _read(file: int, start: int, length: int) -> bytes:
    pieces = []
    while length > 0 and (piece := os.pread(file, length, start)):
        pieces.append(piece)
        start, length = start + len(piece), length - len(piece)
    return b"".join(pieces)


def _write(path: str, buffers: Sequence[Any], *, durable: bool) -> None:
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
        for buffer in buffers:
            left = memoryview(buffer)
            while left:
                left = left[os.write(file, left[:_WRITE_BACK_BYTES]) :]
        if durable:
            _sync(file)


def _sync(file: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        # On macOS a plain fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(file, full_sync)
            return
    os.fsync(file)


def _sync_folder(path: str) -> None:
    with _opened(path) as folder:
        try:
            _sync(folder)
        except OSError as error:
            # Some network file systems have no such call, since their names are durable at once.
            if error.errno not in _UNSUPPORTED:
                raise


def _link(draft: str, path: str) -> bool:
    """Give the draft its name, unless that is taken."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno in _REFUSALS:
            raise
        if error.errno in (errno.EPERM, *_UNSUPPORTED):
            raise StorageError(
                f"Cannot write {path!r}: its file system has no hard links ({error.strerror}), "
                "which commits need. Keep the database on another disk, or in an object store."
            ) from error
        # A network file system can make the link and still report a failure.
        with suppress(OSError):
            return os.path.samefile(draft, path)
        raise UnclearWriteError(f"{path!r} may have been written: {error}") from error
    return True
