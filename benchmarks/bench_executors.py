"""Transforms on processes, against torch's DataLoader."""

from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import race, report, seconds

BATCH = 32
WORKERS = 2


def spin(value: int, turns: int) -> int:
    for _ in range(turns):
        value = (value * 31 + 7) % 65_521
    return value


class Rows:
    """What torch's DataLoader takes: one row at a time."""

    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


def torch_loader(rows: Rows):
    from torch.utils.data import DataLoader

    options = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
    return DataLoader(rows, BATCH, shuffle=True, persistent_workers=True, **options)


def epoch_checking(loader, field: str, expected: int):
    def epoch() -> None:
        assert sum(int(batch[field].sum()) for batch in loader) == expected

    return epoch


def run(scratch: Path) -> None:
    count = 1024
    turns = round(100_000 * 0.001 / min(seconds(lambda: spin(1, 100_000)) for _ in range(9)))
    expected = sum(spin(row, turns) for row in range(count))
    ds = tw.dataset({"x": np.arange(count)}).map_rows(lambda row: {"y": spin(int(row["x"]), turns)})
    loaders = [
        torch_loader(Rows(count, lambda row: {"y": spin(row, turns)})),
        tw.Loader(ds, BATCH, shuffle=True, workers=1),
        tw.Loader(ds, BATCH, shuffle=True, workers=WORKERS, executor="process"),
    ]
    torch, thread, ours = race(*(epoch_checking(each, "y", expected) for each in loaders), rounds=9)
    what, note = "1 ms of Python a row on 2 processes", f"{count / ours:,.0f} rows/s"
    report(f"{what}, against one thread", thread / ours, note=note)
    report(f"{what}, against torch's 2 workers", torch / ours)
