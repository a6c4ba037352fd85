"""Reading, warm and cold, with the contenders taking turns round by round."""

import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.peers import files
from benchmarks.peers.runner.entry import Entry, Run, active, compare
from benchmarks.peers.runner.processes import Failed, Session, peak_memory

OPENINGS = 3
OPENING_SECONDS = 0.4
COLD_ROWS_A_BOX = 25_000
LONG_COLD_SECONDS = 5
FAR_BEHIND = 5
SLOW_ROUND_SECONDS = 1.5
MOST_CACHED = 0.01
MEMORY_SHARE = 0.85


def _write(entry: Entry) -> None:
    with entry.attempt():
        finished = entry.path.with_name(f"{entry.path.name}.finished")
        if not (finished.exists() and entry.path.exists()):
            finished.unlink(missing_ok=True)
            entry.empty_store()
            with entry.session() as session:
                session.call("write")
            finished.touch()
        entry.cell["disk_bytes"] = files.bytes_in(entry.path)


def _write_stores(entries: list[Entry], folder: Path) -> None:
    """Not timed, so two at a time. Entries that share a store wait for one another."""
    stores: dict[Path, list[Entry]] = {}
    for entry in active(entries):
        stores.setdefault(entry.path, []).append(entry)
    with ThreadPoolExecutor(2) as writers:
        list(writers.map(lambda sharers: list(map(_write, sharers)), stores.values()))
    files.sync(folder)


def _check(entry: Entry, session: Session) -> None:
    """All of an epoch of Tensorwell's, and as much of another's as half a round has time for."""
    whole = entry.contender.role == "ours"
    entry.cell["exact"] = session.call("check", math.inf if whole else entry.run.box / 2)
    session.settle()


def _open(entry: Entry, stack: ExitStack) -> Session:
    """A session that is checked and warmed up; its memory is watched meanwhile."""
    files.warm(entry.path)
    session = stack.enter_context(entry.session())
    with peak_memory([session], entry.cell):
        firsts = [session.call("open")]
        entry.late_imports = session.call("late_imports")
        began = time.monotonic()
        rate = session.call("read", entry.run.box)
    slow = time.monotonic() - began > SLOW_ROUND_SECONDS
    if slow and entry.contender.role == "peer" and entry.run.rounds > 1:
        entry.rates.append(rate)  # So slow a round is too costly to spend on warming up.
    _check(entry, session)
    # That opening was watched, and paid for imports, so it counts only if another costs too much.
    while len(firsts) <= min(OPENINGS, entry.run.rounds - 1) and sum(firsts) < OPENING_SECONDS:
        with entry.session() as another:
            firsts.append(another.call("open"))
    entry.cell["first_batch_seconds"] = statistics.median(firsts[1:] or firsts)
    return session


def _had_enough(entry: Entry, entries: list[Entry], seconds: float) -> bool:
    """The last rounds are kept for the close races, among those whose rounds are short."""
    far_behind = max(entry.rates) * FAR_BEHIND < max(r for e in entries for r in e.rates)
    slow = seconds > 2 * entry.run.rounds * entry.run.box
    return entry.contender.role == "peer" and (far_behind or slow)


def _warm_rounds(run: Run, entries: list[Entry], sessions: dict[Entry, Session]) -> None:
    for path in {entry.path for entry in active(entries) if not entry.cell["in_ram"]}:
        files.warm(path)
    spent = dict.fromkeys(entries, 0.0)
    for _ in range(run.rounds):
        for entry in active(entries):
            if len(entry.rates) >= run.long_rounds and _had_enough(entry, entries, spent[entry]):
                continue
            began = time.monotonic()
            with entry.attempt():
                entry.rates.append(sessions[entry].call("read", run.box))
                sessions[entry].settle()
            spent[entry] += time.monotonic() - began
    compare(entries, run.rounds)


def _cold_box(entry: Entry) -> float:
    """Long enough for the disk to deliver all of the data to a reader that reads ahead."""
    return entry.run.box * entry.rows / COLD_ROWS_A_BOX


