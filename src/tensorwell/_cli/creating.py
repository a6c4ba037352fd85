"""Creating a database so that a failed first import leaves none behind."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import tensorwell as tw
from tensorwell._sources.files.access.paths import ending_of, is_url
from tensorwell._sources.files.access.signatures import format_by_name
from tensorwell._storage.disk import sync_path

T = TypeVar("T")


def in_new_or_existing(location: str, fill: Callable[["tw.Database"], T]) -> T:
    """Call `fill` on the database, and again if another process creates that meanwhile.

    A new database is filled under a hidden name, and then renamed. Deleting one from its true
    place after a failure could take another writer's commits with it.
    """
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if location and not is_url(location) and not os.path.lexists(path):
        _check_name(location)
        home = next(folder for folder in path.parents if folder.exists())
        if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
            raise tw.StorageError(
                f"Cannot create {location!r}: {str(home)!r} is no writable folder."
            )
        draft = home / f".tensorwell-import-{os.urandom(6).hex()}"
        try:
            with tw.open(draft, mode="a") as db:
                result = fill(db)
            if _published(draft, path, home):
                return result
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    with tw.open(location, mode="a") as db:
        return fill(db)


def _check_name(location: str) -> None:
    """Whoever names a data file last has left the database out, or expects a conversion."""
    if format_by_name(f"data.{ending_of(location)}") not in (None, "image_folder"):
        raise tw.SchemaError(
            f"{location!r} is named like a data file, but the last argument is the database; "
            "give a name such as my.tw. The export command writes other formats."
        )


def _published(draft: Path, path: Path, home: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.rename(path)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    for folder in path.parents[: path.parents.index(home) + 1]:
        with suppress(PermissionError):
            sync_path(str(folder))
    return True
