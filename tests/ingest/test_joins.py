"""Labels through every way to join: concat, mix, a later ingest, a list of files, and exports."""

import json
import pickle

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import tensorwell as tw
from tests.formats.support import assert_same, ingested
from tests.images.test_folders import PNG

FORMS = pytest.mark.parametrize("form", [sparse.csr_matrix, np.array])


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_turn(datasets):
    db = tw.open("turn.tw", mode="a")
    for each in datasets:
        db.ingest(each)
    return tw.dataset(db)


def through(name):
    return lambda datasets: tw.dataset(tw.export(tw.concat(datasets), name))


JOINS = {
    "concat": tw.concat,
    "nested": lambda ds: tw.concat([tw.concat(ds[:1]), tw.concat(ds[1:])]),
    "pickled": lambda ds: pickle.loads(pickle.dumps(tw.concat(ds))),
    "mix": lambda ds: tw.mix(ds, list(map(len, ds))),
    "ingest": in_turn,
    "zarr": through("out.zarr"),
    "hdf5": through("out.h5"),
}
every_join = pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
RECIPES = {
    "plain": lambda ds: ds,
    "chosen": lambda ds: ds.take(slice(None, None, -1)).with_index().split([1])[0],
    "mapped": lambda ds: ds.map(lambda batch: {**batch}),
    "rows": lambda ds: ds.map_rows(lambda row: row),
}


def stored(source, name):
    db = tw.open(f"{name}.tw", mode="a")
    db.ingest(source)
    return db


def folder(tmp_path, name, *classes):
    for label in classes:
        (tmp_path / name / label).mkdir(parents=True)
        (tmp_path / name / label / "1.png").write_bytes(PNG)
    return name


def cells(name, genes, form=np.array, **var):
    """Each value is its gene's letter, as a number."""
    X = form(np.array([[float(ord(gene)) for gene in genes]] * 2))
    obs = pd.DataFrame(index=pd.Index([f"{name}{n}" for n in "12"], object))
    data = anndata.AnnData(X, obs, pd.DataFrame(var, pd.Index(list(genes), object)))
    data.write_h5ad(f"{name}.h5ad")
    return f"{name}.h5ad"


@every_join
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_one_class_gets_one_number(tmp_path, join, recipe):
    sources = (
        folder(tmp_path, "one", "bee", "fly"),
        stored(folder(tmp_path, "two", "ant", "bee"), "two"),
    )
    joined = join([recipe(tw.dataset(source)) for source in sources])
    batch = joined[:]
    assert joined.classes() == ["bee", "fly", "ant"]
    assert [joined.classes()[n] for n in batch["label"]] == [p[:3] for p in batch["path"]]


def test_a_weight_of_zero_renumbers_nothing(tmp_path):
    parts = [tw.dataset(folder(tmp_path, name, name)) for name in ("ant", "bee")]
    assert tw.mix(parts, [0, 1])[0]["label"] == 1


def test_a_map_that_renumbers_is_not_renumbered_again(tmp_path):
    one, two = (tw.dataset(folder(tmp_path, name, name), ["label"]) for name in ("ant", "bee"))
    shifted = two.map(lambda batch: {"label": batch["label"] + 5})
    assert tw.concat([one, shifted])[:]["label"].tolist() == [0, 5]
    with pytest.raises(tw.SchemaError, match="a map may have changed"):
        tw.concat([one, two.map(lambda batch: {"label": np.array([0, 7])[batch["label"]]})])


def test_a_join_does_not_move_to_other_numbers(tmp_path):
    first = stored(folder(tmp_path, "one", "ant"), "one")
    joined = tw.concat([tw.dataset(first), tw.dataset(folder(tmp_path, "two", "bee"))])
    first.ingest("one")
    assert joined.at(None)[:]["label"].tolist() == [0, 0, 1]
    first.ingest(folder(tmp_path, "three", "cat"))
    with pytest.raises(tw.SchemaError, match="new classes"):
        joined.at(None)


@every_join
def test_hugging_faces_class_names(join):
    for name, classes in ("a", ["neg", "pos"]), ("b", ["pos", "neg", "odd"]):
        note = {"info": {"features": {"y": {"_type": "ClassLabel", "names": classes}}}}
        table = pa.table({"y": [0, 1, -1], "name": [*classes[:2], "none"]})
        pq.write_table(
            table.replace_schema_metadata({"huggingface": json.dumps(note)}), f"{name}.parquet"
        )
    joined = join([tw.dataset("a.parquet"), tw.dataset("b.parquet")])
    assert [[*joined.classes("y"), "none"][n] for n in joined[:]["y"]] == list(joined[:]["name"])
    with pytest.raises(tw.FormatError, match="classes of 'y'"):
        tw.dataset(["a.parquet", "b.parquet"])


@FORMS
@pytest.mark.parametrize("join", [n for n in JOINS if n != "ingest"])
def test_genes_are_put_in_one_order(join, form):
    sources = cells("a", "abc", form), stored(cells("b", "cab", form), "b")
    joined = JOINS[join]([tw.dataset(source, ["X"], along="cells") for source in sources])
    assert_same(joined[:]["X"], np.array([[97.0, 98, 99]] * 4))


