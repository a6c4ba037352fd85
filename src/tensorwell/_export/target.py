"""Puts an export in its place whole, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from tensorwell._sources.files.access.signatures import ZARR_MARKS
from tensorwell._sources.files.common.notes import NOTE_FILE
from tensorwell._storage.disk import sync_path
from tensorwell.errors import SchemaError, StorageError, TensorwellError


class TargetExistsError(SchemaError, FileExistsError):
    """An export would replace something."""


@contextmanager
def staged(target: Path, format: str, overwrite: bool) -> Iterator[Path]:
    """A path to write a file or folder at, which becomes `target` if the block ends well."""
    stage = target.with_name(f".tensorwell-export-{secrets.token_hex(8)}")
    made = list(takewhile(lambda folder: not os.path.lexists(folder), target.parents))
    try:
        _check_free(target, format, overwrite)
        try:
            stage.mkdir(parents=True)
            yield stage / "new"
            for path in (*(stage / "new").rglob("*"), stage / "new"):
                sync_path(str(path))
            _check_free(target, format, overwrite)
            _publish(stage, target, overwrite)
            sync_path(str(target.parent))
        finally:
            if os.path.lexists(stage / "old") and not os.path.lexists(target):
                (stage / "old").rename(target)
            shutil.rmtree(stage, ignore_errors=True)
            with suppress(OSError):  # It holds the export, or another's files.
                for folder in made:
                    folder.rmdir()
    except OSError as error:
        if isinstance(error, TensorwellError):
            raise
        reason = os.strerror(error.errno) if error.errno else error
        raise StorageError(
            f"Cannot write {str(target)!r} ({reason}); check that its folder can be written and "
            "has room."
        ) from error


def _check_free(target: Path, format: str, overwrite: bool) -> None:
    if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise TargetExistsError(
            f"{str(target)!r} exists; choose another path, or give overwrite=True."
        )
    if target.is_dir() and not _is_export(target, format):
        raise TargetExistsError(
            f"The folder {str(target)!r} holds more than {format} files, so it is not replaced; "
            "remove it yourself, or choose another path."
        )


def _is_export(folder: Path, format: str) -> bool:
    if format == "zarr":
        return any((folder / mark).exists() for mark in ZARR_MARKS)
    files = (path for path in folder.rglob("*") if not path.is_dir() and path.name != NOTE_FILE)
    return all(path.suffix == f".{format}" for path in files)


def _publish(stage: Path, target: Path, overwrite: bool) -> None:
    draft = stage / "new"
    if os.path.lexists(target) and (draft.is_dir() or target.is_dir()):
        # A folder cannot be swapped in one step. The old one goes with the stage.
        target.rename(stage / "old")
        draft.rename(target)
    elif overwrite or draft.is_dir():
        draft.replace(target)
    else:
        try:
            # Unlike a rename, a link fails if another process has just made the target.
            os.link(draft, target)
        except FileExistsError:
            raise TargetExistsError(f"{str(target)!r} exists; choose another path.") from None
        except OSError:  # a file system without links
            draft.rename(target)
