"""Parquet read in place, and imports, against pyarrow and against a plain copy."""

import os
import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

import tensorwell as tw
from benchmarks.harness import drain, peak_megabytes, race, report
from benchmarks.workloads import BATCH, Arrays, small_rows, wide_rows

ROWS_IN_4_GB = 1_310_720


def as_table(arrays: Arrays) -> pa.Table:
    def column(array: np.ndarray) -> pa.Array:
        if array.ndim == 1:
            return pa.array(array)
        return pa.FixedSizeListArray.from_arrays(array.reshape(-1), array[0].size)

    return pa.table({name: column(array) for name, array in arrays.items()})


def pyarrow_batches(path: Path, batch_size: int):
    for batch in pq.ParquetFile(path).iter_batches(batch_size):
        yield [
            column.flatten().to_numpy().reshape(len(column), -1)
            if pa.types.is_fixed_size_list(column.type)
            else column.to_numpy()
            for column in batch.columns
        ]


def parquet_in_place(scratch: Path, what: str, arrays: Arrays, group_rows: int | None) -> None:
    path = scratch / "in_place.parquet"
    pq.write_table(as_table(arrays), path, row_group_size=group_rows)

    def epoch(index: bool = False):
        # Opened anew, so that no decoded block is left from the round before.
        dataset = tw.dataset(path)
        return tw.Loader(
            dataset.with_index() if index else dataset, BATCH, shuffle=tw.BlockShuffle()
        )

    os.sync()
    seen = []
    for batch in epoch(index=True):
        seen.append(batch["index"])
        for name, array in arrays.items():
            assert np.array_equal(batch[name].ravel(), array[batch["index"]].ravel())
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(array)))
    ours, *theirs = race(
        lambda: drain(epoch()),
        lambda: drain(pyarrow_batches(path, BATCH)),
        lambda: drain(pyarrow_batches(path, 4096)),
        rounds=3,
        warm_up=False,
    )
    note = f"{len(array) / ours:,.0f} rows/s"
    report(f"Parquet in place / iter_batches, {what}", min(theirs) / ours, note=note)


def write_synced(path: Path, buffers) -> None:
    with open(path, "wb") as file:
        for buffer in buffers:
            file.write(buffer)
        file.flush()
        os.fsync(file.fileno())


def read_hdf5(path: Path):
    with h5py.File(path) as file:
        return [array[:] for array in file.values()]


def imports(scratch: Path, arrays: Arrays) -> None:
    np.save(scratch / "vector.npy", arrays["vector"])
    pq.write_table(as_table(arrays), scratch / "a.parquet", row_group_size=8192)
    with h5py.File(scratch / "a.h5", "w") as file:
        file.update(arrays)
    readers = {
        "vector.npy": lambda path: [np.load(path)],
        "a.parquet": lambda path: (c for batch in pyarrow_batches(path, 4096) for c in batch),
        "a.h5": read_hdf5,
    }
    out = scratch / "out"

    def clear() -> None:
        # Else each round would write to memory that the page cache has never touched.
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    for name, read in readers.items():

        def copy(path=scratch / name, read=read):
            write_synced(out / "bytes", read(path))

        def ingest(path=scratch / name):
            with tw.open(out / "db", mode="a") as db:
                db.ingest(path)

        _, theirs, _, ours = race(clear, copy, clear, ingest, rounds=5)
        assert np.array_equal(tw.open(out / "db")["vector"][:], arrays["vector"])
        note = f"{arrays['vector'].nbytes / ours / 1e6:,.0f} MB/s"
        report(
            f"import / read, write and fsync, {Path(name).suffix}",
            theirs / ours,
            note=note,
        )
        (scratch / name).unlink()


def large_imports(scratch: Path) -> None:
    piece = wide_rows(8192)["vector"]
    count = ROWS_IN_4_GB // len(piece)

    def npy(path: Path) -> None:
        with open(path, "wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (ROWS_IN_4_GB, 768)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines([piece] * count)

    def hdf5(path: Path) -> None:
        with h5py.File(path, "w") as file:
            array = file.create_dataset("vector", (ROWS_IN_4_GB, 768), "f4", chunks=(256, 768))
            for start in range(0, ROWS_IN_4_GB, len(piece)):
                array[start : start + len(piece)] = piece

    def parquet(path: Path) -> None:
        table = pa.concat_tables([as_table({"vector": piece})] * count)
        options = {"use_dictionary": False, "compression": None, "write_statistics": False}
        pq.write_table(table, path, row_group_size=ROWS_IN_4_GB // 4, **options)

    for name, write in {"vector.npy": npy, "a.h5": hdf5, "a.parquet": parquet}.items():
        path = scratch / name
        write(path)
        pa.default_memory_pool().release_unused()
        with tw.open(scratch / "large.tw", mode="a") as db:
            peak = peak_megabytes(lambda db=db, path=path: db.ingest(path))
            assert len(db["vector"]) == ROWS_IN_4_GB
            assert np.array_equal(db["vector"][-len(piece) :], piece)
        report(f"memory to import 4 GB, {path.suffix}", peak, "MB")
        path.unlink()
        shutil.rmtree(scratch / "large.tw")


def outer_join(scratch: Path, what: str, form, cells: int, genes: int) -> None:
    """Eight files, each with nine tenths of the genes, in an order of its own."""
    rng, paths, total = np.random.default_rng(0), [], 0.0
    for number in range(8):
        names = rng.permutation(genes)[: genes * 9 // 10].astype(str).astype(object)
        counts = sparse.random_array((cells, len(names)), density=0.05, dtype="f4", rng=rng).ceil()
        paths.append(scratch / f"{number}.h5ad")
        anndata.AnnData(form(counts), var=pd.DataFrame(index=names)).write_h5ad(paths[-1])
        total += counts.nnz
    with tw.open(scratch / f"{what}.tw", mode="a") as db:
        for path in paths:
            db.ingest(path, align="var_names", join="outer")
        joined = tw.Loader(tw.dataset(db, ["X"], along="cells"), BATCH, shuffle=True)
        db.compact()
        compacted = tw.Loader(tw.dataset(db, ["X"], along="cells"), BATCH, shuffle=True)
        assert sum(int(batch["X"].sum()) for batch in joined) == total
        before, after = race(lambda: drain(joined), lambda: drain(compacted))
    report(f"epoch after an outer join / after compact(), {what}", after / before)


def speeds(scratch: Path) -> None:
    wide, rng = wide_rows(100_000), np.random.default_rng(0)
    columns = {f"c{index}": rng.random(2_000_000, dtype=np.float32) for index in range(16)}
    parquet_in_place(scratch, "small rows", small_rows(), 4096)
    parquet_in_place(scratch, "wide rows", wide, 4096)
    parquet_in_place(scratch, "wide rows in one row group", wide, None)
    parquet_in_place(scratch, "16 plain columns", columns, 65_536)
    imports(scratch, wide)
    outer_join(scratch, "sparse", sparse.csr_matrix, 5000, 20_000)
    outer_join(scratch, "dense", lambda counts: counts.toarray(), 5000, 2000)


def run(scratch: Path) -> None:
    # First, before the other jobs have left free memory in the allocators.
    large_imports(scratch)
    speeds(scratch)
