"""What holds for every format: detection, refusal, pickling, forks and descriptors."""

import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anndata
import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiledb
import zarr
from pyarrow import feather

import tensorwell as tw
from tests.formats import test_idx
from tests.formats.support import check, cut, in_fork, read_uncached, refuses, saved_recipe

VALUES = np.random.default_rng(0).random((300, 2))
MOST_OPEN_FILES = 64


def table(values):
    return pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values), "y": values[:, 0]})


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=True)


FILES = {
    "x.npy": np.save,
    "x.npz": lambda path, values: np.savez_compressed(path, x=values),
    "x.idx.gz": test_idx.write,
    "x.parquet": lambda path, values: pq.write_table(table(values), path),
    "x.arrow": lambda path, values: feather.write_feather(table(values), path),
    "x.h5": write_hdf5,
    "x.h5ad": lambda path, values: anndata.AnnData(values).write_h5ad(path),
}
FOLDERS = {
    "x.zarr": lambda path, values: zarr.create_array(path, data=values),
    "x.tiledb": lambda path, values: tiledb.from_numpy(str(path), values).close(),
}


def write(folder, name, values=VALUES):
    folder.mkdir(exist_ok=True)
    (FILES | FOLDERS)[name](folder / name, values)
    return folder / name


def holds_values(dataset):
    assert (next(iter(read_uncached(dataset).values())) == VALUES).all()


@pytest.mark.parametrize("name", FILES | FOLDERS)
def test_the_content_tells_the_format(tmp_path, name):
    holds_values(tw.dataset(write(tmp_path, name).rename(tmp_path / "download")))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.99])
def test_cut_files(tmp_path, name, keep):
    cut(write(tmp_path, name), keep)
    refuses(tmp_path / name)


@pytest.mark.parametrize("name", [*FILES, *FOLDERS, "x.loom"])
def test_mislabelled_files(tmp_path, name):
    (tmp_path / name).write_text("<html>404 Not Found</html>")
    refuses(tmp_path / name)
    other = write(tmp_path / "real", "x.h5" if name == "x.npy" else "x.npy")
    shutil.copy(other, tmp_path / name)
    refuses(tmp_path / name)
    holds_values(tw.dataset(tmp_path / name, format=other.suffix))


@pytest.mark.parametrize("name", FILES | FOLDERS)
def test_identity_follows_the_data(tmp_path, name):
    dataset = tw.dataset(write(tmp_path / "a", name))
    saved = pickle.dumps(dataset)
    assert len(saved) < 1000
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b") / name
    assert saved_recipe(tw.dataset(copy)) == saved_recipe(dataset)
    del dataset
    shutil.rmtree(tmp_path / "a")
    write(tmp_path / "a", name, VALUES + 1)
    with pytest.raises(tw.StateError, match="changed"):
        pickle.loads(saved)


@pytest.mark.parametrize("name", FILES | FOLDERS)
def test_reading_after_a_fork(tmp_path, name):
    dataset = tw.dataset(write(tmp_path, name))
    holds_values(dataset)
    assert in_fork(lambda: holds_values(dataset))
    holds_values(dataset)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.parquet", "x.arrow", "x.h5"])
def test_descriptors_stay_bounded(tmp_path, name):
    for row in range(150):
        FILES[name](tmp_path / name.replace("x", f"x_{row}"), VALUES[2 * row : 2 * row + 2])
    before = psutil.Process().num_fds()
    dataset = tw.dataset(tmp_path)
    assert (dataset[:]["x"] == VALUES).all()
    assert psutil.Process().num_fds() <= before + MOST_OPEN_FILES + 4


@pytest.mark.parametrize("name", FILES | FOLDERS)
def test_a_shuffled_epoch_has_every_row(tmp_path, name):
    dataset = tw.dataset(write(tmp_path, name)).with_index()
    batches = list(tw.Loader(dataset, 64, shuffle=tw.BlockShuffle()))
    assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(300))
    assert all((next(iter(batch.values())) == VALUES[batch["index"]]).all() for batch in batches)


def test_paths_as_users_give_them(tmp_path, monkeypatch):
    path = write(tmp_path / "a b [1]", "x.npy")
    monkeypatch.chdir(path.parent)
    for location in ("x.npy", path.as_uri(), (path,), "*.npy"):
        check(location, {"x": VALUES})


def test_mistakes_are_named(tmp_path):
    path = write(tmp_path, "x.npy")
    with pytest.raises(FileNotFoundError, match=r"no file or folder .*y\.npy"):
        tw.dataset(tmp_path / "y.npy")
    with pytest.raises(tw.SchemaError, match=r"no option 'nmae'.*name"):
        tw.dataset(path, nmae="x")
    with pytest.raises(tw.SchemaError, match=r"no format 'xls'.*parquet"):
        tw.dataset(path, format="xls")
    with pytest.raises(tw.FormatError, match="differ in format"):
        tw.dataset([path, write(tmp_path, "x.parquet")])
    (tmp_path / "empty").mkdir()
    refuses(tmp_path / "empty")


def test_a_format_imports_only_its_own_library(tmp_path):
    program = (
        "import sys, tensorwell as tw; tw.dataset(sys.argv[1])[[0]];"
        "assert not {'pyarrow', 'h5py', 'zarr', 'scipy', 'pandas', 'tiledb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, write(tmp_path, "x.npz")], check=True)


@pytest.mark.parametrize("name", ["x.npz", "x.parquet", "x.arrow", "x.h5", "x.zarr"])
def test_a_fork_while_another_thread_reads(tmp_path, name):
    dataset, stop = tw.dataset(write(tmp_path, name)), threading.Event()

    def keep_reading():
        with tw.Loader(dataset, len(dataset), workers=0, memory=1) as uncached:
            batches = uncached.repeat()
            while not stop.is_set():
                assert (next(batches)["x"] == VALUES).all()

    holds_values(dataset)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            assert all(in_fork(lambda: holds_values(dataset)) for _ in range(8))
        finally:
            stop.set()
        reader.result()


def test_json_is_data_only_when_it_is_named(tmp_path):
    write(tmp_path, "x.npy")
    (tmp_path / "info.json").write_text('[{"a": 1}, {"a": 2}]')
    holds_values(tw.dataset(tmp_path))
    check(tmp_path / "info.json", {"a": [1, 2]})
