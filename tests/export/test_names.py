"""No name that comes from data leads out of the target, or takes another's place."""

import zipfile

import anndata
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw

NAMES = [
    *("../up", "../../up", "..", ".", "", "a", "a/b", "a%2Fb", "a/", "a//b", "A", "x.npy", "x"),
    *("part1", "part2", "_private", ".hidden", "é", "e\u0301", "nul\0a", "nul\0b", "line\nbreak"),
    *("l" * 300, "l" * 301, "_index", "%", "k=v"),
]
TARGETS = {"npy": "out", "npz": "out.npz", "hdf5": "out.h5", "zarr": "out.zarr"}
TARGETS |= {"parquet": "out.parquet"}


@pytest.fixture
def deep(tmp_path):
    """A folder from which every name here stays within the test's own."""
    (folder := tmp_path / "one" / "two" / "three").mkdir(parents=True)
    return folder


def outside(tmp_path, target):
    files = (path for path in tmp_path.rglob("*") if path.is_file() and "theirs" not in path.name)
    return [path for path in files if path != target and target not in path.parents]


@pytest.mark.parametrize("format", TARGETS)
def test_fields_come_back_under_their_own_names(tmp_path, deep, format):
    names = [*NAMES, str(tmp_path / "absolute")]
    pq.write_table(pa.table({n: [i, -i] for i, n in enumerate(names)}), deep / "theirs.parquet")
    target = tw.export(deep / "theirs.parquet", deep / TARGETS[format], format=format)
    assert not outside(tmp_path, target)
    back = tw.dataset(target)[:]
    assert {n: back[n].tolist() for n in back} == {n: [i, -i] for i, n in enumerate(names)}
    tw.export(deep / "theirs.parquet", target, format=format, overwrite=True)


def test_the_members_of_an_archive_unpack_within_their_folder(deep):
    tw.export({name: [1] for name in [*NAMES, "..\\up", "/root"]}, deep / "out.npz")
    members = zipfile.ZipFile(deep / "out.npz").namelist()
    assert len(set(members)) == len(NAMES) + 2
    assert not [member for member in members if "/" in member or "\\" in member]


@pytest.mark.parametrize("format", TARGETS)
def test_workspaces_come_back_under_their_own_names(tmp_path, deep, format):
    places = ["..", "../..", "_private", ".hidden", "k=v", "w", "w/part-0.parquet", "w/x.npy"]
    with h5py.File(deep / "theirs.h5", "w") as file:
        for number, place in enumerate(places):
            file[f"{place}/x"] = [number]
    target = tw.export(deep / "theirs.h5", deep / TARGETS[format], format=format)
    assert not outside(tmp_path, target)
    for number, place in enumerate(places):
        assert {n: c.tolist() for n, c in tw.dataset(target, split=place)[:].items()} == {
            "x": [number]
        }


def test_anndata_keeps_each_column(deep):
    names = ["a", "a/b", "../X", "_index", "."]
    target = tw.export({name: [number] for number, name in enumerate(names)}, deep / "out.h5ad")
    assert anndata.read_h5ad(target).obs.to_numpy().tolist() == [[0, 1, 2, 3, 4]]
    assert {n: c.item() for n, c in tw.dataset(target)[:].items()} == dict(
        zip(names, range(5), strict=True)
    )


@pytest.mark.parametrize("name", ["out.h5", "out.zarr", "out.h5ad", "out.parquet"])
def test_attrs_keep_their_keys(db, tmp_path, name):
    attrs = {"a/b": 1, "a_b": 2, "tensorwell": 3, "CLASS": "DIMENSION_SCALE", "pandas_type": "x"}
    attrs["inner"] = {"a\0b": 1, "a\0c": 2, "$bytes": "text"}
    db.ingest({"x": [1]})
    db.attrs.update(attrs)
    back = tw.open(tmp_path / "back", mode="a")
    back.ingest(tw.export(db, tmp_path / name))
    assert {key: back.attrs[key] for key in attrs} == attrs


def test_a_name_that_parquet_gives_to_a_part_is_refused(tmp_path):
    with pytest.raises(tw.SchemaError, match=r"'z\.real' would name both"):
        tw.export({"z": np.array([1j]), "z.real": [5.0]}, tmp_path / "out.parquet")
