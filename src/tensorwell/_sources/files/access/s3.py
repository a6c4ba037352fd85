"""Objects on S3 as `Files`."""

import io
import os
import re
from fnmatch import fnmatchcase
from typing import Any

from tensorwell._core.memory.cache import active_cache
from tensorwell._sources.files.access.failures import changed
from tensorwell._sources.files.access.locations import File
from tensorwell._sources.files.access.paths import is_hidden, natural_key
from tensorwell._storage.s3.client import Client
from tensorwell._storage.s3.ranges import read_merged
from tensorwell._storage.s3.settings import Settings, split_url
from tensorwell._storage.store import ByteRange
from tensorwell.errors import FormatError

# What Arrow reads first in search of a footer.
_TAIL_BYTES = 64 << 10
_TAILS_AT_ONCE = 32
_WILDCARD = re.compile(r"[*?[]")


def canonical(url: str) -> str:
    return "s3://{}/{}".format(*split_url(url)).rstrip("/")


class S3Files:
    """Paths are as `canonical` gives them. What has been found is remembered, like an open file."""

    remote = True

    def __init__(self, storage_options: dict[str, Any] | None) -> None:
        self._options = storage_options
        self._clients: dict[str, Client] = {}
        self._found: dict[str, File | None] = {}
        self._following: dict[File, tuple[list[File], int]] = {}

    def _place(self, path: str) -> tuple[Client, str]:
        bucket, _, key = path.removeprefix("s3://").partition("/")
        if bucket not in self._clients:
            self._clients[bucket] = Client(Settings(f"s3://{bucket}", self._options))
        return self._clients[bucket], key.rstrip("/")

    def is_folder(self, path: str) -> bool:
        client, key = self._place(path)
        found = self.find(path)
        # An empty object may be the mark that a console leaves for a folder.
        return not (found and found.size) and (not key or any(client.list(key)))

    def find(self, path: str) -> File | None:
        if path not in self._found:
            client, key = self._place(path)
            entry = client.describe(key) if key else None
            self._found[path] = _file(client, entry) if entry else None
        return self._found[path]

    def _under(self, folder: str) -> list[tuple[list[str], File]]:
        """The files in natural order, each with the names that lead to it from `folder`."""
        client, key = self._place(folder)
        found = [
            (entry["path"][len(key) :].strip("/").split("/"), _file(client, entry))
            for entry in client.list(key)
            if entry["path"] != key
        ]
        return sorted(found, key=lambda pair: list(map(natural_key, pair[0])))

    def matching(self, pattern: str) -> list[str]:
        """The files that a glob pattern matches. Any other path stands for itself."""
        wildcard = _WILDCARD.search(pattern)
        if wildcard is None or self.find(pattern) or self.is_folder(pattern):
            return [pattern]
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        steps = pattern[len(folder) + 1 :].split("/")
        return [file.path for names, file in self._under(folder) if _matches(names, steps)]

    def open(self, file: File) -> Any:
        return _Reader(self, file)

    def read(self, file: File, start: int, length: int) -> Any:
        tail_start = max(file.size - _TAIL_BYTES, 0)
        if start >= tail_start:
            return self._tail(file)[start - tail_start :][:length]
        return self._fetch(file, start, length)

    def _tail(self, file: File) -> bytes:
        """Footers are read one file after another, so those of the next files come along."""

        def fetch(one: File) -> bytes:
            return bytes(self._fetch(one, max(one.size - _TAIL_BYTES, 0), _TAIL_BYTES))

        cache = active_cache()
        tail: bytes | None = cache.get((self, file))
        if tail is not None:
            return tail
        listed, place = self._following.pop(file, ([], 0))
        others = listed[place + 1 : place + min(_TAILS_AT_ONCE, cache.budget // _TAIL_BYTES // 2)]
        files = [file, *(other for other in others if self._following.pop(other, None))]
        tails = self._place(file.path)[0].pool.map(fetch, files)
        for one, data in zip(files, tails, strict=True):
            cache.put((self, one), data, len(data))
        return tails[0]

    def _fetch(self, file: File, start: int, length: int) -> Any:
        client, key = self._place(file.path)

        def get(wanted: ByteRange) -> Any:
            return client.get_range(*wanted, tag=str(file.stamp or ""))

        length = min(length, file.size - start)
        [data] = read_merged([ByteRange(key, start, length)], lambda r: client.pool.map(get, r))
        if data is None or len(data) != length:
            raise changed(file.path)
        return data

    def list(self, folder: str) -> list[File]:
        under = self._under(folder)
        if any(names == ["tensorwell.json"] for names, _ in under):
            raise FormatError(f"{folder!r} is a Tensorwell database; open it with tw.open.")
        files = [file for names, file in under if not any(map(is_hidden, names))]
        filled = [file for file in files if file.size]
        self._following |= {file: (filled, place) for place, file in enumerate(filled)}
        return files


def _file(client: Client, entry: dict[str, Any]) -> File:
    return File(f"s3://{client.settings.bucket}/{entry['path']}", entry["size"], entry["e_tag"])


def _matches(names: list[str], steps: list[str]) -> bool:
    """As `glob` does: "**" stands for any folders, and a wildcard skips names with a dot first."""
    if not names or not steps:
        return not names and not steps
    visible = not names[0].startswith(".") or steps[0].startswith(".")
    if steps[0] == "**":
        deeper = visible and (_matches(names[1:], steps) or len(names) == len(steps) == 1)
        return deeper or _matches(names, steps[1:])
    return visible and fnmatchcase(names[0], steps[0]) and _matches(names[1:], steps[1:])


class _Reader(io.RawIOBase):
    def __init__(self, files: S3Files, file: File) -> None:
        self._files, self._file, self._position = files, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._position
        size = left if size < 0 else min(size, left)
        data = bytes(self._files.read(self._file, self._position, size)) if size > 0 else b""
        self._position += len(data)
        return data
