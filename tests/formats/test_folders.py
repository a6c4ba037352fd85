"""A folder's files are all read, or the refusal names the one that is not."""

import bz2
import gzip
import json
import lzma

import h5py
import numpy as np
import pandas as pd
import pytest
import zstandard

import tensorwell as tw
from tests.formats.support import check, cut, ingested, refuses


def write_hdf5(frame, path):
    with h5py.File(path, "w") as file:
        file["x"] = frame["x"]


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "arrow": lambda frame, path: frame.to_feather(path),
    "npz": lambda frame, path: np.savez(path, x=frame["x"]),
    "npy": lambda frame, path: np.save(path, frame["x"]),
    "h5": write_hdf5,
}
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}
every_format = pytest.mark.parametrize("ending", WRITERS)


def save(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.suffix[1:]](pd.DataFrame({"x": values}), path)
    return path


def pack(path, ending):
    packed = path.with_name(f"{path.name}.{ending}")
    packed.write_bytes(PACKERS[ending](path.read_bytes()))
    path.unlink()
    return packed


@every_format
def test_shards_of_every_compression(tmp_path, ending):
    save(tmp_path / f"x_0.{ending}", 0)
    packed = [pack(save(tmp_path / f"x_{n}.{ending}", n), how) for n, how in enumerate(PACKERS, 1)]
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "notes.txt").write_text("More")
    (tmp_path / "dataset_info.json").write_text('{"rows": 5}')
    check(tmp_path, {"x": np.arange(5)})
    with ingested(tmp_path, label="file") as db:
        assert db["file"][1:].tolist() == list(map(str, packed))


@pytest.mark.parametrize("how", PACKERS)
def test_a_cut_shard_is_refused_and_joined_ones_are_read(tmp_path, how):
    path = pack(save(tmp_path / "a.jsonl", *range(50_000)), how)
    path.write_bytes(path.read_bytes() * 2)
    assert len(tw.dataset(path)) == 100_000
    cut(path, 0.9)
    refuses(path)


@every_format
@pytest.mark.parametrize("stray", ["more.xlsx", "more.txt", "more", "more.csv.lz4"])
def test_a_file_that_is_not_read_is_named(tmp_path, ending, stray):
    for n in range(2):
        save(tmp_path / f"x_{n}.{ending}", n)
    (tmp_path / stray).write_text("Something else, entirely.")
    with pytest.raises(tw.FormatError, match=stray):
        tw.dataset(tmp_path)
    assert len(tw.dataset(tmp_path, ignore=["more*"])) == 2


def test_a_packed_file_beside_its_unpacked_form(tmp_path):
    pack(save(tmp_path / "a.csv", 1), "gz")
    save(tmp_path / "a.csv", 1)
    with pytest.raises(tw.FormatError, match="twice"):
        tw.dataset(tmp_path)


@pytest.mark.parametrize("ending", ["csv", "parquet", "arrow", "h5"])
@pytest.mark.parametrize(
    ("names", "workspaces"),
    [
        (["blood_test", "urine"], []),
        (["train_jan", "train_feb", "test"], ["test", "train"]),
        (
            ["validation_matched", "validation_mismatched"],
            ["validation_matched", "validation_mismatched"],
        ),
        (
            [f"{name}-00000-of-00001" for name in ("train_r1", "train_r2", "unsupervised", "test")],
            ["test", "train_r1", "train_r2", "unsupervised"],
        ),
    ],
)
def test_splits(tmp_path, ending, names, workspaces):
    for name in names:
        save(tmp_path / f"{name}.{ending}", 1)
    with ingested(tmp_path) as db:
        assert sorted(db.workspaces) == workspaces
        assert sum(len(ws["x"]) for ws in db.workspaces.values() or [db]) == len(names)


def test_a_split_is_never_read_beside_the_other_files(tmp_path):
    save(tmp_path / "test.csv", 1), save(tmp_path / "data.csv", 2)
    with pytest.raises(tw.SchemaError, match="split="):
        tw.dataset(tmp_path)


