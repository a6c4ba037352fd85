"""Garbage collection: first commit what will go, and only then remove it."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

from tensorwell._db.commit import checkpoints
from tensorwell._db.commit.connection import MICROSECOND
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import Expire
from tensorwell._db.upkeep.needs import needed_streams
from tensorwell._layout.segments import DATA
from tensorwell._storage.local import SCRATCH
from tensorwell._storage.store import Entry, Store

_DATA_FILE = re.compile(rf"{DATA}/([0-9a-f]{{32}})-[0-9]+")
_DRAFT_SECONDS = 3600


@dataclass(frozen=True)
class GcReport:
    """What `gc` removed, or would remove."""

    expired_versions: int
    files: int
    bytes: int
    keys: tuple[str, ...] = field(repr=False)


def plan_gc(transaction: Transaction, keep: timedelta, *, dry_run: bool) -> GcReport:
    """Decide what goes and, unless `dry_run`, add the operation that announces it."""
    head, log, store = transaction.base, transaction.connection.log, transaction.connection.store
    cutoff = time.time_ns() // 1000 - keep // MICROSECOND
    horizon = max(log.version_at(cutoff, head.version) if keep else head.version, head.horizon)
    spared = tuple(sorted({version for version in head.tags.values() if version < horizon}))
    needed = {stream.key for stream in needed_streams(log, spared, horizon, head.version)}

    by_transaction = defaultdict(list)
    for entry in store.entries(DATA):
        if found := _DATA_FILE.fullmatch(entry.key):
            by_transaction[found[1]].append(entry)
    doomed: list[Entry] = []
    abandoned = []
    for name, entries in by_transaction.items():
        unneeded = [entry for entry in entries if entry.key not in needed]
        # A recent file may belong to a transaction that is still at work.
        if unneeded and (not keep or max(entry.modified for entry in entries) * 1e6 < cutoff):
            doomed += unneeded
            abandoned.append(name)
            transaction.note(About.COMMITTED, name)

    expired = (horizon - len(spared)) - (head.horizon - len(head.spared))
    if not dry_run and (expired or abandoned):
        transaction.note(About.TAGS)
        transaction.note(About.EXPIRY)
        change = f"gc: expire {expired} versions, remove {len(doomed)} data files"
        transaction.apply(Expire(horizon, spared, tuple(abandoned)), change)
    doomed += _leftovers(store, horizon, spared)
    size = sum(entry.size for entry in doomed)
    return GcReport(expired, len(doomed), size, tuple(entry.key for entry in doomed))


def _leftovers(store: Store, horizon: int, spared: tuple[int, ...]) -> list[Entry]:
    """Checkpoints that no kept version starts from, and drafts of writers that died."""
    interval = checkpoints.INTERVAL
    kept = {version // interval for version in spared}
    found = [e for e in store.entries(SCRATCH) if e.modified < time.time() - _DRAFT_SECONDS]
    for entry in store.entries(checkpoints.FOLDER):
        version = checkpoints.version_of(entry.key)
        if version and version + interval <= horizon and version // interval not in kept:
            found.append(entry)
    return found
