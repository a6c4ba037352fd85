"""Sources with a second dimension: cells by genes."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import block_diag

import tensorwell as tw
from tests.formats.support import assert_same
from tests.formats.test_cells import CELLS, COUNTS, GENES, GRAPH, atlas, write_loom

FORMS = pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, np.array])


@pytest.fixture
def save(tmp_path):
    def write(data):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.h5ad"
        data.copy().write_h5ad(path)
        return path

    return write


@FORMS
def test_anndata_lands_on_cells_and_genes(db, save, form):
    data = atlas(form)
    data.varp["similar"] = np.eye(5)
    db.ingest(save(data))
    assert db.dimensions == {"cells": 12, "genes": 5}
    assert db["X"].dims == ("cells", "genes") and db["X"].sparse == (form is not np.array)
    for name, expected in (CELLS | {"var_names": GENES, "similar": np.eye(5)}).items():
        assert_same(db[name][:], expected, name)
    assert db.attrs["pca"]["variance"].tolist() == [2, 1]


def test_a_second_file_adds_cells_and_a_block_of_the_graph(db, save):
    db.ingest(save(atlas()), "spots")
    other = atlas()
    other.var["total"] += 1
    db.ingest(save(other))
    assert db.dimensions == {"spots": 24, "genes": 5}
    assert_same(db["distances"][:], block_diag(GRAPH, GRAPH))


@FORMS
def test_genes_in_another_order_need_align(db, save, form):
    db.ingest(save(atlas(form)))
    shuffled = atlas(form)[:, [3, 0, 4, 1, 2]].copy()
    shuffled.var["length"] = [3, 0, 4, 1, 2]
    version, path = db.version, save(shuffled)
    with pytest.raises(
        tw.SchemaError, match=r"'Actb' in one and 'Pax6' in the other.*align='var_names'"
    ):
        db.ingest(path)
    with pytest.raises(tw.NotFoundError, match="did you mean 'var_names'"):
        db.ingest(path, align="var_name")
    assert db.version == version
    db.ingest(path, align="var_names")
    assert_same(db["X"][12:], COUNTS)
    assert_same(db["spliced"][12:], COUNTS * 2)
    assert db["length"][:].tolist() == [0, 1, 2, 3, 4]


@FORMS
def test_other_genes_need_an_outer_join(db, save, form):
    db.ingest(save(atlas(form)[:, [0, 1, 2]]))
    path = save(atlas(form)[:, [4, 3, 2, 1]])
    with pytest.raises(tw.SchemaError, match="has 4 genes, but the workspace has 3"):
        db.ingest(path)
    with pytest.raises(tw.SchemaError, match=r"'Gfap'.*only in the source.*join='outer'"):
        db.ingest(path, align="var_names")
    db.ingest(path, align="var_names", join="outer")
    order = [0, 1, 2, 4, 3]
    assert db["var_names"][:].tolist() == [GENES[n] for n in order]
    assert_same(
        db["X"][:], np.vstack([COUNTS * [1, 1, 1, 0, 0], COUNTS * [0, 1, 1, 1, 1]])[:, order]
    )


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_labels_cannot_align(db, save):
    db.ingest(save(atlas()))
    with pytest.raises(tw.SchemaError, match="'Actb' twice"):
        db.ingest(save(atlas()[:, [0, 0, 1, 2, 3]]), align="var_names")


def test_labels_under_another_name_are_compared_too(db, save, tmp_path):
    db.ingest(write_loom(tmp_path / "a.loom"), fields=["X"])
    with pytest.raises(tw.SchemaError, match="differently"):
        db.ingest(save(atlas(np.array)[:, ::-1]), fields=["X"])
    db.ingest(save(atlas(np.array)), fields=["X"])
    assert_same(db["X"][:], np.vstack([COUNTS, COUNTS]))


def test_a_graph_alone(db, tmp_path):
    db.ingest(write_loom(tmp_path / "a.loom"), fields="KNN")
    assert_same(db["KNN"][:], GRAPH)


def test_a_view_brings_its_genes(db, save):
    source, copy = db.create_workspace("source"), db.create_workspace("copy")
    source.ingest(save(atlas()))
    copy.ingest(source.select(source["kind"] == "glia", genes=[1, 3]))
    assert copy["var_names"][:].tolist() == ["Gapdh", "Pax6"]
    assert_same(copy["X"][:], COUNTS[1::3][:, [1, 3]])
    assert_same(copy["distances"][:], GRAPH[1::3, 1::3])
    with pytest.raises(tw.SchemaError, match="align"):
        copy.ingest(source.select(genes=[0, 1]))


def test_tensors_made_beforehand_are_used(db, save):
    db.create_dimension("spots")
    db.create_dimension("features")
    db.create_tensor("X", "float64", ("features", "spots"))
    db.create_tensor("total", "float32", ("spots",), nullable=True)
    db.ingest(save(atlas(np.array)), fields=["X", "total"], align="var_names")
    assert db.dimensions == {"spots": 12, "features": 5}
    assert_same(db["X"][:], COUNTS.T)


def test_a_sparse_matrix_goes_into_a_dense_tensor_and_back(db, save):
    for name, forms in {
        "a": (np.array, sparse.csr_matrix),
        "b": (sparse.csr_matrix, np.array),
    }.items():
        workspace = db.create_workspace(name)
        for form in forms:
            workspace.ingest(save(atlas(form)))
        assert_same(workspace["X"][12:], COUNTS)
