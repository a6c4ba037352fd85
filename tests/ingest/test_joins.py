"""Labels through every way to join: concat, mix, a later ingest, a list of files, and exports."""

import json
import pickle

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiledb
import xarray as xr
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


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("nested", [lambda label: {"label": label}, lambda label: (label,)])
def test_a_cast_in_a_map_does_not_hide_other_classes(tmp_path, nested, dtype):
    parts = [tw.dataset(folder(tmp_path, name, name), ["label"]) for name in ("ant", "bee")]
    with pytest.raises(tw.SchemaError, match="classes"):
        tw.concat([part.map(lambda batch: nested(batch["label"].astype(dtype))) for part in parts])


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


def exported(name, source, classes=None, **attrs):
    db = stored(source, name)
    if classes:
        db.attrs["classes"] = classes
    for tensor, own in attrs.items():
        db[tensor].attrs.update(own)
    return tw.export(db, f"{name}.parquet")


def test_a_list_of_parquet_exports_is_matched_by_its_labels():
    names = [None, ["ant", "bee"], ["bee", "fly"]]
    paths = [exported(f"e{n}", {"label": [0, 1]}, own) for n, own in enumerate(names)]
    for source in paths, "e*.parquet", stored(paths, "all"):
        joined = pickle.loads(pickle.dumps(tw.dataset(source)))
        assert joined[:]["label"].tolist() == [0, 1, 0, 1, 1, 2]
        assert joined.classes() == ["ant", "bee", "fly"]
    assert tw.dataset(paths[:2]).classes() == ["ant", "bee"]


def test_parquet_exports_in_other_units_are_refused():
    paths = [exported(u, {"t": [1.0], "n": [2]}, t={"units": u}) for u in ("K", "degC")]
    with pytest.raises(tw.FormatError, match=r"units of 't'.*fields="):
        tw.dataset(paths)
    assert tw.dataset(paths, ["n"])[:]["n"].tolist() == [2, 2]
    pq.write_table(pa.table({"t": [3.0]}), "plain.parquet")
    db = stored(["plain.parquet", paths[0]], "both")
    assert db["t"].attrs["units"] == "K" and db["n"][:].tolist() == [None, 2]


@pytest.mark.parametrize("lons", [2, 3])
def test_parquet_exports_are_turned_to_agree(lons):
    cube = xr.Dataset({"t": (("time", "lat", "lon"), np.arange(6.0 * lons).reshape(3, 2, lons))})
    paths = [exported("a", cube), exported("b", cube.transpose("time", "lon", "lat"))]
    assert_same(tw.dataset(paths)[:]["t"], np.concatenate([cube["t"]] * 2))


def test_each_parquet_export_is_decoded_by_its_own_note():
    times = np.array(["2001"], "M8[Y]"), np.array(["2002-03"], "M8[M]")
    paths = [tw.export({"t": each}, f"{n}.parquet") for n, each in enumerate(times)]
    assert_same(tw.dataset(paths)[:]["t"], np.concatenate(times))


@pytest.mark.parametrize("name", ["a.parquet", "a.h5", "a.zarr"])
def test_a_tensor_takes_its_workspaces_classes_along(db, name):
    db.ingest({"label": [0, 1]})
    db.attrs["classes"] = ["ant", "bee"]
    assert tw.dataset(tw.export(db["label"], name)).classes() == ["ant", "bee"]
    with pytest.warns(UserWarning, match="class names of 'label'"):
        tw.export(db, "a.npz")


@every_join
@pytest.mark.parametrize("rows", [[0.0, 1.0], [True, False], [[1, 0], [0, 1]]], ids=str)
def test_classes_that_cannot_be_renumbered_are_refused(join, rows):
    parts = [stored({"label": np.array(rows)}, name) for name in "ab"]
    parts[0].attrs["classes"], parts[1].attrs["classes"] = ["ant", "bee"], ["bee", "ant"]
    assert tw.dataset(parts[0]).classes() == ["ant", "bee"]
    with pytest.raises(tw.SchemaError, match="classes of 'label'"):
        join(list(map(tw.dataset, parts)))


def enum_file(name, members):
    kind = h5py.enum_dtype(members, "i2")
    with h5py.File(name, "w") as file:
        file.create_dataset("kind", data=list(members.values()), dtype=kind)
        file["row"] = np.array([(n,) for n in members.values()], [("kind", kind)])
    return name


