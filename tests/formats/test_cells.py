"""AnnData and loom."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import tensorwell as tw
from tests.formats.support import assert_same, check, dims_of, ingested, refuses

COUNTS = sparse.random_array((12, 5), density=0.4, random_state=0, dtype="f4").toarray()
GRAPH = sparse.random_array((12, 12), density=0.2, random_state=1).toarray()
GENES = ["Actb", "Gapdh", "Sox2", "Pax6", "Gfap"]
KINDS = ["neuron", "glia", None] * 4


def atlas(form=sparse.csr_matrix):
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical(KINDS),
            "total": COUNTS.sum(1),
            "age": pd.array([1, None] * 6, "Int16"),
        },
        index=[f"c{n}" for n in range(12)],
    )
    data = anndata.AnnData(form(COUNTS), obs, pd.DataFrame({"total": COUNTS.sum(0)}, index=GENES))
    data.layers["spliced"] = form(COUNTS * 2)
    data.obsm["X_umap"], data.varm["PCs"] = COUNTS[:, :2].copy(), COUNTS.T[:, :3].copy()
    data.obsp["distances"] = sparse.csr_matrix(GRAPH)
    data.uns = {"title": "atlas", "pca": {"variance": np.array([2.0, 1.0]), "steps": 3}}
    return data


CELLS = {
    "X": COUNTS,
    "spliced": COUNTS * 2,
    "obs_names": [f"c{n}" for n in range(12)],
    "kind": KINDS,
    "total": COUNTS.sum(1),
    "age": [1, None] * 6,
    "X_umap": COUNTS[:, :2],
    "distances": GRAPH,
}


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
@pytest.mark.parametrize("ending", ["h5ad", "zarr", "h5"])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, np.array])
def test_anndata(tmp_path, form, ending):
    path, data = tmp_path / f"a.{ending}", atlas(form)
    data.write_zarr(path) if ending == "zarr" else data.write_h5ad(path, compression="gzip")
    assert check(path, CELLS).schema["X"].sparse == (form is not np.array)
    with ingested(path) as db:
        assert (db["X"].dims, db["distances"].dims) == (("cells", "genes"), ("cells", "cells"))
        on_genes = [name for name, dims in dims_of(db).items() if dims[0] == "genes"]
        assert on_genes == ["var_names", "var.total", "PCs"]
        assert db["var_names"][:].tolist() == GENES
        assert db.attrs["title"] == "atlas" and db.attrs["pca"]["steps"] == 3


def test_raw_has_genes_of_its_own(tmp_path):
    data = atlas()
    data.raw = data.copy()
    data[:, :2].copy().write_h5ad(tmp_path / "a.h5ad")
    assert_same(tw.dataset(tmp_path / "a.h5ad")[:]["raw.X"], COUNTS)
    with ingested(tmp_path / "a.h5ad") as db:
        assert db.dimensions == {"cells": 12, "genes": 2, "raw_genes": 5}
        assert {("genes",), ("raw_genes",)} <= set(dims_of(db).values())


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, np.array])
def test_along_genes(tmp_path, form):
    atlas(form).write_h5ad(tmp_path / "a.h5ad")
    batch = tw.dataset(tmp_path / "a.h5ad", ["X", "var_names"], along="genes")[[2]]
    assert batch["var_names"] == ["Sox2"]
    assert_same(batch["X"], COUNTS.T[[2]])


def test_files_from_before_encodings_were_named(tmp_path):
    matrix = sparse.csr_matrix(COUNTS)
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        file["X/data"], file["X/indices"], file["X/indptr"] = (
            matrix.data,
            matrix.indices,
            matrix.indptr,
        )
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=COUNTS.shape)
        file["obs"] = np.array(
            [(b"c", n % 2) for n in range(12)], [("index", "S2"), ("kind", "i1")]
        )
        file["uns/kind_categories"] = np.array([b"a", b"b"])
        file["var/_index"], file["var/set"] = GENES, np.zeros(5, "i1")
        file["var/__categories/set"] = ["core"]
        file["var"].attrs.update({"_index": "_index", "column-order": ["set"]})
    check(tmp_path / "old.h5ad", {"X": COUNTS, "obs_names": ["c"] * 12, "kind": ["a", "b"] * 6})
    with ingested(tmp_path / "old.h5ad") as db:
        assert (db["set"].dims, db["set"][:].tolist()) == (("genes",), ["core"] * 5)


def test_a_list_needs_the_same_genes(tmp_path):
    paths = [tmp_path / f"{name}.h5ad" for name in "abc"]
    for path, data in zip(paths, [atlas(), atlas(), atlas()[:, ::-1].copy()], strict=True):
        data.write_h5ad(path)
    assert_same(tw.dataset(paths[:2], ["X"])[[13, 0]]["X"], COUNTS[[1, 0]])
    with pytest.raises(tw.FormatError, match=r"differ in their genes.*align="):
        tw.dataset(paths)


@pytest.mark.parametrize(
    ("part", "value"), [("X/indices", 5), ("X/indptr", 999), ("obs/kind/codes", 9)]
)
def test_positions_out_of_range(tmp_path, part, value):
    atlas().write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        file[part][1] = value
    refuses(tmp_path / "a.h5ad")


def write_loom(path):
    edges = sparse.coo_array(GRAPH)
    with h5py.File(path, "w") as file:
        file.create_dataset("matrix", data=COUNTS.T, chunks=(2, 4), compression="gzip")
        file["layers/spliced"] = COUNTS.T * 2
        file["row_attrs/Gene"] = GENES
        file["col_attrs/CellID"] = np.array([b"caf&#233;"] * 12)
        file["col_attrs/tSNE"] = COUNTS[:, :2]
        for name, part in zip("abw", (edges.row, edges.col, edges.data), strict=True):
            file[f"col_graphs/KNN/{name}"] = part[::-1]
        file["attrs/LOOM_SPEC_VERSION"] = "3.0.0"
        file.attrs["title"] = np.bytes_(b"cortex")
    return path


@pytest.mark.parametrize("as_sparse", [False, True])
def test_loom(tmp_path, as_sparse):
    expected = {
        "X": COUNTS,
        "spliced": COUNTS * 2,
        "CellID": ["café"] * 12,
        "tSNE": COUNTS[:, :2],
        "KNN": GRAPH,
    }
    path = write_loom(tmp_path / "a.loom")
    schema = check(path, expected, sparse=as_sparse).schema
    assert schema["X"].sparse == as_sparse and schema["KNN"].sparse
    with ingested(path, sparse=as_sparse) as db:
        assert (db["Gene"].dims, db["Gene"][:].tolist()) == (("genes",), GENES)
        assert dict(db.attrs) == {"title": "cortex", "LOOM_SPEC_VERSION": "3.0.0"}
