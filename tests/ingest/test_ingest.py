import json
import re
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy import sparse

import tensorwell as tw
from tests.formats import test_arrow, test_idx, test_opening
from tests.formats.support import DATA, assert_same, cut, needs_data
from tests.limits import set_limits

VALUES = test_opening.VALUES


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    set_limits(monkeypatch, STREAM_BYTES=2048)


@pytest.mark.parametrize("name", test_opening.FILES | test_opening.FOLDERS)
def test_every_format_creates_then_appends(db, tmp_path, name):
    path, version = test_opening.write(tmp_path, name), db.version
    assert list(db.ingest(path)) == list(range(300))
    assert list(db.ingest(str(path))) == list(range(300, 600))
    assert db.version == version + 2
    assert_same(db["X" if name == "x.h5ad" else "x"][:], np.concatenate([VALUES, VALUES]))


def test_every_arrow_type(db):
    db.ingest(test_arrow.TABLE)
    for name, (_, field, expected) in test_arrow.TYPES.items():
        assert db[name].field == field
        assert_same(db[name][:], expected, name)


def test_a_folder_of_idx_files(db, tmp_path):
    (tmp_path / "mnist").mkdir()
    rows = db.ingest(test_idx.write_mnist(tmp_path / "mnist"))
    assert {place: len(positions) for place, positions in rows.items()} == {"train": 6, "test": 3}
    assert_same(db["train/image"][:], test_idx.IMAGES[:6])
    assert_same(db["test/label"][:], test_idx.LABELS[6:])
    db.create_workspace("labels").ingest(
        tmp_path / "mnist", "samples", split="test", fields="label"
    )
    assert list(db["labels"].tensors) == ["label"] and db["labels"].dimensions == {"samples": 3}


@needs_data
def test_petastorm_keeps_its_encoded_images(db):
    path = DATA / "petastorm-0.7.6"
    db.ingest(path)
    for name, column in tw.dataset(path)[:].items():
        assert_same(db[name][:], column, name)
    assert list(db["image_png"].encoded[:]) == pq.read_table(path)["image_png"].to_pylist()


def test_dicts_tables_sources_datasets_and_views(db):
    class Squares(tw.Source):
        schema = {"n": tw.Field("int64")}  # noqa: RUF012

        def __len__(self):
            return 3

        def read(self, rows, fields):
            return {"n": rows**2}

    db.ingest({"n": [7]}, "samples")
    db.ingest(pd.DataFrame({"n": [8]}))
    db.ingest(Squares())
    db.ingest(tw.dataset({"m": np.arange(2)}).map(lambda batch: {"n": batch["m"] + 20}))
    db.ingest(db.select(db["n"] > 7))
    assert db["n"][:].tolist() == [7, 8, 0, 1, 4, 20, 21, 8, 20, 21]
    db.ingest(db)
    assert db.dimensions == {"samples": 20}


def test_categories_become_strings_and_names_become_allowed(db):
    db.ingest(pd.DataFrame({"kind": pd.Categorical(["a", "b"]), "km/h": [1, 2], "..": [3, 4]}))
    assert db["kind"][:].tolist() == ["a", "b"]
    assert db["km_h"].attrs["source_name"] == "km/h" and db["_.."][:].tolist() == [3, 4]
    with pytest.raises(tw.SchemaError, match="would both be"):
        db.ingest({"a/b": [1], "a_b": [2]})


def test_a_new_field_is_null_in_earlier_rows(db):
    db.ingest({"a": [1]})
    db.ingest({"a": [2], "b": [5]})
    assert db["b"][:].tolist() == [None, 5]


def test_rows_go_along_the_axis_that_a_tensor_has_them_on(db):
    db.create_dimension("cells")
    db.create_tensor("x", "float64", (2, "cells"))
    db.create_tensor("s", "float64", (2, "cells"), sparse=True)
    db.ingest({"x": VALUES, "s": sparse.csr_array(VALUES)}, "cells")
    assert_same(db["x"][:], VALUES.T)
    assert_same(db["s"][:], VALUES.T)


def test_groups_attrs_scalars_and_fixed_tensors(db, tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["a/b/x"], file["a/b/names"], file["a/rate"] = VALUES, ["u", "v"], 0.5
        file["a"].attrs["title"], file["a/b/x"].attrs["unit"] = "t", "m"
    for _ in range(2):
        db.ingest(path, like="x")
    assert (
        db["a/b/x"].shape == (600, 2) and db["a/b/names"].dims == (2,) and db["a/rate"][()] == 0.5
    )
    assert db["a"].attrs["title"] == "t" and db["a/b/x"].attrs["unit"] == "m"
    with h5py.File(path, "r+") as file:
        file["a/b/names"][0] = "w"
    with pytest.raises(tw.SchemaError, match="'names' differs"):
        db.ingest(path, like="x")


def test_a_second_image_folder_keeps_the_class_numbers(db, tmp_path):
    for folder, kind in [("one", "dog"), ("one", "fox"), ("two", "cat"), ("two", "fox")]:
        (tmp_path / folder / kind).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / folder / kind / "0.png")
    db.ingest(tmp_path / "one")
    db.ingest(tmp_path / "two")
    assert [db.attrs["classes"][label] for label in db["label"][:]] == ["dog", "fox", "cat", "fox"]
    raw = db.create_workspace("raw")
    raw.create_dimension("images")
    raw.create_tensor("image", "uint8", ("images", 4, 4, 3))
    raw.ingest(tmp_path / "one", fields="image")
    assert raw["image"].shape == (2, 4, 4, 3)


