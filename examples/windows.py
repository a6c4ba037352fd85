"""Windows over a time series: what Petastorm calls NGrams, with none lost where files divide.

Usage: python examples/windows.py
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tensorwell as tw


def time_pairs(windows):
    batch = windows[:]
    return list(zip(batch[0]["time"].tolist(), batch[1]["time"].tolist(), strict=True))


with tempfile.TemporaryDirectory() as folder:
    times = np.array([0, 3, 8, 10, 11, 20, 23])
    paths = [Path(folder, f"part-{number}.parquet") for number in range(3)]
    for number, path in enumerate(paths):
        own = times[times // 10 == number]
        pq.write_table(pa.table({"time": own, "file": own // 10, "speed": own * 0.5}), path)

    ds = tw.dataset(paths)
    spec = {0: ["time", "speed"], 1: ["time"]}
    print("across files:", time_pairs(ds.windows(spec, time="time", max_gap=4)))
    print("within files:", time_pairs(ds.windows(spec, time="time", max_gap=4, by="file")))

none = tw.dataset({"time": np.arange(0, 100, 5)}).windows(2, time="time", max_gap=1)
print(f"too far apart: {len(none)} windows, {len(list(tw.Loader(none, 8)))} batches")

seconds = np.arange(100) * 0.01
ds = tw.dataset({"timestamp": seconds, "sensor_a": np.sin(seconds), "sensor_b": np.cos(seconds)})
sensors, time = re.compile("sensor_.*"), re.compile("time.*")

singles = ds.windows({0: [sensors]}, time=time, max_gap=0.012)
print(f"windows of one: {len(singles)} of {len(ds)} rows")

steps = ds.windows({-1: [sensors], 0: ["sensor_a"]}, time=time, max_gap=0.012)
batch = next(iter(tw.Loader(steps, 32, shuffle=True)))
print(f"offsets: {list(batch)}, fields: {list(batch[-1])}")

batch = next(iter(tw.Loader(ds.windows(10, time=time, max_gap=0.012), 32, shuffle=True)))
print("with a time axis:", batch["sensor_a"].shape)
