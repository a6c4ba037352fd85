"""Fetching a dataset's files over HTTP."""

import hashlib
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import urlopen

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from tensorwell.errors import FormatError, NotFoundError, StorageError

_TIMEOUT_SECONDS = 60
_ATTEMPTS = 3
_BLOCK_BYTES = 1 << 16
_KEPT = "%/:=&?@+,;!$'()*[]"
_REMEDY = "give source= a folder or URL that holds the dataset's original files"


class _ForbiddenError(StorageError):
    """Object stores say this of a file that is absent, too."""


def shown(url: str) -> str:
    """The URL without what may be secret."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def download_any(base: str, choices: Sequence[Sequence[str]], folder: Path) -> None:
    """Fetches the first of several sets of files that lies under `base`."""
    refusals = []
    for names in choices:
        try:
            return download(base, dict.fromkeys(names), folder)
        except (NotFoundError, _ForbiddenError) as error:
            if any(folder.iterdir()):
                raise
            refusals.append(error)
    raise refusals[0]


def download(base: str, files: Mapping[str, str | None], folder: Path) -> None:
    """Fetches `files` from under `base`, and checks those that come with a SHA-256."""
    parts = urlsplit(base)
    parts = parts._replace(path=quote(parts.path, _KEPT), query=quote(parts.query, _KEPT))
    name_column = TextColumn("{task.description}", markup=False)
    columns = name_column, BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        for name, expected in files.items():
            stem = parts.path.removesuffix(f"/{quote(name)}").rstrip("/")
            url = parts._replace(path=f"{stem}/{quote(name)}").geturl()
            found = _fetch_retrying(url, folder / Path(name).name, progress)
            if expected is not None and found != expected.lower():
                raise FormatError(
                    f"{shown(url)} has the SHA-256 checksum {found}, not {expected}, so it is "
                    f"damaged or has changed; try again, or {_REMEDY}."
                )


def _fetch_retrying(url: str, path: Path, progress: Progress) -> str:
    kind: type[StorageError] = StorageError
    for _ in range(_ATTEMPTS):
        try:
            return _fetch(url, path, progress)
        except HTTPError as error:
            error.close()
            if error.code in (404, 410):
                raise NotFoundError(f"{shown(url)} does not exist; {_REMEDY}.") from None
            reason = str(error)
            if error.code < 500:
                kind = _ForbiddenError if error.code == 403 else kind
                break
        except (OSError, HTTPException, UnicodeError) as error:
            reason = str(getattr(error, "reason", error))
    raise kind(f"{shown(url)} could not be downloaded ({reason}); try again, or {_REMEDY}.")


def _fetch(url: str, path: Path, progress: Progress) -> str:
    checksum = hashlib.sha256()
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, path.open("wb") as file:
        total = reply.length
        task = progress.add_task(path.name, total=total)
        while block := reply.read(_BLOCK_BYTES):
            file.write(block)
            checksum.update(block)
            progress.advance(task, len(block))
        if total is not None and file.tell() != total:
            progress.remove_task(task)
            raise ConnectionError(f"the reply ended after {file.tell()} of {total} bytes")
    return checksum.hexdigest()
