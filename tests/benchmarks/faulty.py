"""A contender that misbehaves as its setting `fault` says, for the benchmark to catch."""

import numpy as np

from benchmarks.peers.contenders import limit
from benchmarks.peers.workloads import BATCH

VERSION, STORE, LAYOUT, FIELDS = "0", limit.STORE, limit.LAYOUT, limit.FIELDS
SETTINGS = {"read": {"in_ram": True}, "commits": {}}
describe, write, stored = limit.describe, limit.write, limit.stored


def _order(fault: str, count: int) -> np.ndarray:
    rng, rows = np.random.default_rng(0), np.arange(count)
    if fault == "unshuffled":
        return rows
    if fault == "shuffled in halves":
        return rng.permuted(rows.reshape(2, -1), axis=1).ravel()
    if fault == "shuffled in runs":
        return rng.permutation(rows.reshape(-1, 4)).ravel()
    order = rng.permutation(count)
    if fault == "repeats a row":
        order[1] = order[0]
    return order[:-1] if fault == "drops a row" else order


def reader(job):
    take, fault = limit.taker(job, stored(job)), job.settings.fault

    def epoch():
        order = _order(fault, job.source.rows)
        for start in range(0, len(order), BATCH):
            batch = take(order[start : start + BATCH])
            if fault == "changes a value" and start:
                batch["x"][-1, -1] += 1
            yield batch

    return epoch


def appender(job, durable: bool):
    append = limit.appender(job, durable)
    return lambda start, block: start == len(block["x"]) or append(start, block)
