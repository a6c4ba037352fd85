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
COLD_BOXES = 3
FAR_BEHIND = 5
MOST_CACHED = 0.01
MEMORY_SHARE = 0.8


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
    whole = entry.contender.role == "ours" and entry.workload.kind == "read"
    entry.cell["exact"] = session.call("check", math.inf if whole else entry.run.box / 2)
    session.settle()


def _open(entry: Entry, stack: ExitStack) -> Session:
    """A session that is checked and warmed up; its memory is watched before any timed round."""
    files.warm(entry.path)
    session = stack.enter_context(entry.session())
    with peak_memory([session], entry.cell):
        firsts = [session.call("open")]
        session.call("read", entry.run.box)
    _check(entry, session)
    if firsts[0] < entry.run.box:
        for _ in range(min(OPENINGS, entry.run.rounds) - 1):
            with entry.session() as another:
                firsts.append(another.call("open"))
    entry.cell["first_batch_seconds"] = statistics.median(firsts)
    return session


def _has_had_enough(entry: Entry, entries: list[Entry], seconds: float) -> bool:
    """The last rounds are kept for the close races, among those whose rounds are short."""
    far_behind = max(entry.rates) * FAR_BEHIND < max(max(each.rates) for each in active(entries))
    slow = seconds > 2 * entry.run.rounds * entry.run.box
    return entry.contender.role == "peer" and (far_behind or slow)


def _warm_rounds(run: Run, entries: list[Entry], sessions: dict[Entry, Session]) -> None:
    on_disk = {entry.path for entry in active(entries) if not entry.cell["in_ram"]}
    if psutil.virtual_memory().free < 1 << 30:
        for path in {entry.path for entry in active(entries)} - on_disk:
            files.evict(path)
    for path in on_disk:
        files.warm(path)
    spent = dict.fromkeys(entries, 0.0)
    for number in range(run.rounds):
        for entry in active(entries):
            if number >= run.long_rounds and _has_had_enough(entry, entries, spent[entry]):
                continue
            began = time.monotonic()
            with entry.attempt():
                entry.rates.append(sessions[entry].call("read", run.box))
                sessions[entry].settle()
            spent[entry] += time.monotonic() - began
    compare(entries, run.rounds)


def _cold_round(entry: Entry) -> None:
    """In a new session, as pages that are mapped cannot be evicted."""
    files.evict(entry.path)
    if (share := files.cached_share(entry.path)) > MOST_CACHED:
        raise Failed(f"{share:.0%} of its files stayed in the page cache; put --data on a disk")
    with entry.session() as session, ExitStack() as watching:
        if not entry.rates:
            watching.enter_context(peak_memory([session], entry.cell))
        rate, first = session.call("read_cold", entry.run.box * COLD_BOXES)
        watching.close()
        if not entry.rates:
            _check(entry, session)
    entry.rates.append(rate)
    entry.cell.setdefault("first_batches", []).append(first)
    entry.cell["first_batch_seconds"] = statistics.median(entry.cell["first_batches"])


def _cold_rounds(run: Run, entries: list[Entry]) -> None:
    for _ in range(run.long_rounds):
        for entry in active(entries):
            with entry.attempt():
                _cold_round(entry)
    compare(entries, run.long_rounds)
    for entry in active(entries):
        files.evict(entry.path)


def _group_size(anchors: list[Entry]) -> int:
    """How many peers' stores fit in RAM beside those of Tensorwell and the limit."""
    copy = max((entry.cell["disk_bytes"] for entry in active(anchors)), default=1)
    return max(1, int(psutil.virtual_memory().total * MEMORY_SHARE / copy) - 3)


def measure(run: Run, warm: list[Entry], cold: list[Entry]) -> None:
    """Two workloads over the same data, either of which may be empty, sharing their stores.

    Peers come in groups that fit in RAM, and each group takes turns with Tensorwell and the limit.
    """
    entries = warm + cold
    anchors = [entry for entry in entries if entry.contender.role != "peer"]
    for entry in anchors:
        if entry in cold and warm:
            # The other copy stays mapped by the warm session, and so cannot be evicted.
            entry.path = entry.path.with_name(f"{entry.path.name}-cold")
    _write_stores(anchors, run.folder)
    peers = list(dict.fromkeys(e.contender.name for e in active(entries) if e not in anchors))
    size, sessions = _group_size(anchors), {}
    if size < len(peers):
        run = replace(run, rounds=run.long_rounds)

    def open_all(chosen: list[Entry], stack: ExitStack) -> None:
        for entry in active(each for each in chosen if each in warm):
            with entry.attempt():
                sessions[entry] = _open(entry, stack)

    def remove_stores(chosen: list[Entry], but: list[Entry]) -> None:
        for entry in chosen:
            if not run.keep and entry.path not in {each.path for each in but}:
                entry.remove_store()

    with ExitStack() as throughout:
        for entry in active(each for each in anchors if each in cold):
            files.evict(entry.path)
        open_all(anchors, throughout)
        for start in range(0, max(1, len(peers)), size):
            group = [e for e in entries if e.contender.name in peers[start : start + size]]
            _write_stores(group, run.folder)
            with ExitStack() as stack:
                open_all(group, stack)
                _warm_rounds(run, [e for e in anchors + group if e in warm], sessions)
            _cold_rounds(run, [e for e in anchors + group if e in cold])
            remove_stores(group, but=anchors)
    remove_stores(anchors, but=[])
