"""One opening of a database."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from numbers import Integral
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorwell._db.commit.log import Log
from tensorwell._db.commit.marker import database_id
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._layout.fetch.files import DataFiles
from tensorwell._storage import open_store
from tensorwell._storage.store import Store
from tensorwell._util.arguments import suggest
from tensorwell.errors import NotFoundError, SchemaError, StateError

Ref: TypeAlias = int | str | datetime | np.datetime64
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def _microseconds(moment: datetime) -> int:
    if moment.utcoffset() is None:
        # The local zone cannot be applied at the very ends of time, where it does not matter.
        moment = moment.astimezone() if 1 < moment.year < 9999 else moment.replace(tzinfo=UTC)
    return (moment - EPOCH) // MICROSECOND


class Connection:
    def __init__(self, store: Store, *, writable: bool, create: bool = False) -> None:
        self.store = store
        self.writable = writable
        self.identity = database_id(store, create=create)
        self.log = Log(store, self.identity)
        if create:
            self.log.mark_if_empty()
        self.files = DataFiles(store)
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise StateError(f"The database {self.store.location!r} is closed; open it again.")

    def forget(self) -> None:
        """Let go of maps, which would keep removed files on the disk."""
        self.files.forget()
        self.log.forget()

    def close(self) -> None:
        self.closed = True
        self.forget()
        for tensor in self.log.known.tensors():
            tensor.readers.clear()

    def snapshot(self, ref: Ref | None, head: Snapshot | None = None) -> Snapshot:
        """The state at a version, tag or time; None means the latest."""
        return self.log.at(self.kept_version(ref, head or self.log.head()))

    def kept_version(self, ref: Ref | None, head: Snapshot) -> int:
        version = head.version if ref is None else self._version(ref, head)
        self.check_kept(version, head)
        return version

    def check_kept(self, version: int, head: Snapshot) -> None:
        self.log.check_kept(version, head)

    def _version(self, ref: Ref, head: Snapshot) -> int:
        if isinstance(ref, str):
            if ref not in head.tags:
                raise NotFoundError(f"There is no tag {ref!r}; {suggest(ref, head.tags)}")
            version = head.tags[ref]
        elif isinstance(ref, datetime | np.datetime64):
            if isinstance(ref, datetime):
                moment = _microseconds(ref)
            else:
                moment = int(ref.astype("datetime64[us]").astype(np.int64))
            version = self.log.version_at(moment, head.version)
            if not version:
                raise NotFoundError(f"Nothing had been committed by {ref}; give a later time.")
        elif isinstance(ref, Integral) and not isinstance(ref, bool):
            version = int(ref)
        else:
            raise SchemaError(f"{ref!r} names no version; give a number, a tag or a datetime.")
        if not 0 <= version <= head.version:
            raise NotFoundError(
                f"There is no version {version} of {self.store.location!r}; "
                f"versions run from 0 to {head.version}."
            )
        return version

    def __reduce__(self) -> tuple[Any, ...]:
        store = self.store
        return _reopen, (store.location, store.shareable_options, self.identity, self.writable)


_reopened: WeakValueDictionary[tuple[object, ...], Connection] = WeakValueDictionary()


def _reopen(
    location: str, options: Mapping[str, Any] | None, identity: str, writable: bool
) -> Connection:
    """Everything that one worker unpickles shares a connection, and so its maps and checks."""
    key = os.getpid(), location, identity, writable
    connection = _reopened.get(key)
    if connection is None or connection.closed:
        connection = Connection(open_store(location, options), writable=writable)
        if connection.identity != identity:
            raise StateError(f"{location!r} now holds another database; open it again.")
        _reopened[key] = connection
    return connection
