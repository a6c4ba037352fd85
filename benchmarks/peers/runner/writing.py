"""Bulk writes and small commits, each round into a new store, which is then read back."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.peers import files
from benchmarks.peers.runner.entry import Entry, Run, active, compare, turns
from benchmarks.peers.runner.processes import peak_memory
from benchmarks.peers.workloads import COMMITS

COMMIT_BOXES = 2.5


def _bulk_rate(entry: Entry, watch: bool) -> float:
    with entry.session(timed=not watch) as session, ExitStack() as watching:
        session.call("hold")
        files.sync(entry.run.folder)
        if watch:
            session.call("return_freed_memory")
            watching.enter_context(peak_memory([session], entry.cell))
        returned, durable = session.call("write_held")
        entry.late_imports = session.call("late_imports")
    if watch:
        entry.cell["disk_bytes"] = files.bytes_in(entry.path)
        with entry.session() as session:
            session.call("check_stored", [0], entry.rows)
    elif not entry.cell["syncs"]:
        entry.cell.setdefault("unsynced_rounds", []).append(entry.rows / returned)
    return entry.rows / durable


def _commit_rate(entry: Entry, watch: bool, durable: bool = True) -> float:
    rows, writers = entry.rows, entry.workload.writers
    with entry.session() as session:
        session.call("create", rows)
    starts = range(rows, rows * (1 + writers + COMMITS), rows)
    shares = [list(starts[writer::writers]) for writer in range(writers)]
    with ExitStack() as stack:
        sessions = [stack.enter_context(entry.session(timed=not watch)) for _ in shares]
        for session, share in zip(sessions, shares, strict=True):
            session.call("hold_commits", share, rows)
        with ExitStack() as watching:
            if watch:
                for session in sessions:
                    session.call("return_freed_memory")
                watching.enter_context(peak_memory(sessions, entry.cell))
            for session in sessions:
                session.call("begin_commits", durable)
            files.sync(entry.run.folder)
            for session in sessions:
                session.send("commit", entry.run.box * COMMIT_BOXES)
            counts, began, ended = zip(*(each.receive() for each in sessions), strict=True)
    made = [
        0,
        *(n for share, count in zip(shares, counts, strict=True) for n in share[: count + 1]),
    ]
    with entry.session() as session:
        session.call("check_stored", made, rows)
    # Slow contenders make fewer commits, so sizes are compared by the commit.
    entry.cell["disk_bytes"] = files.bytes_in(entry.path) // len(made)
    return sum(counts) * rows / (max(ended) - min(began))


@contextmanager
def _new_store(entry: Entry) -> Iterator[None]:
    entry.empty_store()
    with entry.attempt():
        yield
    entry.remove_store()


def measure(run: Run, entries: list[Entry]) -> None:
    """An untimed round for memory comes first."""
    rate = _bulk_rate if entries[0].workload.kind == "bulk" else _commit_rate
    for entry in active(entries):
        entry.path = run.folder / "written"
        with _new_store(entry):
            rate(entry, watch=True)
    for entry in active(entries):
        if rate is _commit_rate and not entry.cell["syncs"]:
            with _new_store(entry):
                entry.cell["unsynced_rounds"] = [_commit_rate(entry, watch=False, durable=False)]
    for number, entry in turns(entries, run.long_rounds):
        with _new_store(entry):
            entry.rates[number] = rate(entry, watch=False)
    compare(entries)
    for entry in active(entries):
        if unsynced := entry.cell.pop("unsynced_rounds", None):
            entry.cell["unsynced_rows_per_second"] = statistics.median(unsynced)