def _evict(entry: Entry) -> None:
    files.evict(entry.path)
    if (share := files.cached_share(entry.path)) > MOST_CACHED:
        raise Failed(f"{share:.0%} of its files stayed in the page cache; put --data on a disk")


def _cold_round(entry: Entry) -> None:
    """In a new session, as pages that are mapped cannot be evicted."""
    if not entry.rates:
        # Apart from the timed round, which watching the memory would slow down.
        _evict(entry)
        with entry.session() as session, peak_memory([session], entry.cell):
            session.call("open")
            entry.late_imports = session.call("late_imports")
            entry.cell["exact"] = session.call("check", entry.run.box)
    _evict(entry)
    with entry.session() as session:
        rate, first = session.call("read_cold", _cold_box(entry))
    entry.rates.append(rate)
    entry.cell.setdefault("first_batches", []).append(first)
    entry.cell["first_batch_seconds"] = statistics.median(entry.cell["first_batches"])


def _cold_rounds(run: Run, entries: list[Entry]) -> None:
    """A round that is long needs no repeating, nor does a peer that is far behind."""
    long = any(_cold_box(entry) > LONG_COLD_SECONDS for entry in entries)
    rounds = 1 if long else run.long_rounds
    for number in range(rounds):
        for entry in active(entries):
            if not (number and _had_enough(entry, entries, 0)):
                with entry.attempt():
                    _cold_round(entry)
    compare(entries, rounds)
    for entry in active(entries):
        files.evict(entry.path)


def _groups(others: list[Entry], copy_bytes: int) -> list[list[Entry]]:
    """As many contenders at a time as fit in RAM beside Tensorwell, given the size of the data."""
    room = psutil.virtual_memory().total * MEMORY_SHARE / copy_bytes - 1
    groups: list[list[Entry]] = [[]]
    used = 0
    for name in dict.fromkeys(entry.contender.name for entry in others):
        own = [entry for entry in others if entry.contender.name == name]
        copies = 1 + any(entry.cell["in_ram"] for entry in own)
        if groups[-1] and used + copies > room:
            groups.append([])
            used = 0
        groups[-1] += own
        used += copies
    return groups


def _remove_stores(run: Run, entries: list[Entry], still_needed: list[Entry]) -> None:
    for entry in entries:
        if not run.keep and entry.path not in {each.path for each in still_needed}:
            entry.remove_store()


def measure(run: Run, warm: list[Entry], cold: list[Entry]) -> None:
    """Two workloads over the same data, either of which may be empty, sharing their stores.

    The others come in groups that fit in RAM, and each group takes turns with Tensorwell.
    """
    ours = [entry for entry in warm + cold if entry.contender.role == "ours"]
    others = [entry for entry in active(warm + cold) if entry not in ours]
    sessions: dict[Entry, Session] = {}

    def open_warm(entries: list[Entry], stack: ExitStack) -> None:
        for entry in active(each for each in entries if each in warm):
            with entry.attempt():
                sessions[entry] = _open(entry, stack)

    for entry in ours:
        if entry in cold and warm:
            # The other copy stays mapped by the warm session, and so cannot be evicted.
            entry.path = entry.path.with_name(f"{entry.path.name}-cold")
    _write_stores(ours, run.folder)
    groups = _groups(others, max((each.cell["disk_bytes"] for each in active(ours)), default=1))
    if len(groups) > 1:
        run = replace(run, rounds=run.long_rounds)
    with ExitStack() as throughout:
        for entry in active(each for each in ours if each in cold):
            files.evict(entry.path)
        open_warm(ours, throughout)
        while groups:
            group = groups.pop(0)
            _write_stores(group, run.folder)
            with ExitStack() as stack:
                open_warm(group, stack)
                _warm_rounds(run, [each for each in ours + group if each in warm], sessions)
            if not group or any(each in cold for each in group):
                _cold_rounds(run, [each for each in ours + group if each in cold])
            _remove_stores(run, group, [entry for later in groups for entry in later])
    _remove_stores(run, ours, [])
