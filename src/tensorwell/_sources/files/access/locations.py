"""Where Parquet and Petastorm files come from. Their readers reach bytes only through here."""

import os
from typing import Any, NamedTuple, Protocol

from tensorwell._sources.arrow.types import pyarrow
from tensorwell._sources.files.access.failures import changed
from tensorwell._sources.files.access.paths import is_url, walk_files
from tensorwell.errors import FormatError


class File(NamedTuple):
    """`stamp` changes when the file is written again."""

    path: str
    size: int
    stamp: object


class Files(Protocol):
    remote: bool
    """Whether each read costs a round trip."""

    def is_folder(self, path: str) -> bool: ...

    def find(self, path: str) -> File | None:
        """The file at `path`, if there is one."""

    def list(self, folder: str) -> list[File]:
        """The files under `folder`, in natural order, except those under a hidden name."""

    def open(self, file: File) -> Any:
        """A seekable binary file-like context manager. Raises `StateError` if the file changed."""


def urls_matching(url: str, storage_options: dict[str, Any] | None) -> list[str]:
    """The URL in the form that `files_at` takes, or the files that it matches as a pattern."""
    from tensorwell._sources.files.access.s3 import S3Files, canonical
    from tensorwell._storage.s3.settings import is_s3_url

    if not is_s3_url(url):
        # Not the rest, which may hold a password or a signature.
        raise FormatError(
            f"Cannot read a {url.partition('//')[0]}// URL; give an s3:// URL, or download it and "
            "give the local path."
        )
    return S3Files(storage_options).matching(canonical(url))


def shareable(url: str, storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """The options that another process needs, with no secret among them."""
    from tensorwell._storage.s3.settings import Settings

    return Settings(url, storage_options).shareable


def files_at(path: str, storage_options: dict[str, Any] | None = None) -> Files:
    if is_url(path):
        from tensorwell._sources.files.access.s3 import S3Files

        return S3Files(storage_options)
    if storage_options:
        raise FormatError(f"storage_options are for URLs, but {path!r} is local; leave them out.")
    return LocalFiles()


class LocalFiles:
    remote = False

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def find(self, path: str) -> File | None:
        return _describe(path) if os.path.isfile(path) else None

    def list(self, folder: str) -> list[File]:
        return [_describe(path) for path in walk_files(folder)]

    def open(self, file: File) -> Any:
        if _describe(file.path) != file:
            raise changed(file.path)
        return pyarrow().OSFile(os.fsencode(file.path))


def _describe(path: str) -> File:
    status = os.stat(path)
    return File(path, status.st_size, status.st_mtime_ns)