@every_join
@pytest.mark.parametrize("field", ["kind", "row.kind"])
def test_an_hdf5_enum_names_its_classes(join, field):
    paths = enum_file("a.h5", {"cat": 0, "dog": 1}), enum_file("b.h5", {"dog": 1, "cat": 3})
    for joined in join(list(map(tw.dataset, paths))), tw.dataset(list(paths)):
        assert joined.classes(field)[:2] == ["cat", "dog"]
        assert sorted(joined[:][field]) == [0, 0, 1, 1]
    with h5py.File("a.h5") as file:
        assert tw.dataset({"y": file["kind"]}).classes("y") == ["cat", "dog"]


@pytest.mark.parametrize("other", [{"cat": 9000, "dog": 5000}, {"cat": 0, "dog": 1}])
def test_enums_that_are_no_list_of_classes_must_agree(other):
    paths = [enum_file("a.h5", {"cat": 5000, "dog": 9000}), enum_file("b.h5", other)]
    assert stored([paths[0]] * 2, "same")["kind"].attrs["flag_meanings"] == "cat dog"
    with pytest.raises(tw.FormatError, match="flag_meanings"):
        tw.dataset(paths)


def netcdf(name, data):
    data.to_netcdf(f"{name}.nc")
    return f"{name}.nc"


def test_a_list_keeps_what_only_a_later_file_says():
    bare = xr.Dataset({"t": (("time", "z"), np.ones((3, 2)))})
    full = bare.assign_coords(z=[5, 6]).assign(t=bare["t"].assign_attrs(units="K"))
    more = full.assign_coords(level=("z", ["low", "high"]))
    db = stored([netcdf(n, data) for n, data in enumerate([bare, full, more])], "all")
    assert db["t"].attrs["units"] == "K"
    assert (db["z"][:].tolist(), db["level"][:].tolist()) == ([5, 6], ["low", "high"])


def at_heights(units, heights):
    coordinate = ("z",)[: np.ndim(heights)], heights, {"units": units}
    cube = np.ones((3, *np.shape(heights)))
    return xr.Dataset({"t": (("time", "z")[: cube.ndim], cube)}, {"z": coordinate})


WAYS = {"file": netcdf, "object": lambda _, data: data, "stored": lambda n, data: stored(data, n)}


@every_join
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        (("m", [1.0, 2]), ("km", [1.0, 2]), "units of 'z'"),
        (("m", 2.0), ("km", 2.0), "units of 'z'"),
        (("m", 2.0), ("m", 10.0), "their 'z'.*along='z'"),
    ],
)
def test_coordinates_must_mean_the_same(join, way, first, second, why):
    one, two = (way(name, at_heights(*own)) for name, own in (("a", first), ("b", second)))
    with pytest.raises(tw.SchemaError, match=why):
        join([tw.dataset(one), tw.dataset(two)])


def test_coordinates_are_not_aligned_across_units(db):
    db.ingest(at_heights("degrees_north", [1.0, 2]))
    db.ingest(at_heights("degree_N", [2.0, 1]), align="z")
    with pytest.raises(tw.SchemaError, match="units of 'z'"):
        db.ingest(at_heights("km", [2.0, 1]), align="z")


def test_files_of_one_time_each_are_rows():
    days = [
        xr.Dataset(
            {"t": (("y", "x"), np.full((2, 3), day, "f4"))},
            {"time": pd.Timestamp(2024, 1, day), "y": [5, 6], "height": day},
        )
        for day in (1, 2)
    ]
    paths = [netcdf(n, day) for n, day in enumerate(days)]
    with pytest.raises(tw.FormatError, match="along='height'"):
        tw.dataset(paths)
    db, expected = (
        tw.open("days.tw", mode="a"),
        xr.concat(days, "time", coords=["height"], compat="equals"),
    )
    db.ingest(paths, along="time")
    assert db["t"].dims == ("time", "y", "x") and db["y"][:].tolist() == [5, 6]
    for source in tw.dataset(paths, along="time"), tw.dataset(db, along="time"):
        assert set(source.schema) == {"t", "time", "height"}
        for name, rows in source[[1, 0]].items():
            assert_same(rows, expected[name].values[::-1])