@pytest.mark.parametrize(
    ("mark", "name"),
    [
        ("metadata/v2.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("inner/_delta_log/0.json", "Delta"),
    ],
)
def test_a_table_format_is_refused(tmp_path, mark, name):
    save(tmp_path / "data/0.parquet", 1)
    (tmp_path / mark).parent.mkdir(parents=True)
    (tmp_path / mark).write_text("{}")
    with pytest.raises(tw.FormatError, match=name):
        tw.dataset(tmp_path)


def test_a_saved_hugging_face_dataset_is_the_files_that_it_lists(tmp_path):
    names = "data-00000-of-00001.arrow", "data-00000-of-00002.arrow", "cache-0a1b.arrow"
    for n, name in enumerate(names):
        save(tmp_path / name, n)
    (tmp_path / "dataset_info.json").write_text("{}")
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": names[0]}]}))
    assert tw.dataset(tmp_path)[:]["x"].tolist() == [0]
    (tmp_path / names[0]).unlink()
    with pytest.raises(tw.FormatError, match="is missing"):
        tw.dataset(tmp_path)


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


CSV, JSONL, PROSE = "x,y\n1,1\n", '{"x": 1}\n{"x": 2}\n', "some text here\n"


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"a.jsonl": JSONL, "b_meta.json": JSONL}, 4),
        ({"ohio.json": '{"x": 1}', "new_york_state.json": '{"x": 2}'}, 2),
        ({"permits.csv": CSV, "LICENSES_2020.csv": CSV}, 2),
        ({"a.csv": CSV, "b_stats.txt": CSV}, 2),
        ({"a.txt": PROSE, "notes.txt": PROSE}, 2),
        ({"authors.txt": PROSE}, 1),
    ],
)
def test_rows_are_read_though_the_name_is_that_of_a_note(tmp_path, files, rows):
    assert len(tw.dataset(written(tmp_path, files))) == rows


@pytest.mark.parametrize(
    "files",
    [
        {"part2.csv": CSV, "_part1.csv": CSV},
        {"part2.csv": CSV, "_old/part1.csv": CSV},
        {"a.jsonl": JSONL, "_b.json": JSONL},
        {"a.jsonl": JSONL, "b.log": '{"x": 3}\n'},
        {"books.txt": PROSE, "authors.txt": PROSE},
        {"books.txt": PROSE, "more.log": PROSE},
        {"ohio.json": '{"x": 1}', "new_york_state.json": '{"y": 2}'},
        {"a.csv": CSV, "b_stats.txt": "p\tq\n1\t2\n"},
        {"a.csv": CSV, "meta.json": JSONL},
    ],
)
def test_a_note_that_may_hold_rows_is_refused(tmp_path, files):
    first, doubtful = files
    with pytest.raises(tw.FormatError, match=f"{doubtful}.*ignore="):
        tw.dataset(written(tmp_path, files))
    assert len(tw.dataset(tmp_path, ignore=[doubtful])) == len(tw.dataset(tmp_path / first))


@every_format
def test_a_shard_that_spark_would_hide_is_refused(tmp_path, ending):
    save(tmp_path / f"x_0.{ending}", 0), save(tmp_path / f"_x_1.{ending}", 1)
    with pytest.raises(tw.FormatError, match=r"_x_1.*pattern"):
        tw.dataset(tmp_path)


@every_format
def test_true_notes_are_passed_over(tmp_path, ending):
    save(tmp_path / f"x.{ending}", 1, 2), save(tmp_path / f"_temporary/x.{ending}", 3)
    notes = {
        "LICENSE-Apache-2.0.txt": "You may, if you like.\nOr not, as you please.\n",
        "AUTHORS": "Ada\nGrace\n",
        "requirements.txt": "numpy\npandas\n",
        "run.log": "Started.\nDone.\n",
        "_committed_12": '{"added": ["x"]}',
        "schema.json": '[{"name": "x", "type": "INT"}]',
        "run_config.json": '{"seed": 1, "rate": 0.1}',
    }
    assert len(tw.dataset(written(tmp_path, notes))) == 2
