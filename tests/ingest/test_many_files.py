"""Far more files than descriptors."""

import subprocess
import sys

PROGRAM = """
import gzip, os, resource
import h5py, numpy as np, pyarrow as pa, pyarrow.feather, pyarrow.parquet, scipy.sparse
import tensorwell as tw

def hdf5(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, **options)

def table(rows):
    return pa.table({"x": rows[:, 0]})

def gzipped(path, data):
    with gzip.open(path, "wb") as file:
        file.write(data)

WRITERS = {
    "npy": np.save,
    "large.npy": lambda path, rows: np.save(path, rows.repeat(20_000, axis=1)),
    "npz": lambda path, rows: np.savez_compressed(path, x=rows),
    "sparse.npz": lambda path, rows: scipy.sparse.save_npz(path, scipy.sparse.csc_array(rows)),
    "h5": lambda path, rows: hdf5(path, rows.repeat(20_000, axis=1)),
    "chunked.h5": lambda path, rows: hdf5(path, rows, chunks=True),
    "parquet": lambda path, rows: pa.parquet.write_table(table(rows), path),
    "arrow": lambda path, rows: pa.feather.write_feather(table(rows), path, "uncompressed"),
    "csv": lambda path, rows: np.savetxt(path, rows, "%d", header="x", comments=""),
    "jsonl.gz": lambda path, rows: gzipped(path, b'{"x": %d}\\n' % rows[0, 0] * 2),
}
COUNT = 120
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
for ending, write in WRITERS.items():
    os.mkdir(folder := ending.replace(".", "_"))
    for number in range(COUNT):
        write(f"{folder}/part-{number}.{ending}", np.full((2, 1), number, "u1"))
    options = {} if ending[-3:] not in ("npy", "npz") else {"name": "x"}
    db = tw.open(f"{folder}.tw", mode="a")
    db.ingest(folder, **options)
    for ds in (tw.dataset(db), tw.dataset(folder, **options)):
        batches = [batch["x"] for batch in tw.Loader(ds, 2 * COUNT, shuffle=True)]
        found = batches[0].toarray() if hasattr(batches[0], "toarray") else batches[0]
        assert sorted(found.reshape(2 * COUNT, -1)[:, 0]) == sorted([*range(COUNT)] * 2), ending
    del ds
"""


def test_every_format_imports_and_reads_in_place(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
