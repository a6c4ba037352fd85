import json

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from ml_dtypes import bfloat16
from scipy import sparse

import tensorwell as tw
from tests.formats.support import as_lists, assert_same
from tests.formats.test_cells import COUNTS, GENES, GRAPH, atlas
from tests.limits import set_limits

ROWS = 6
GRID = np.arange(ROWS * 6).reshape(ROWS, 2, 3)
HOLES = np.arange(ROWS) % 3 == 1
PIXELS = np.random.default_rng(0).integers(256, size=(ROWS, 4, 5, 3), dtype="u1")
PLAIN = {
    "big": np.array([2**64 - 1, 0, 1, 2, 3, 2**63], "u8"),
    "odd": np.array([np.nan, -0.0, np.inf, 1, 2, 3], "f2"),
    "flag": HOLES,
    "grid": GRID.astype("i2"),
    "wave": (GRID * (1 + 2j)).astype("c8"),
    "text": np.array(["", "é🙂", "007", "a b", "x", "y"], object),
    "blob": np.array([b"a\0b", b"\xff\0a", b"abc", b"cde", b"def", b"efg"], object),
    **{
        f"{kind}.{unit}": np.array([1, -2, "NaT", 4, 5, 6], f"{kind}8[{unit}]")
        for kind, unit in [("M", "ns"), ("M", "s"), ("M", "D"), ("M", "M"), ("m", "h"), ("m", "Y")]
    },
}
RAGGED = [np.ones((n % 3, 2), "f4") * n for n in range(ROWS)]
SPECIAL = {
    "brain": ("bfloat16", (2, 3), {}, GRID.astype(bfloat16)),
    "holes": ("int64", (), {"nullable": True}, np.ma.array(np.arange(ROWS) + 2**62, mask=HOLES)),
    "slabs": (
        "float32",
        (2, 3),
        {"nullable": True},
        [None if h else g for h, g in zip(HOLES, GRID, strict=True)],
    ),
    "whole": ("int8", (), {"nullable": True}, np.arange(ROWS)),
    "maybe": ("string", (), {"nullable": True}, ["a", None, "", "b", None, "c"]),
    "pairs": ("string", (2,), {}, np.array([["a", "b"]] * ROWS, object)),
    "boxes": ("float32", (None, 2), {}, RAGGED),
    "gaps": (
        "float32",
        (2, None),
        {"nullable": True},
        [None if h else r.T for h, r in zip(HOLES, RAGGED, strict=True)],
    ),
    "words": ("string", (None,), {}, [np.array(["w"] * n, object) for n in range(ROWS)]),
    "counts": ("float32", (5,), {"sparse": True}, sparse.csr_array(COUNTS[:ROWS])),
    "photo": ("uint8", (4, 5, 3), {"codec": "png"}, PIXELS),
    "crops": (
        "uint8",
        (None, None, 3),
        {"codec": "png"},
        [p[: n % 3 + 1] for n, p in enumerate(PIXELS)],
    ),
    "hollow": ("int8", (0,), {}, np.zeros((ROWS, 0), "i1")),
}
ATTRS = {
    "title": "é",
    "n": 3,
    "mixed": [1, "a", None],
    "nested": {"a": [1.5]},
    "mean": np.arange(3.0),
    "shape": "x",
    "raw": b"\0",
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    set_limits(monkeypatch, STREAM_BYTES=2048)


def fill(workspace, rows=slice(None), special=SPECIAL):
    with workspace.database.transaction():
        workspace.create_dimension("samples")
        for name, array in PLAIN.items():
            dtype = {"text": "string", "blob": "bytes"}.get(name, array.dtype)
            workspace.create_tensor(name, dtype, ("samples", *array.shape[1:]))
        for name, (dtype, shape, options, _) in special.items():
            workspace.create_tensor(name, dtype, ("samples", *shape), **options)
        values = PLAIN | {name: entry[3] for name, entry in special.items()}
        workspace.append("samples", {name: column[rows] for name, column in values.items()})
        workspace.attrs.update(ATTRS)
        workspace["grid"].attrs["unit"] = "m"
    return workspace


def described(workspace):
    def attrs(owner):
        return json.dumps(dict(owner.attrs), sort_keys=True, default=repr)

    tensors = {
        name: (t.field, t.dims, attrs(t), as_lists(t[...])) for name, t in workspace.tensors.items()
    }
    children = {name: described(child) for name, child in workspace.workspaces.items()}
    return {"attrs": attrs(workspace), **tensors, **children}


def reimported(path):
    db = tw.open(path.with_name("back.tw"), mode="a")
    db.ingest(path)
    return db


@pytest.mark.parametrize("rows", [slice(None), slice(0)], ids=["full", "empty"])
@pytest.mark.parametrize("name", ["t.parquet", "t.h5", "t.zarr"])
def test_every_kind_comes_back(db, tmp_path, name, rows):
    back = reimported(tw.export(fill(db, rows), tmp_path / name))
    assert described(back) == described(db) and list(back.tensors) == list(db.tensors)


@pytest.mark.parametrize("name", ["t.parquet", "t.h5", "t.zarr"])
def test_nested_workspaces_come_back(db, tmp_path, name):
    db.create_workspace("a").create_workspace("b").ingest({"x": GRID})
    db.create_workspace("c").ingest({"x": GRID[:2]}, "items")
    assert described(reimported(tw.export(db, tmp_path / name))) == described(db)


@pytest.mark.parametrize("name", ["t.h5", "t.zarr"])
def test_every_dimension_comes_back(db, tmp_path, name):
    db.create_dimension("genes")
    db.create_dimension("cells")
    db.create_tensor("gene", "string", ("genes",), data=GENES)
    db.create_tensor("dense", dims=("genes", "cells"), data=COUNTS.T)
    db.create_tensor(
        "by_gene", dims=("genes", "cells"), data=sparse.csr_array(COUNTS.T), sparse=True
    )
    db.create_tensor("graph", dims=("cells", "cells"), data=sparse.csr_array(GRAPH), sparse=True)
    db.create_tensor("loadings", dims=(2, "genes"), data=COUNTS[:2])
    db.create_tensor("table", data=np.eye(12))
    db.create_tensor("rate", data=np.float32(0.5))
    db.create_tensor("species", "string", (), data="mouse")
    assert described(reimported(tw.export(db, tmp_path / name))) == described(db)


def test_other_libraries_read_the_exports(db, tmp_path):
    fill(db)
    table = pq.read_table(tw.export(db, tmp_path / "t.parquet"))
    assert (
        table["grid"].to_pylist() == GRID.tolist()
        and table["maybe"].to_pylist() == SPECIAL["maybe"][3]
    )
    assert table["photo"].to_pylist() == list(db["photo"].encoded[:])
    assert table["M.ns"].to_pandas().isna().tolist() == [False, False, True, False, False, False]
    with h5py.File(tw.export(db, tmp_path / "t.h5", compression="gzip")) as file:
        for root in (file, zarr.open(tw.export(db, tmp_path / "t.zarr"))):
            assert (root["grid"][:] == GRID).all() and (root["photo"][:] == PIXELS).all()
            assert root.attrs["title"] == "é" and root["grid"].attrs["unit"] == "m"
            assert_same(anndata.io.read_elem(root["counts"]), COUNTS[:ROWS])


def test_npy_npz_and_folders(db, tmp_path):
    fill(db.create_workspace("train"), special={})
    tw.export(db, tmp_path / "folder", format="npy")
    with np.load(tw.export(db, tmp_path / "t.npz")) as archive:
        for name, array in PLAIN.items():
            assert_same(np.load(tmp_path / f"folder/train/{name}.npy"), array, name)
            assert_same(archive[f"train/{name}"], array, name)
    assert_same(reimported(tmp_path / "folder")["train/grid"][:], GRID)
    assert_same(np.load(tw.export(db["train/grid"], tmp_path / "g.npy")), GRID)
    assert_same(np.load(tw.export(db["train"], tmp_path / "f.npy", fields="flag")), HOLES)
    with pytest.raises(tw.SchemaError, match=r"one array.*fields="):
        tw.export(db, tmp_path / "all.npy")


def test_npy_keeps_the_order_of_axes(db, tmp_path):
    db.create_dimension("time")
    db.create_tensor("x", dims=(ROWS, "time", 3), data=GRID)
    assert_same(np.load(tw.export(db, tmp_path / "x.npy", along="time")), GRID)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("t.npy", "holes"),
        ("t.npy", "boxes"),
        ("t.npz", "counts"),
        ("t.h5ad", "boxes"),
        ("t.h5ad", "blob"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(db, tmp_path, name, field):
    with pytest.raises(tw.SchemaError, match=f"'{field}'.*cannot hold"):
        tw.export(fill(db), tmp_path / "out" / name, fields=[field])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["t.npy", "t.h5"])
def test_a_final_nul_is_not_lost(tmp_path, name):
    with pytest.raises(tw.SchemaError, match="cannot hold"):
        tw.export({"text": np.array(["a\0"], object)}, tmp_path / name)


@pytest.mark.parametrize("form", [sparse.csr_matrix, np.array])
def test_anndata_comes_back_as_it_was(db, tmp_path, form):
    original = atlas(form)
    original.raw = original.copy()
    original.write_h5ad(tmp_path / "in.h5ad")
    db.ingest(tmp_path / "in.h5ad")
    data = anndata.read_h5ad(tw.export(db, tmp_path / "out.h5ad"))
    pd.testing.assert_frame_equal(data.obs, original.obs)
    pd.testing.assert_frame_equal(data.var, original.var)
    assert sparse.issparse(data.X) == (form is not np.array)
    assert_same(data.X, COUNTS)
    assert_same(data.raw.X, COUNTS)
    for slot in ("layers", "obsm", "varm", "obsp"):
        for key, value in getattr(original, slot).items():
            assert_same(getattr(data, slot)[key], value)
    assert data.uns["pca"]["steps"] == 3
    assert described(reimported(tmp_path / "out.h5ad")) == described(db)


def test_a_workspace_of_ones_own_becomes_anndata(db, tmp_path):
    db.create_dimension("cells")
    db.create_dimension("genes")
    db.create_tensor("gene", "string", ("genes",), data=GENES)
    db.create_tensor("embedding", dims=("cells", 12), data=GRAPH)
    db.create_tensor(
        "expression", dims=("genes", "cells"), data=sparse.csr_array(COUNTS.T), sparse=True
    )
    db.create_tensor(
        "score", dims=("cells",), data=np.ma.masked_less(np.arange(12.0), 1), nullable=True
    )
    db.attrs.update(ATTRS)
    data = anndata.read_h5ad(tw.export(db, tmp_path / "t.h5ad"))
    assert_same(data.X, COUNTS)
    assert list(data.var_names) == GENES and list(data.obsm) == ["embedding"]
    assert data.obs["score"].isna().sum() == 1
    back = reimported(tmp_path / "t.h5ad")
    assert (
        set(back.tensors) == set(db.tensors) and described(back)["attrs"] == described(db)["attrs"]
    )


def test_parquet_says_what_it_leaves_out(db, tmp_path):
    atlas().write_h5ad(tmp_path / "in.h5ad")
    db.ingest(tmp_path / "in.h5ad")
    with pytest.warns(UserWarning, match="leaves out 'var_names'"):
        tw.export(db, tmp_path / "cells.parquet")
    genes = pq.read_table(tw.export(db, tmp_path / "genes.parquet", fields="var_names"))
    assert genes.to_pydict() == {"var_names": GENES}


@pytest.mark.parametrize("name", ["t.parquet", "t.h5", "t.zarr", "t.npy", "t.npz"])
def test_views_and_datasets(db, tmp_path, name):
    db.ingest({"t": np.arange(1000)})
    tw.export(db.select(db["t"] >= 400), tmp_path / name)
    assert tw.dataset(tmp_path / name)[:]["t"].tolist() == list(range(400, 1000))
    doubled = tw.dataset(db).take([5, 3]).map(lambda batch: {"t": batch["t"] * 2})
    tw.export(doubled, tmp_path / name, overwrite=True)
    assert tw.dataset(tmp_path / name)[:]["t"].tolist() == [10, 6]


@pytest.mark.parametrize("name", ["t.parquet", "t.h5", "t.zarr", "t.npy", "t.h5ad"])
def test_a_target_is_whole_or_as_it_was(db, tmp_path, name):
    db.ingest({"t": np.arange(1000)})
    target = tw.export(db, tmp_path / "out" / name)
    db.ingest({"t": np.arange(1000)})

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(FileExistsError, match="overwrite=True"):
        tw.export(db, target)
    for path in (target, target.with_stem("new")):
        with pytest.raises(KeyboardInterrupt):
            tw.export(db, path, overwrite=True, progress=interrupt)
    assert list(target.parent.iterdir()) == [target] and len(tw.dataset(target)) == 1000


def test_one_version_is_written_while_others_commit(db, tmp_path):
    for name in "ab":
        db.create_workspace(name).ingest({"t": np.arange(1000)})

    def spoil(done, total):
        assert total == 2000
        db["a/t"][:] = db["b/t"][:] = -1

    with h5py.File(tw.export(db, tmp_path / "t.h5", progress=spoil)) as file:
        assert file["a/t"][:].tolist() == file["b/t"][:].tolist() == list(range(1000))


def test_mistakes_are_named(db, tmp_path):
    db.ingest({"t": [1]})
    with pytest.raises(tw.SchemaError, match="format="):
        tw.export(db, tmp_path / "t.xlsx")
    with pytest.raises(tw.SchemaError, match=r"no option 'level'.*compression"):
        tw.export(db, tmp_path / "t.parquet", level=3)
    with pytest.raises(FileExistsError, match="not replaced"):
        tw.export(db, tmp_path / "test.tw", format="zarr", overwrite=True)
    (tmp_path / "file").touch()
    with pytest.raises(tw.StorageError, match="Cannot write"):
        tw.export(db, tmp_path / "file" / "t.h5")
