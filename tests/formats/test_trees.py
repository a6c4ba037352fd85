"""HDF5 and Zarr."""

import json

import h5py
import numpy as np
import pytest
import zarr

import tensorwell as tw
from tests.formats.support import (
    block_edges,
    check,
    cut,
    dims_of,
    ingested,
    refuses,
    warns_of_exact_shuffle,
    why_unreadable,
)
from tests.limits import set_limits

GRID = np.random.default_rng(0).random((50, 4, 3))
WORDS = np.array([f"é{n}" for n in range(50)], object)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    set_limits(monkeypatch, _SMALLEST_BLOCK=64)
    set_limits(monkeypatch, STREAM_BYTES=4096)


@pytest.mark.parametrize("layout", [{}, {"chunks": True, "compression": "gzip"}])
def test_hdf5_types(tmp_path, layout):
    path, runs = tmp_path / "a.h5", [np.arange(n % 4, dtype="i2") for n in range(50)]
    records = np.array([(n, b"ab") for n in range(50)], [("id", "i4"), ("tag", "S2")])
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, data in {
            "grid": GRID.astype(">f8"),
            "flag": GRID > 0.5,
            "wave": GRID * 1j,
            "fixed": np.array([word.encode() for word in WORDS]),
            "jpeg": np.array([b"\xff\xd8"] * 50),
            "table": records,
        }.items():
            file.create_dataset(name, data=data, **layout)
        file.create_dataset("text", data=WORDS, dtype=h5py.string_dtype(), **layout)
        file.create_dataset("runs", (50,), h5py.vlen_dtype("i2"), **layout)[:] = runs
        file.create_dataset("unwritten", (50,), "i4", fillvalue=7, **layout)
        file["title"] = "a scalar"
        file["alias"], file["lost"] = h5py.SoftLink("/grid"), h5py.SoftLink("/nowhere")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
        file.create_dataset("pointers", (50,), h5py.ref_dtype)
        file.attrs.update(rate=np.float32(0.5), names=[b"a", b"b"], me=file.ref)
        file["grid"].attrs["unit"] = "m"
    expected = {"grid": GRID, "alias": GRID, "flag": GRID > 0.5, "wave": GRID * 1j, "runs": runs}
    expected |= {"fixed": WORDS, "text": WORDS, "jpeg": [b"\xff\xd8"] * 50, "unwritten": [7] * 50}
    expected |= {"table.id": np.arange(50), "table.tag": ["ab"] * 50}
    unreadable = ["lost", "outside", "pointers"]
    assert warns_of_exact_shuffle(check(path, expected, unreadable)) == bool(layout)
    with ingested(path, exclude=unreadable) as db:
        assert dict(db.attrs) == {"rate": 0.5, "names": ["a", "b"]}
        assert dict(db["grid"].attrs) == {"unit": "m"}
        assert (db["title"].dims, db["title"][()]) == ((), "a scalar")


def test_hdf5_groups(db, tmp_path):
    path = tmp_path / "a.hdf5"
    with h5py.File(path, "w") as file:
        file["train/x"], file["test/x"] = GRID[:40], GRID[40:]
        file["train/extra/y"], file["train/loop"] = np.arange(40), file["train"]
    assert set(db.ingest(path)) == {"train", "test", "train/extra"}
    assert set(db["train"].workspaces) == {"extra"}
    check(path, {"x": GRID[40:]}, split="test")
    assert tw.dataset(path, ["train/x", "train/extra/y"])[[39]]["train/extra/y"] == [39]
    with pytest.raises(tw.SchemaError, match="several sets of rows"):
        tw.dataset(path, ["train/x", "test/x"])


def test_hdf5_dimension_scales(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["heat"], file["time"], file["depth"] = GRID, np.arange(50), np.arange(4)
        for axis, name in enumerate(["time", "depth"]):
            file[name].make_scale(name)
            file["heat"].dims[axis].attach_scale(file[name])
    check(path, {"heat": GRID, "time": np.arange(50)})
    with ingested(path) as db:
        assert dims_of(db) == {"heat": ("time", "depth", 3), "time": ("time",), "depth": ("depth",)}
        assert db.dimensions == {"time": 50, "depth": 4}
    check(path, {"heat": GRID.swapaxes(0, 1), "depth": np.arange(4)}, along="depth")


def test_the_file_can_be_written_once_its_source_is_gone(tmp_path):
    for _ in range(2):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", data=GRID, chunks=True)
        assert len(tw.dataset(tmp_path / "a.h5")[:3]["x"]) == 3


def test_damaged_hdf5(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        chunk = file.create_dataset("x", data=GRID, compression="gzip").id.get_chunk_info(0)
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + 20)
        file.write(bytes(20))
    refuses(path)
    cut(path)
    refuses(path)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups(tmp_path, version):
    group = zarr.open_group(
        tmp_path / "g.zarr", mode="w", zarr_format=version, attributes={"a": [1]}
    )
    times = np.arange(50).astype("M8[s]")
    group.create_array("grid", data=GRID, chunks=(7, 2, 3))
    group.create_array("times", data=times, attributes={"clock": "UTC"})
    group.create_array("text", shape=(50,), dtype=str)[:] = WORDS
    group.create_array("blob", shape=(50,), dtype=zarr.dtype.VariableLengthBytes())[:] = np.array(
        [b"\0a\0"] * 50, object
    )
    expected = {"grid": GRID, "times": times, "text": WORDS, "blob": [b"\0a\0"] * 50}
    dataset = check(tmp_path / "g.zarr", expected)
    assert warns_of_exact_shuffle(dataset) and block_edges(dataset) == [*range(0, 50, 7), 50]
    with ingested(tmp_path / "g.zarr") as db:
        assert (dict(db.attrs), dict(db["times"].attrs)) == ({"a": [1]}, {"clock": "UTC"})


def test_one_sharded_zarr_array_along_any_axis(tmp_path):
    path = tmp_path / "heat.zarr"
    zarr.create_array(
        path, data=GRID, chunks=(5, 4, 3), shards=(10, 4, 3), dimension_names=list("tyx")
    )
    check(path, {"heat": GRID})
    with ingested(path) as db:
        assert db["heat"].dims == ("t", "y", "x")
    check(path, {"heat": np.moveaxis(GRID, 2, 0)}, along="x")
    with pytest.raises(tw.NotFoundError, match="along 'z'"):
        tw.dataset(path, along="z")
    cut(path / "c/1/0/0")
    refuses(path)


@pytest.mark.parametrize("key", ["compressor", "filters"])
def test_zarr_pickle_codecs_are_never_run(tmp_path, key):
    group = zarr.open_group(tmp_path / "g.zarr", mode="w", zarr_format=2)
    group["x"] = group["trap"] = np.arange(3)
    mark = tmp_path / "g.zarr/trap/.zarray"
    codec = {"id": "pickle"} if key == "compressor" else [{"id": "pickle"}]
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {key: codec}))
    check(tmp_path / "g.zarr", {"x": [0, 1, 2]}, unreadable=["trap"])
    assert "pickled" in why_unreadable(tmp_path / "g.zarr", "trap")
    refuses(mark.parent, "pickled")
