"""Runs workloads, and gives their results."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from benchmarks.peers.contenders import Contender
from benchmarks.peers.runner import reading, writing
from benchmarks.peers.runner.entry import Entry, Run
from benchmarks.peers.runner.processes import Failed
from benchmarks.peers.workloads import Workload


def _result(entries: list[Entry]) -> dict:
    for entry in entries:
        entry.cell.pop("first_batches", None)
    return {"rows": entries[0].rows, "cells": {each.contender.name: each.cell for each in entries}}


def measure(
    run: Run, workloads: Sequence[Workload], contenders: Sequence[Contender], scale: float
) -> Iterator[tuple[Workload, dict]]:
    """Each workload's result, as soon as it is known."""
    for contender in contenders:
        with suppress(Failed):  # Its entries will say why.
            run.servers.start(contender)

    def entries(workload: Workload) -> list[Entry]:
        taking_part = [each for each in contenders if workload.name in each.only or not each.only]
        return [Entry(run, each, workload, scale) for each in taking_part]

    waiting = list(workloads)
    while waiting:
        first = waiting[0]
        if first.kind in ("bulk", "commits"):
            together = {first: entries(first)}
            writing.measure(run, together[first])
        else:
            reads = [w for w in waiting if w.data == first.data and w.kind in ("read", "cold")]
            together = {workload: entries(workload) for workload in reads}
            by_kind = {workload.kind: found for workload, found in together.items()}
            reading.measure(run, by_kind.get("read", []), by_kind.get("cold", []))
        for workload, found in together.items():
            waiting.remove(workload)
            yield workload, _result(found)
