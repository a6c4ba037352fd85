"""Bulk writes and small commits, each round into a new store, which is then read back."""

import statistics
from contextlib import ExitStack

from benchmarks.peers import files
from benchmarks.peers.runner.entry import Entry, Run, active, compare
from benchmarks.peers.runner.processes import peak_memory
from benchmarks.peers.workloads import COMMITS

COMMIT_BOXES = 2.5


def _bulk_round(entry: Entry) -> None:
    first = not entry.rates
    with entry.session() as session, ExitStack() as watching:
        session.call("hold")
        files.sync(entry.run.folder)
        if first:
            watching.enter_context(peak_memory([session], entry.cell))
        returned, durable = session.call("write_held")
        entry.late_imports = session.call("late_imports")
    entry.rates.append(entry.rows / durable)
    if not entry.cell["syncs"]:
        entry.cell.setdefault("unsynced_rounds", []).append(entry.rows / returned)
    if first:
        entry.cell["disk_bytes"] = files.bytes_in(entry.path)
        with entry.session() as session:
            session.call("check_stored", [0], entry.rows)


def _commit_rate(entry: Entry, durable: bool, watch: bool) -> float:
    rows, writers = entry.rows, entry.workload.writers
    with entry.session() as session:
        session.call("create", rows)
    starts = range(rows, rows * (1 + writers + COMMITS), rows)
    shares = [list(starts[writer::writers]) for writer in range(writers)]
    with ExitStack() as stack:
        sessions = [stack.enter_context(entry.session()) for _ in shares]
        for session, share in zip(sessions, shares, strict=True):
            session.call("hold_commits", share, rows)
        with ExitStack() as watching:
            if watch:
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


def _commit_round(entry: Entry) -> None:
    first = not entry.rates
    entry.rates.append(_commit_rate(entry, durable=True, watch=first))
    if first and not entry.cell["syncs"]:
        entry.empty_store()
        entry.cell["unsynced_rounds"] = [_commit_rate(entry, durable=False, watch=False)]


def measure(run: Run, entries: list[Entry]) -> None:
    for entry in entries:
        entry.path = run.folder / "written"
    for _ in range(run.long_rounds):
        for entry in active(entries):
            entry.empty_store()
            with entry.attempt():
                (_bulk_round if entry.workload.kind == "bulk" else _commit_round)(entry)
            entry.remove_store()
    compare(entries, run.long_rounds)
    for entry in active(entries):
        if unsynced := entry.cell.pop("unsynced_rounds", None):
            entry.cell["unsynced_rows_per_second"] = statistics.median(unsynced)
