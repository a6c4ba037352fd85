"""Importing CSV and JSON Lines, beside pyarrow's reader followed by an import of its table."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import csv, json

import tensorwell as tw
from benchmarks.harness import race, report


def tables() -> dict[str, pd.DataFrame]:
    rng, rows = np.random.default_rng(0), 600_000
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
        "785 small integers": pd.DataFrame(rng.integers(0, 256, (16_000, 785))).add_prefix("p"),
        "64 floats": pd.DataFrame(rng.normal(size=(80_000, 64)).round(6)).add_prefix("x"),
    }


def compare(what: str, path: Path, frame: pd.DataFrame, read) -> None:
    def imported(source) -> tw.Database:
        shutil.rmtree(folder := path.with_name("imported"), ignore_errors=True)
        (db := tw.open(folder, mode="a")).ingest(source)
        return db

    for source in (path, read(path)):
        db = imported(source)
        for name in frame:
            found, wanted = db[name][:], frame[name].to_numpy()
            if wanted.dtype.kind == "O" and not isinstance(wanted[0], str):
                found, wanted = np.concatenate(list(found)), np.concatenate(wanted)
            assert (found.astype(wanted.dtype) == wanted).all(), name
    ours, theirs = race(lambda: imported(path), lambda: imported(read(path)), rounds=5)
    note = f"{path.stat().st_size / ours / 1e6:.0f} MB/s"
    report(f"{what}: against pyarrow", theirs / ours, note=note)


def run(scratch: Path) -> None:
    path = scratch / "table.csv"
    for name, frame in tables().items():
        frame.to_csv(path, index=False)
        compare(f"CSV, {name}", path, frame, csv.read_csv)
    rng = np.random.default_rng(0)
    tokens = [rng.integers(0, 50_257, length) for length in rng.integers(8, 400, 30_000)]
    texts = [" ".join(map(hex, row[:80])) for row in tokens]
    path = scratch / "table.jsonl"
    for name, frame in {
        "mixed columns": tables()["mixed columns"].round({"score": 8}),
        "text and tokens": pd.DataFrame({"id": range(len(texts)), "text": texts, "tokens": tokens}),
    }.items():
        frame.to_json(path, orient="records", lines=True, date_format="iso", date_unit="s")
        compare(f"JSON Lines, {name}", path, frame, json.read_json)
