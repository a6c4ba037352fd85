"""The training runs whose states are frozen, each as the script that resumes it would define it."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

import tensorwell as tw
from tests.release.model import plain

RANKS = 3
BATCH_SIZE = 4


class Run(NamedTuple):
    """`define` makes the dataset from the workspace "train" and the folder of frozen files."""

    define: Any
    shuffle: Any = True
    options: dict = {}  # noqa: RUF012
    # Whether the rows that follow are the same with any batch size and world size.
    elastic: bool = True


class Squares(tw.Source):
    schema = {"id": tw.Field("int64")}  # noqa: RUF012

    def __len__(self):
        return 10**12

    def read(self, rows, fields):
        return {"id": rows}


def ids(ws, _=None):
    return tw.dataset(ws, ["id"])


def raw_draws(batch, rng):
    """The generator's own bits, as NumPy does not promise what its distributions make of them."""
    return {"id": batch["id"], "draw": rng.bit_generator.random_raw(np.shape(batch["id"])) >> 48}


def mixed(ws, _):
    few, many = ids(ws).split([0.2, 0.8])
    return tw.mix([few, many, tw.dataset({"id": np.arange(1000, 1030)})], [0.1, 0.7, 0.2])


def filtered(ws, _):
    kept = tw.dataset(ws).filter((ws["id"] > 9) & ~ws["sensor"].isin(["s1"]))
    return kept.filter(lambda batch: batch["id"] % 4 != 0, fields="id").keep("id").with_index()


def view(ws, _):
    late = ws["time"] >= np.datetime64(3, "s")
    return ids(ws.select((ws["score"] < np.float32(4e6)) & late & (ws["sensor"] != "s2")))


def windows(ws, _):
    rule = {"time": "time", "max_gap": np.timedelta64(1, "s"), "by": "sensor"}
    return tw.dataset(ws).windows(3, stride=2, **rule).keep("id")


def joined(ws, _):
    ordered = tw.dataset(ws).sort("score", descending=True).keep("id")
    return tw.concat([ordered.take(slice(5, 90)), ids(ws).take([7, 7, 200, 1])])


def arrays(*_):
    numbers = np.arange(100)
    columns = {"id": numbers, "name": [f"n{n}" for n in numbers], "x": numbers.astype("float32")}
    return tw.dataset(columns | {"tokens": [[n] * (n % 3) for n in numbers]})


def from_file(name, shuffle=True):
    return Run(lambda _, files: tw.dataset(files / name), shuffle)


RUNS = {
    "in order": Run(ids, False),
    "exact": Run(ids),
    "every field": Run(lambda ws, _: tw.dataset(ws).keep("id", "sensor", "tokens")),
    "tensors in a dict": Run(lambda ws, _: tw.dataset({"renamed": ws["id"]})),
    "view": Run(view),
    "blocks": Run(ids, tw.BlockShuffle(32, block_rows=8)),
    "default blocks": Run(ids, tw.BlockShuffle()),
    "pieces of blocks": Run(ids, tw.BlockShuffle(64)),
    "cut epochs": Run(ids, options={"samples_per_epoch": 100, "last": "drop"}),
    "long epochs": Run(ids, options={"samples_per_epoch": 250, "last": "pad"}, elastic=False),
    "local": Run(ids, options={"local": True}, elastic=False),
    "mix": Run(mixed),
    "mix of blocks": Run(mixed, tw.BlockShuffle(16, block_rows=4)),
    "filter": Run(filtered),
    "split": Run(lambda ws, _: ids(ws).split({"a": 0.7, "b": 0.3}, seed=5)["a"]),
    "split by": Run(lambda ws, _: tw.dataset(ws).split([0.5, 0.5], by="time")[1].keep("id")),
    "sort, take and concat": Run(joined),
    "windows": Run(windows),
    "offsets": Run(lambda ws, _: tw.dataset(ws).windows({-1: ["id"], 1: ["id"]}, by="sensor")),
    "pack": Run(lambda ws, _: tw.dataset(ws).pack("tokens", 5)),
    "random map": Run(lambda ws, _: ids(ws).map(raw_draws, rng=True), elastic=False),
    "random map_rows": Run(lambda ws, _: ids(ws).map_rows(raw_draws, rng=True)),
    "arrays": Run(arrays),
    "own source": Run(lambda *_: tw.dataset(Squares())),
    "npy": from_file("id.npy"),
    "csv": from_file("table.csv", tw.BlockShuffle()),
    "json lines": from_file("table.jsonl"),
    "parquet": from_file("table.parquet", tw.BlockShuffle(30)),
    "arrow": from_file("table.arrow", tw.BlockShuffle(30)),
    "hdf5": from_file("table.h5", tw.BlockShuffle(30)),
    "zarr": from_file("table.zarr", tw.BlockShuffle(30)),
    "several files": from_file("part-*.npz"),
    "image folder": Run(lambda _, files: tw.dataset(files / "images", ["label"])),
}


def write_files(folder):
    """The files that `RUNS` read, written by their formats' own libraries."""
    import h5py
    import pyarrow.feather
    import pyarrow.parquet
    import zarr
    from PIL import Image

    numbers = np.arange(90)
    folder.mkdir()
    np.save(folder / "id.npy", numbers)
    (folder / "table.csv").write_text("id,name\n" + "".join(f"{n},n{n}\n" for n in numbers))
    (folder / "table.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in numbers))
    table = pyarrow.table({"id": numbers})
    pyarrow.parquet.write_table(table, folder / "table.parquet", row_group_size=10)
    pyarrow.feather.write_feather(table, folder / "table.arrow", chunksize=10)
    with h5py.File(folder / "table.h5", "w") as file:
        file.create_dataset("id", data=numbers, chunks=(10,))
    zarr.open_group(folder / "table.zarr").create_array("id", data=numbers, chunks=(15,))
    for number, part in enumerate(np.split(numbers, 2)):
        np.savez(folder / f"part-{number}.npz", id=part)
    for number in range(40):
        (home := folder / "images" / f"class{number % 7}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(home / f"{number}.png")


def loader_for(run, dataset, rank, **changes):
    settings = {"batch_size": BATCH_SIZE, "shuffle": run.shuffle, "seed": 11, "world_size": RANKS}
    return tw.Loader(dataset, rank=rank, **settings | run.options | changes)


def rows_of(batch):
    if isinstance(batch, dict):
        return [list(row) for row in zip(*map(rows_of, batch.values()), strict=True)]
    return plain(batch)


def rows_to_come(batches):
    """The rest of this epoch and the start of the next, or as much as the shorter runs have."""
    return [row for batch in islice(batches, 24) for row in rows_of(batch)]


def record(run, ws, files):
    """A state from the middle of epoch 1, and the rows that each rank went on to hand out."""
    dataset, follows = run.define(ws, files), []
    for rank in range(RANKS):
        with loader_for(run, dataset, rank) as loader:
            loader.set_epoch(1)
            batches = loader.repeat()
            next(batches), next(batches)
            state = loader.state_dict()
            follows.append(rows_to_come(batches))
    return {"state": state, "follows": follows}
