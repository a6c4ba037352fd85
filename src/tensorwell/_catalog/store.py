"""The databases under the catalog's root. Each is built aside, and appears whole or not at all."""

import fcntl
import hashlib
import inspect
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tensorwell._api import database
from tensorwell._catalog.download import download, download_any, shown
from tensorwell._catalog.entry import CatalogEntry, fill
from tensorwell.errors import NotFoundError, SchemaError, StorageError, TensorwellError


def default_root() -> Path:
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "tensorwell" / "catalog"


def open_dataset(entry: CatalogEntry, source: Any, root: Any) -> database.Database:
    """The first ingest of a name serves it from then on. Another source gets its own database."""
    folder = default_root() if root is None else _as_path(root, "root")
    source = None if source is None else _as_source(source)
    origin = "" if source is None else shown(source) if isinstance(source, str) else str(source)
    db = _ensured(folder / f"{entry.name}.tw", entry, source, origin)
    if source is None:
        if not db.attrs["verified"]:
            warnings.warn(
                f"{entry.name!r} in {str(folder)!r} came from {db.attrs['source']!r}, whose files "
                f"could not be matched with the publisher's; delete {entry.name}.tw there to "
                "download those instead.",
                stacklevel=3,
            )
    elif db.attrs["source"] != origin:
        db.close()
        suffix = hashlib.sha256(os.fsencode(origin)).hexdigest()[:12]
        db = _ensured(folder / f"{entry.name}+{suffix}.tw", entry, source, origin)
    return db


def _as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value):
        others = " or an http(s) URL" if name == "source" else ""
        raise SchemaError(f"{name} is {value!r}; give a local folder{others}.")
    return Path(value).expanduser().resolve()


def _as_source(source: Any) -> Path | str:
    if isinstance(source, str) and "://" in source:
        try:
            parts = urlsplit(source)
        except ValueError as error:
            raise SchemaError(f"source is not a URL ({error}); give one, or a folder.") from None
        if parts.username is not None:
            raise SchemaError(
                f"source {shown(source)!r} was given with a user name; download the files "
                "yourself, and give their folder."
            )
        if parts.scheme in ("http", "https"):
            return parts._replace(path=parts.path.rstrip("/")).geturl()
        if parts.scheme == "file":
            source = url2pathname(parts.path)
    return _as_path(source, "source")


def _ensured(
    path: Path, entry: CatalogEntry, source: Path | str | None, origin: str
) -> database.Database:
    if not path.exists():
        try:
            with _workshop(path) as workshop:
                if not path.exists():
                    _build(entry, source, origin, workshop)
                    _publish(workshop / "built.tw", path)
        except OSError as error:
            if isinstance(error, TensorwellError):
                raise
            raise StorageError(
                f"{entry.name!r} could not be ingested under {str(path.parent)!r} ({error}); mend "
                "that, or give another root=."
            ) from error
    db = database.open(path)
    if "verified" not in db.attrs:
        raise SchemaError(
            f"{str(path)!r} was not made by the catalog; move it, or give another root=."
        )
    return db


@contextmanager
def _workshop(path: Path) -> Iterator[Path]:
    """An empty folder beside `path`, once no other process is building it."""
    prefix = f".{path.name}.building-"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The system frees it if its holder is killed.
        except OSError:
            pass  # Without locks processes may repeat the work, but only one result is kept.
        else:
            for leftover in path.parent.glob(f"{prefix}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as workshop:
            yield Path(workshop)


def _build(entry: CatalogEntry, source: Path | str | None, origin: str, workshop: Path) -> None:
    folder = source if isinstance(source, Path) else None
    if isinstance(source, str):
        if not entry.files:
            raise SchemaError(
                f"{entry.name!r} names no files to download from {origin}; give source= a folder, "
                "or register it with files=."
            )
        download_any(source, [list(entry.files), *entry.unpacked], folder := workshop)
    elif source is None and entry.url is not None:
        download(entry.url, entry.files, folder := workshop)
    elif source is None and entry.files and not entry.bundled:
        raise NotFoundError(
            f"{entry.name!r} has no url to download {next(iter(entry.files))!r} from; give source= "
            "a folder or URL that holds its files."
        )
    elif folder is not None and not folder.is_dir():
        raise NotFoundError(
            f"source is {origin!r}, which is no folder; give the folder that holds the original "
            f"files of {entry.name!r}."
        )
    verified = source is None or folder is None or _matches(entry, folder)
    with database.open(workshop / "built.tw", "a") as db, db.transaction(f"Ingest {entry.name}"):
        fill(db, entry, _read(entry, folder))
        db.attrs["source"], db.attrs["verified"] = origin, verified


def _read(entry: CatalogEntry, folder: Path | None) -> Any:
    if inspect.signature(entry.read).parameters:
        return entry.read(folder)
    if folder is not None:
        raise SchemaError(
            f"The reader of {entry.name!r} takes no argument, so it cannot be given its files; "
            "give it one for their folder."
        )
    return entry.read()


def _matches(entry: CatalogEntry, folder: Path) -> bool:
    for name, expected in entry.files.items():
        if expected is not None:
            if not (folder / name).is_file():
                return False
            with (folder / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != expected.lower() and found not in entry.repacked:
                return False
    return True


def _publish(built: Path, path: Path) -> None:
    try:
        built.rename(path)
    except OSError:
        if not path.exists():
            raise