@every_join
@pytest.mark.parametrize(
    "recipe",
    [*RECIPES.values(), lambda ds: ds.map(lambda b: {"X": b["X"] * 2}), lambda ds: ds.windows(2)],
)
def test_other_genes_are_refused(join, recipe):
    parts = [recipe(tw.dataset(cells(name, name), ["X"])) for name in ("ab", "cd")]
    with pytest.raises(tw.SchemaError, match=r"genes.*'a' in one and 'c'.*align='var_names'"):
        join(parts)


@every_join
@pytest.mark.parametrize(
    "way", [lambda frame: frame, pa.table, lambda frame: stored(frame, "naive")]
)
def test_times_with_a_zone_do_not_join_those_without(join, way):
    naive = pd.DataFrame({"t": pd.to_datetime(["2025-02-03 12:00"])})
    zoned = naive.assign(t=naive["t"].dt.tz_localize("Asia/Tokyo"))
    with pytest.raises(tw.SchemaError, match="zone 'Asia/Tokyo'"):
        join([tw.dataset(zoned), tw.dataset(way(naive))])


def test_labels_reach_an_export_through_recipes():
    db = stored(cells("a", "abc", score=[0.1, 0.2, 0.3]), "a")
    db["X"].attrs["units"] = "count"
    rows = tw.dataset(db.select(genes=[2, 0])).take([1])
    for number, (recipe, units) in enumerate(
        [(rows, "count"), (rows.map(lambda b: {"X": np.log(b["X"])}), None)]
    ):
        back = anndata.read_h5ad(tw.export(recipe, f"{number}.h5ad"))
        assert back.var["score"].to_dict() == {"c": 0.3, "a": 0.1}
        assert stored(recipe, f"copy{number}")["X"].attrs.get("units") == units
    flipped = rows.map(lambda batch: {"X": batch["X"][:, ::-1]})
    assert list(anndata.read_h5ad(tw.export(flipped, "flipped.h5ad")).var_names) == ["0", "1"]


@FORMS
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_a_list_is_joined_as_anndata_joins_it(db, form, join):
    paths = [
        cells("a", "abcd", form, score=range(4)),
        cells("b", "ecb", form),
        cells("c", "bfc", form),
    ]
    options = {"align": "var_names", "join": join, "label": "file", "key": "once"}
    assert db.ingest(paths, **options) == db.ingest(paths, **options) == range(6)
    expected = anndata.concat(list(map(anndata.read_h5ad, paths)), join=join, fill_value=0)
    assert db["var_names"][:].tolist() == list(expected.var_names)
    assert db["score"][:].tolist() == ([1, 2] if join == "inner" else [0, 1, 2, 3, None, None])
    assert db["file"][:].tolist() == np.repeat(paths, 2).tolist() and db.version == 1
    for change in lambda: None, lambda: db.delete("cells", [2]), db.compact:
        change()
        kept = expected[db["obs_names"][:].astype(str)].X
        assert_same(tw.dataset(db)[::-1]["X"], kept[::-1])


def test_an_inner_join_deletes_nothing(db):
    db.ingest(cells("a", "ab"))
    db.ingest(cells("b", "cba"), align="var_names", join="inner")
    assert db["X"][:].tolist() == [[97, 98]] * 4
    with pytest.raises(tw.SchemaError, match="would delete 1 stored genes"):
        db.ingest(cells("c", "a"), align="var_names", join="inner")


def test_a_later_file_may_lack_a_sparse_layer(db):
    data = anndata.read_h5ad(path := cells("a", "ab", sparse.csr_matrix))
    data.layers["counts"] = data.X
    data.write_h5ad("b.h5ad")
    db.ingest("b.h5ad")
    with pytest.raises(tw.SchemaError, match="widen=True"):
        db.ingest(path)
    db.ingest(path, widen=True)
    assert db["counts"][:].sum(axis=1).tolist() == [195, 195, 0, 0]


def test_a_few_cells_are_exported_as_cells():
    db = stored(
        cells("a", [chr(200 + n) for n in range(500)], lambda X: sparse.csr_matrix(X.shape)), "a"
    )
    assert anndata.read_h5ad(tw.export(db.select(cells=[0]), "few.h5ad")).shape == (1, 500)


def test_chunks_by_field():
    with ingested(cells("a", "abcd"), chunks={"X": (2, 2)}) as db:
        assert (db["X"].chunks, db["obs_names"].chunks) == ((2, 2), None)
    with pytest.raises(tw.NotFoundError, match="chunks"), ingested("a.h5ad", chunks={"Y": 2}):
        pass


def test_a_result_is_replaced_in_one_commit(db):
    db.ingest({"x": [1, 2]})
    db.create_tensor("y", dims=("rows",), data=[1, 2], replace=True).attrs["old"] = True
    with pytest.raises(tw.SchemaError):
        db.create_tensor("y", dims=("rows",), data=[1], replace=True)
    before = db.version
    db.create_tensor("y", "float32", data=db["y"], dims=("rows",), replace=True)
    assert (db["y"][:].tolist(), db["y"].dtype, dict(db["y"].attrs)) == ([1, 2], "f4", {})
    assert db.version == before + 1 and db.at(before)["y"].dtype == "i8"
    db.create_workspace("w")
    with pytest.raises(tw.SchemaError, match="exists"):
        db.create_tensor("w", data=[1], replace=True)
