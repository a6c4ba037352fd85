"""`tensorwell.json`, which makes a place a database and gives its format and id."""

import json
import os
from contextlib import suppress

from xxhash import xxh64_hexdigest

from tensorwell._db.commit.frames import checked
from tensorwell._storage.local import is_draft
from tensorwell._storage.store import Store, UnclearWriteError
from tensorwell.errors import CorruptionError, FormatError, NotFoundError, StorageError

MARKER = "tensorwell.json"
FORMAT = 1
_CREATION_ATTEMPTS = 3


class _NoDatabaseError(NotFoundError, FileNotFoundError):
    """Callers know this case by either name."""


class _NewerOrDamagedError(FormatError, CorruptionError):
    """A later format may compute the checksum differently, so the two cannot be told apart."""


def _checksum(version: object, identity: object) -> str:
    return xxh64_hexdigest(f"{version} {identity}".encode(errors="replace"))


def database_id(store: Store, *, create: bool) -> str:
    """Open the marker. Of several processes that create it at once, all get the winner's."""
    for _ in range(_CREATION_ATTEMPTS):
        if (data := store.read(MARKER)) is not None:
            return checked(store, MARKER, data, lambda data: _parse(data, store.location))
        stranger = next((e.key for e in store.entries("") if not _is_litter(e.key)), None)
        if stranger is not None and store.read(MARKER) is not None:
            continue
        if stranger is not None or os.path.isfile(store.location):
            raise _not_a_database(store, stranger)
        if not create:
            raise _NoDatabaseError(
                f"There is no database at {store.location!r}; check the path, or open it with "
                "mode='a' to create one."
            )
        identity = os.urandom(16).hex()
        marker = {"format": FORMAT, "id": identity, "checksum": _checksum(FORMAT, identity)}
        with suppress(UnclearWriteError):
            if store.create(MARKER, json.dumps(marker).encode()):
                return identity
    raise StorageError(f"Cannot create {MARKER} in {store.location!r}; check the storage.")


def _is_litter(key: str) -> bool:
    return is_draft(key) or key == ".DS_Store"


def _not_a_database(store: Store, stranger: str | None) -> Exception:
    if next(store.entries("log/main"), None):
        return CorruptionError(
            f"{store.location!r} has lost its {MARKER}; restore it from a backup."
        )
    found = "is a file" if stranger is None else f"holds other files, such as {stranger!r}"
    return FormatError(
        f"{store.location!r} is not a Tensorwell database: it {found}. Give the path of a "
        "database, or a new or empty folder; tw.dataset and ingest read other formats."
    )


def _parse(data: bytes, location: str) -> str:
    try:
        marker = json.loads(data)
        version, identity = marker["format"], str(marker["id"])
        intact = marker["checksum"] == _checksum(version, identity)
    except (ValueError, KeyError, TypeError, RecursionError):
        version, identity, intact = FORMAT, "", False
    if version != FORMAT:
        raise (FormatError if intact else _NewerOrDamagedError)(
            f"{location!r} has format {version!r:.20}, and this Tensorwell reads format {FORMAT}; "
            f"upgrade Tensorwell{'' if intact else f', unless its {MARKER} is damaged'}."
        )
    if not intact:
        raise CorruptionError(f"{MARKER} of {location!r} is damaged; restore it from a backup.")
    return identity
