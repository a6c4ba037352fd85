"""Reading CSV and JSON Lines, types and all, beside pandas, which holds the file in memory."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import race, report
from tensorwell._sources.opening import open_files


def tables() -> dict[str, pd.DataFrame]:
    rng, rows = np.random.default_rng(0), 150_000
    mixed = {
        "id": np.arange(rows),
        "time": np.datetime64("2024-01-01T00:00:00") + rng.integers(0, 10**8, rows),
        "city": rng.choice(["Oslo", "New York, NY", "Zürich", "Lima"], rows),
        "price": rng.integers(0, 10**6, rows) / 100,
        "count": rng.integers(0, 50, rows),
        "score": rng.random(rows),
    }
    return {
        "mixed columns": pd.DataFrame(mixed),
        "785 small integers": pd.DataFrame(rng.integers(0, 256, (4000, 785))).add_prefix("p"),
        "64 floats": pd.DataFrame(rng.normal(size=(20_000, 64)).round(6)).add_prefix("x"),
    }


def read_all(path: Path) -> dict[str, np.ndarray]:
    source = open_files(path)
    batches = list(source.stream(list(source.schema)))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in source.schema}


def compare(what: str, path: Path, frame: pd.DataFrame, peer) -> None:
    for name, column in read_all(path).items():
        assert (column == frame[name].to_numpy()).all(), name
    ours, theirs = race(lambda: read_all(path), peer, rounds=3, warm_up=False)
    note = f"{path.stat().st_size / ours / 1e6:.0f} MB/s"
    report(f"{what}: both passes, against pandas", theirs / ours, note=note)


def run(scratch: Path) -> None:
    csv, jsonl = scratch / "table.csv", scratch / "table.jsonl"
    for name, frame in tables().items():
        frame.to_csv(csv, index=False)
        dates = ["time"] if "time" in frame else None
        compare(f"CSV, {name}", csv, frame, lambda dates=dates: pd.read_csv(csv, parse_dates=dates))
    frame = tables()["mixed columns"].round(8)
    frame.to_json(jsonl, orient="records", lines=True, date_format="iso")
    compare("JSON Lines, mixed columns", jsonl, frame, lambda: pd.read_json(jsonl, lines=True))
