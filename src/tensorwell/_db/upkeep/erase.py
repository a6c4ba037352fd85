"""Erasing what expired versions left outside the data files: in records and in saved states."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from tensorwell._db.commit import checkpoints
from tensorwell._db.commit.checkpoints import INTERVAL, page_name, page_of, version_of
from tensorwell._db.commit.connection import Connection
from tensorwell._db.commit.record import Record
from tensorwell._db.state.ops import Expire
from tensorwell._layout.grid.paged import Page
from tensorwell._storage.store import Entry
from tensorwell.errors import CorruptionError, ExpiredError

_RECORDS_AT_ONCE = 64


class Erasure:
    """Making one reads all that it will erase, so damage stops a gc before anything is removed."""

    def __init__(self, connection: Connection, expire: Expire) -> None:
        self._store, self._log = connection.store, connection.log
        self._horizon = expire.horizon
        # Version 0 is the same in every database.
        self._kept = [version for version in (*expire.spared, expire.horizon) if version]
        bases = {version_of(e.key) or 0: e for e in self._store.entries(checkpoints.BASES)}
        bases.pop(0, None)
        self._unsaved = [v for v in self._kept if v not in bases or not self._log.bases.load(v)]
        self._first = self._erased_through(sorted(bases, reverse=True)) + 1
        self.has_records = sum(1 for _ in self._records()) > 0
        self.leftovers = [e for v, e in bases.items() if v < self._horizon and v not in self._kept]
        self.leftovers += self._checkpoint_leftovers()

    def _erased_through(self, bases: list[int]) -> int:
        """A gc erases the record of its own horizon last."""
        return next((r.version for r in self._log.records(bases) if r.erased == r.version), 0)

    def _records(self) -> Iterator[Record]:
        records = self._log.records(range(self._first, self._horizon + 1))
        return (record for record in records if not record.erased)

    def _checkpoint_leftovers(self) -> list[Entry]:
        entries = list(self._store.entries(checkpoints.FOLDER))
        saved = {version: e for e in entries if (version := version_of(e.key))}
        pages = {name: e for e in entries if (name := page_of(e.key))}
        for name in self._pages_in_use(set(saved)) if pages else ():
            pages.pop(name, None)
        return [*(e for version, e in saved.items() if version < self._horizon), *pages.values()]

    def _pages_in_use(self, saved: set[int]) -> Iterator[str]:
        """Those that an open process may yet read, or name in a checkpoint, for a kept version."""
        log, horizon = self._log, self._horizon
        due = range(horizon - horizon % INTERVAL + INTERVAL, log.head().version + 1, INTERVAL)
        # A process that began from an expired checkpoint has its pages, of whichever size.
        unnamed = list(self._kept)
        for version in sorted({*due, *(version for version in saved if version >= horizon)}):
            named = list[Page]()
            with suppress(CorruptionError):
                if log.checkpoints.load(version, named):
                    yield from (page.name for page in named)
                    continue
            unnamed.append(version)  # Its writer may be between the pages and the checkpoint.
        for version in unnamed:
            for table in log.at(version).tables():
                yield from map(page_name, table.possible_pages())

    def carry_out(self) -> None:
        """Each step leaves a database that opens whole, and that the next gc can finish."""
        log = self._log
        try:
            for version in self._unsaved:
                log.bases.save(log.at(version))
        except ExpiredError:
            return  # A later gc has overtaken this one, and erases all this too.
        for _, batch in groupby(self._records(), self._batch_of):
            log.erase(batch, self._horizon)
        self._store.delete([entry.key for entry in self.leftovers])
        if self._horizon > max(log.checkpoints.hint() or 0, checkpoints.BEGUN):
            with suppress(OSError, ExpiredError):  # It only makes opening quicker.
                log.checkpoints.save(log.at(self._horizon))

    def _batch_of(self, record: Record) -> int:
        return -1 if record.version == self._horizon else record.version // _RECORDS_AT_ONCE
