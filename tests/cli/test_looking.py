import os
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from PIL import Image

import tensorwell as tw
from tests.images.samples import saved

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x9b2J\u202e"


@pytest.fixture
def zoo(run):
    """A tensor of every kind."""
    with tw.open("zoo.tw", mode="a") as db:
        ws = db.create_workspace("a/b")
        ws.create_dimension("n")
        ws.create_tensor("ragged", "int16", ("n", None), nullable=True)
        ws.create_tensor("sparse", "float32", ("n", 3), sparse=True)
        ws.create_tensor("floats", "bfloat16", ("n",))
        ws.create_tensor("complex", "complex64", ("n",))
        ws.create_tensor("time", "datetime64[ns]", ("n",))
        ws.create_tensor("bytes", "bytes", ("n",))
        ws.create_tensor("image", "uint8", ("n", None, None, 1), codec="png")
        values = {
            "ragged": [[1, 2], None],
            "sparse": scipy.sparse.csr_array(np.eye(2, 3, dtype="float32")),
            "floats": [np.nan, -np.inf],
            "complex": [1 + 2j, 0],
            "time": np.array(["2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
            "bytes": [b"\xff\x1b", b""],
            "image": [np.full((1, 2, 1), 7, np.uint8), np.zeros((1, 1, 1), np.uint8)],
        }
        ws.append("n", values)
        db.create_tensor("scalar", data=np.float32(0.5))
        db.attrs["weights"] = np.array([1.5, np.nan])
    return "zoo.tw"


def test_info_is_a_tree(run, zoo):
    lines = run("info", zoo).out.splitlines()
    assert lines[0].startswith("zoo.tw  version ")
    row = next(line for line in lines if "ragged" in line)
    assert row.startswith("        ├── ragged")
    assert row.split()[2:5] == ["int16", "(n=2,", "ragged)"]
    facts = run("info", zoo, "--json").json
    assert facts["attrs"] == {"weights": [1.5, "NaN"]}
    inner = facts["workspaces"]["a"]["workspaces"]["b"]
    assert (inner["dimensions"], inner["tensors"]["ragged"]["shape"]) == ({"n": 2}, [2, None])
    assert facts["stored_bytes"] > inner["stored_bytes"] > 0
    assert run("info", zoo, "a/b/image", "--json").json["codec"] == "png"
    assert "(empty)" in run("info", zoo, "--at", 0).out


def test_head_shows_every_kind(run, zoo):
    assert run("head", zoo, "--json").json == {
        "scalar": [0.5],
        "a/b/ragged": [[1, 2], None],
        "a/b/sparse": [[1, 0, 0], [0, 1, 0]],
        "a/b/floats": ["NaN", "-Infinity"],
        "a/b/complex": [[1, 2], [0, 0]],
        "a/b/time": ["2024-01-01T00:00:00.000000001", None],
        "a/b/bytes": ["/xs=", ""],
        "a/b/image": [[[[7], [7]]], [[[0]]]],
    }
    text = run("head", zoo).out
    assert all(part in text for part in ("a/b/  n = 2", "[1, 2]", "null", "<1 x 2 x 1>"))


def test_head_shows_a_null_inside_a_row(run):
    with tw.open("n.tw", mode="a") as db:
        db.ingest({"x": [[1, None], None], "y": [[0.5, None], [None]]})
    expected = {"x": [[1, None], None], "y": [[0.5, None], [None]]}
    assert run("head", "n.tw", "--json").json == expected
    assert "[1, null]" in run("head", "n.tw").out


def test_head_of_a_database_or_a_file(run, shop):
    assert run("head", shop, "-n", 2).out.splitlines() == [
        "rows = 3",
        "   id  city  price",
        "0   1  Oslo    2.5",
        "1   2  Lima   null",
    ]
    assert run("head", "sales.csv", "--json").json == run("head", shop, "--json").json
    assert run("head", shop, "city", "-n", 1, "--json").json == {"city": ["Oslo"]}
    assert run("head", shop, "-f", "id", "-n", 0, "--json").json == {"id": []}
    assert "'city'" in run("head", shop, "citty").error


def test_stored_text_is_never_markup_or_an_escape(run):
    name = "[bold red]x[] :smile:"
    with tw.open("t.tw", mode="a") as db, db.transaction(HOSTILE):
        db.create_tensor(name, data=np.array([HOSTILE], object))
        db.attrs["note"] = HOSTILE
        db.tag(name)
    outputs = [run(command, "t.tw").out for command in ("head", "info", "log", "tag")]
    outputs += [run("head", "t.tw", "--json").out, run("head", "t.tw", HOSTILE).error]
    for text in outputs:
        assert "[bold red]x[" in text
        assert ":smile:" in text
        assert not set("\x1b\x07\x9b\u202e") & set(text)
    assert run("head", "t.tw", "--json").json == {name: [HOSTILE]}


def colours_of(path):
    with Image.open(path) as sheet:
        assert sheet.format == "PNG"
        return {colour: count for count, colour in sheet.getcolors(1 << 24)}


def test_preview_draws_each_row_with_its_class(run):
    files = {"red/1.png": ((10, 20), (255, 0, 0)), "blue/1.png": ((300, 300), (0, 0, 255))}
    for name, (shape, colour) in files.items():
        Path("pics", name).parent.mkdir(parents=True)
        Path("pics", name).write_bytes(saved(np.full((*shape, 3), colour, np.uint8), "PNG"))
    run("import", "pics", "p.tw", "-w", "train")
    done = run("preview", "p.tw", "--size", 100, "--json").json
    assert (done["tensor"], done["labels"]) == ("train/image", ["blue", "red"])
    colours = colours_of("preview.png")
    assert (colours[255, 0, 0], colours[0, 0, 255]) == (100 * 50, 100 * 100)
    done = run("preview", "p.tw", "--label", "path", "--start", 1, "-o", "b.png", "--json").json
    assert (done["rows"], done["labels"]) == ([1], ["red/1.png"])
    assert (0, 0, 255) not in colours_of("b.png")


def test_preview_of_floats_with_channels_first(run):
    pixels = np.zeros((50, 3, 8, 8), np.float32)
    pixels[:, 1] = 1
    with tw.open("f.tw", mode="a") as db:
        db.ingest({"x": pixels})
    rows = run("preview", "f.tw", "-n", 5, "--random", "--size", 32, "--json").json["rows"]
    assert len(set(rows)) == 5
    assert rows != list(range(5))
    assert colours_of("preview.png")[0, 255, 0] == 5 * 32 * 32
    assert "no row 50" in run("preview", "f.tw", "--start", 50).error
    assert "--size" in run("preview", "f.tw", "--size", 100_000).error


def test_preview_needs_images_and_a_png_name(run, shop):
    assert "no images" in run("preview", shop).error
    assert run("preview", shop, "-o", "sales.csv").status == 2
    assert not os.path.exists("preview.png")


@pytest.mark.parametrize(
    "arguments", [["shop.tw"], ["sales.csv", "--shuffle", "block"]], ids=["database", "file"]
)
def test_bench_counts_rows_and_bytes(run, shop, arguments):
    quick = ["-f", "id", "--seconds", 0.05, "--warmup", 0]
    data = run("bench", *arguments, *quick, "--json").json
    assert data["rows"] > 0
    assert data["bytes_per_second"] == pytest.approx(8 * data["rows"] / data["seconds"])
    assert data["memory_bytes"] > 1e6
    assert "rows a second" in run("bench", *arguments, *quick).out


def test_head_along_another_dimension(run):
    with tw.open("m.tw", mode="a") as db:
        db.create_dimension("cells")
        db.create_dimension("genes", size=3)
        db.create_tensor("X", dims=("cells", "genes"), data=np.arange(6).reshape(2, 3))
    tw.export(tw.open("m.tw"), "m.h5")
    for source in ("m.tw", "m.h5"):
        assert run("head", source, "--along", "genes", "-n", 1, "--json").json == {"X": [[0, 3]]}


def test_head_of_a_missing_file_does_not_advise_an_import(run):
    assert "no database, file or folder 'gone.csv'" in run("head", "gone.csv").error


def test_every_option_of_a_reader_has_a_flag(run, monkeypatch):
    """A reader's refusal of a foreign flag lists its options, as `name=` where there is no flag."""
    Path("data").touch()
    formats = run("head", "data", "--format", "unknown").error.partition("choose from ")[2]
    options = set()
    for name in re.findall(r"\w+", formats):
        foreign = ["--like", "x"] if name == "parquet" else ["--int96", "us"]
        message = run("head", "data", "--format", name, *foreign).error
        options |= set(message.split("; it takes ")[1].rstrip(".").split(", "))
    monkeypatch.setenv("COLUMNS", "200")  # A narrow help text cuts flags short.
    flags = run("head", "--help").listed & run("import", "--help").listed
    assert flags ^ options == {"--help", "--json", "storage_options="}