def test_a_grid_that_no_tensor_names_is_not_offered_align(db):
    grids = [
        xr.Dataset({"t": (("time", "y", "x"), np.ones((3, 2, 2)))}, {"lat": (("y", "x"), lat)})
        for lat in (np.ones((2, 2)), np.zeros((2, 2)))
    ]
    db.ingest(grids[0])
    for attempt in lambda: db.ingest(grids[1]), lambda: tw.concat(list(map(tw.dataset, grids))):
        with pytest.raises(tw.SchemaError, match="one grid") as refusal:
            attempt()
        assert "align" not in str(refusal.value)


@every_join
@pytest.mark.parametrize("names", [("row", "pos"), ("__dim_0", "__dim_1")])
@pytest.mark.parametrize("lowest", [0, 1])
def test_tiledb_columns_keyed_from_0_and_from_1(tmp_path, join, names, lowest):
    for name, low, first in ("a", 0, 0), ("b", lowest, 1):
        dims = [tiledb.Dim(n, domain=(low, 9), tile=2, dtype="i4") for n in names]
        schema = tiledb.ArraySchema(tiledb.Domain(*dims), attrs=[tiledb.Attr("v")])
        tiledb.Array.create(str(tmp_path / name), schema)
        with tiledb.open(str(tmp_path / name), "w") as array:
            array[low : low + 1, first : first + 2] = np.ones((1, 2))
    with pytest.raises(tw.SchemaError, match="first_keys of 'v'"):
        join([tw.dataset("a"), tw.dataset("b")])


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (4, 3)}, {"fill": 7}, {"codec": "zstd"}], ids=str
)
def test_rows_appended_while_the_columns_grew(db, options):
    """As an outer join leaves them, with later changes on top."""
    rng, expected = np.random.default_rng(0), np.zeros((0, 0), "f4")
    db.create_dimension("cells"), db.create_dimension("genes")
    X = db.create_tensor("X", "float32", ("cells", "genes"), **options)
    for step in range(6):
        blank = np.full((len(expected), 3), -0.0 if step == 4 else options.get("fill", 0), "f4")
        db.append("genes", {"X": blank})
        db.append("cells", {"X": (rows := rng.random((5, 3 + 3 * step), "f4"))})
        expected = np.vstack([np.hstack([expected, blank]), rows])

    def check():
        picks = rng.integers(len(expected), size=40)
        assert_same(tw.dataset(db, along="cells")[picks]["X"], expected[picks])
        for columns in slice(None), slice(2, 11), slice(14, None), [9, 1, 2, 2], slice(0, None, 2):
            assert_same(X[:, columns], expected[:, columns])

    check()
    X[3, 12] = expected[3, 12] = 5
    check()
    db.delete("cells", [0, 7]), db.delete("genes", [4])
    expected = np.delete(np.delete(expected, [0, 7], 0), 4, 1)
    check()
    db.compact()
    check()


def test_an_outer_join_stores_no_zeros_for_earlier_cells(tmp_path):
    db = tw.open("joined.tw", mode="a")
    db.create_dimension("cells"), db.create_dimension("genes")
    db.create_tensor("X", "float64", ("cells", "genes"), codec="none")
    db.ingest(cells("a", "ab"))
    before = set((tmp_path / "joined.tw/data").iterdir())
    db.append("genes", {"X": np.zeros((2, 50_000)), "var_names": [""] * 50_000})
    added = set((tmp_path / "joined.tw/data").iterdir()) - before
    assert sum(path.stat().st_size for path in added) < 2 * 50_000 * 8


def test_an_outer_join_of_measurements_has_nan_for_its_fill(db):
    parts = [at_heights("m", z) for z in ([1.0, 2], [2.0, 3], [4.0, 1])]
    parts = [part.assign(t=part["t"].assign_attrs(units="K")) for part in parts]
    db.ingest([netcdf(n, part) for n, part in enumerate(parts)], align="z", join="outer")
    assert_same(db["t"][:], xr.concat(parts, "time", join="outer")["t"].values)
    assert np.isnan(db["t"].fill)


def test_a_tensor_takes_its_genes_along(db):
    one, two = (stored(cells(name, name), name)["X"] for name in ("ab", "ba"))
    db.ingest(one)
    with pytest.raises(tw.SchemaError, match="align='var_names'"):
        db.ingest(two)
    db.ingest(two, align="var_names")
    assert db["X"][:].tolist() == [[97, 98]] * 4
    assert list(anndata.read_h5ad(tw.export(two, "X.h5ad")).var_names) == ["b", "a"]
    assert np.load(tw.export(two, "X.npy")).shape == (2, 2)