def test_a_key_commits_once(db):
    first = db.ingest({"x": VALUES}, key="monday")
    db.ingest({"x": VALUES}, key="tuesday")
    version = db.version
    assert list(db.ingest({"x": VALUES, "y": VALUES}, key="monday")) == list(first)
    assert db.version == version and "y" not in db


def test_fields_and_progress(db, tmp_path):
    np.savez(tmp_path / "a.npz", x1=VALUES, x2=VALUES, y=VALUES)
    calls = []
    db.ingest(
        tmp_path / "a.npz", fields=[re.compile("x.")], progress=lambda *call: calls.append(call)
    )
    assert list(db.tensors) == ["x1", "x2"]
    assert calls == sorted(calls) and len(calls) > 2 and calls[-1] == (300, 300)


def test_an_empty_source_creates_its_tensors(db):
    assert len(db.ingest({"x": VALUES[:0]})) == 0 and db["x"].shape == (0, 2)


def test_a_column_with_no_array_form_is_not_dropped_in_silence(db, tmp_path):
    frame = pd.DataFrame({"id": [1], "q": pd.period_range("2020", periods=1, freq="Q")})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        with pytest.raises(tw.TensorwellError, match="'q' has no array form"):
            db.ingest(source)
        db.ingest(source, fields=["id"])
    assert db["id"][:].tolist() == [1, 1]


def files_of(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_a_failure_halfway_changes_nothing(db, tmp_path):
    db.ingest({"x": np.zeros(3, "u1")})
    version, files = db.version, files_of(tmp_path / "test.tw")
    path = test_idx.write(
        tmp_path / "x.idx.gz", np.random.default_rng(0).integers(256, size=50_000, dtype="u1")
    )
    cut(path, 0.9)

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(tw.FormatError, match=r"x\.idx\.gz"):
        db.ingest(path)
    with pytest.raises(tw.SchemaError, match="300"):
        db.ingest({"x": np.arange(5000) // 4999 * 300, "new": np.arange(5000)})
    with pytest.raises(KeyboardInterrupt):
        db.ingest({"x": np.zeros(5000, "u1")}, progress=interrupt)
    assert (db.version, list(db.tensors), files_of(tmp_path / "test.tw")) == (version, ["x"], files)
    with db.transaction():
        with pytest.raises(tw.FormatError):
            db.create_workspace("kept").ingest(path)
        assert not db["kept"].tensors


def test_mistakes_are_named(db, tmp_path):
    with pytest.raises(tw.SchemaError, match="tuple"):
        db.ingest(tw.dataset({"x": VALUES}).map(lambda batch: (batch["x"],)))
    with pytest.raises(tw.NotFoundError, match="'z'"):
        db.ingest({"x": VALUES}, fields=["z"])
    with pytest.raises(tw.SchemaError, match="sep"):
        db.ingest({"x": VALUES}, sep=";")
    with pytest.raises(tw.ReadOnlyError):
        tw.open(tmp_path / "test.tw").ingest({"x": VALUES})


def test_processes_ingest_into_one_new_database(tmp_path):
    program = (
        "import sys, numpy as np, tensorwell as tw; n = int(sys.argv[2]); input();"
        "db = tw.open(sys.argv[1], mode='a');"
        "db.ingest({'a': np.full(50, n), 'b': np.full((50, 2), n)}, key=n % 5)"
    )
    commands = ([sys.executable, "-c", program, tmp_path / "db", str(n)] for n in range(6))
    children = [subprocess.Popen(command, stdin=subprocess.PIPE) for command in commands]
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.close()
    assert [child.wait() for child in children] == [0] * 6
    db = tw.open(tmp_path / "db")
    assert np.bincount(db["a"][:] % 5).tolist() == [50] * 5 and (db["b"][:, 1] == db["a"][:]).all()


def test_an_ingest_does_not_run_again_for_anothers_append(db, tmp_path):
    db.ingest({"x": VALUES})
    other, starts = tw.open(tmp_path / "test.tw", mode="a"), []

    def interfere(done, total):
        starts.append(done)
        if len(starts) == 2:
            other.append("rows", {"x": VALUES[:1]})

    assert db.ingest({"x": VALUES}, progress=interfere)[0] == 301
    assert starts.count(0) == 1


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table])
def test_a_table_keeps_its_named_index_and_its_zones(db, convert):
    times = pd.to_datetime(["2024-01-31 10:00"] * 2).tz_localize("Europe/Paris")
    frame = pd.DataFrame({"id": ["a", "b"], "at": times, "x": [1, 2]}).set_index(["id", "at"])
    db.ingest(convert(frame))
    assert set(db.tensors) == {"id", "at", "x"} and db["id"][:].tolist() == ["a", "b"]
    assert db["at"][0] == np.datetime64("2024-01-31T09:00")
    assert db["at"].attrs["timezone"] == "Europe/Paris"


def test_a_data_frame_of_chats_is_json_text(db):
    db.ingest(pd.DataFrame({"chat": [[{"role": "user"}], [{"role": "assistant"}]]}))
    assert json.loads(db["chat"][1]) == [{"role": "assistant"}] and db["chat"].attrs["json"]
