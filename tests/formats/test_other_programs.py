"""Files with a meaning beyond their arrays, as other programs write them."""

import subprocess
import sys

import anndata
import flatbuffers
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import tensorwell as tw
from tests.formats.support import assert_same, check, ingested, refuses
from tests.limits import set_limits

COUNTS = sparse.csr_matrix(np.arange(12, dtype="i4").reshape(4, 3) % 5)


def test_hdf5_filters_are_loaded_or_named(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((1000, 8)), **hdf5plugin.Blosc())
    program = "import sys, tensorwell as tw; print(tw.dataset(sys.argv[1])[:]['x'].sum())"
    assert subprocess.check_output([sys.executable, "-c", program, path]).strip() == b"8000.0"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (4,), "i4", compression=32999, allow_unknown_filter=True)
    refuses(path, "filter 32999")


@pytest.mark.parametrize("fault", ["file", "dataset", "length"])
def test_a_virtual_dataset_needs_its_sources(tmp_path, fault):
    with h5py.File(part := tmp_path / "part.h5", "w") as file:
        file["x"] = [1, 2, 3]
    with h5py.File(path := tmp_path / "all.h5", "w") as file:
        layout = h5py.VirtualLayout((5,), "i8")
        layout[:3] = source = h5py.VirtualSource("part.h5", "x", shape=(3,))
        layout[3:] = source[1:]
        file.create_virtual_dataset("x", layout)
    assert tw.dataset(path)[:]["x"].tolist() == [1, 2, 3, 2, 3]
    part.unlink()
    if fault != "file":
        with h5py.File(part, "w") as file:
            file["y" if fault == "dataset" else "x"] = [1, 2]
    refuses(path, "part.h5")
    with h5py.File(path) as file, pytest.raises(tw.FormatError, match=r"part\.h5"):
        tw.dataset({"x": file["x"]})


@pytest.mark.parametrize("version", [2, 3])
def test_a_10x_matrix(tmp_path, version):
    names, ids = np.array([b"Actb", b"Sox2", b"Actb"]), np.array([b"E1", b"E2", b"E3"])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("matrix" if version == 3 else "mm10")
        group.update({part: getattr(COUNTS, part) for part in ("data", "indices", "indptr")})
        group.update(shape=[3, 4], barcodes=np.array([b"A", b"C", b"G", b"T"]))
        if version == 3:
            group.create_group("features").update(name=names, id=ids, _all_tag_keys=[b"genome"])
        else:
            group.update(gene_names=names, genes=ids)
    check(tmp_path / "a.h5", {"X": COUNTS, "obs_names": list("ACGT")})
    back = anndata.read_h5ad(tw.export(tmp_path / "a.h5", tmp_path / "a.h5ad"))
    assert (list(back.var_names), list(back.var["gene_ids"])) == (
        ["Actb", "Sox2", "Actb"],
        ["E1", "E2", "E3"],
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["old.h5ad", "old.h5"])
def test_anndata_from_before_0_7(tmp_path, name):
    with h5py.File(tmp_path / name, "w") as file:
        file["X"] = COUNTS.toarray()
        cells = [(b"c%d" % n, 0, n) for n in range(4)]
        file["obs"] = np.array(cells, [("index", "S2"), ("batch", "i1"), ("kind", "i1")])
        file["var"] = np.array([(b"a", 0), (b"b", 1), (b"c", 0)], [("index", "S1"), ("kind", "i1")])
        file["uns/batch_categories"], file["uns/kind_categories"] = "only", [b"x", b"y"]
        graph = file.create_group("uns/neighbors/distances")
        graph.update(data=[0.5], indices=[1], indptr=[0, 1, 1, 1, 1])
        graph.attrs.update(h5sparse_format="csr", h5sparse_shape=[4, 4])
    with ingested(tmp_path / name) as db:
        assert (db["batch"][:].tolist(), db["kind"][:].tolist()) == (["only"] * 4, [0, 1, 2, 3])
        assert db["var.kind"][:].tolist() == ["x", "y", "x"]
        assert db["distances"].dims == ("cells", "cells") and dict(db.attrs) == {"neighbors": {}}


def test_anndata_comes_back_as_it_was(tmp_path, monkeypatch):
    set_limits(monkeypatch, _MOST_INT32=4)
    cells = pd.Index(list("pqrs"), object, name="barcode")
    kinds = {
        "n": pd.Categorical([2, 0, 1, 2], [2, 1, 0], ordered=True),
        "b": pd.Categorical([True, False] * 2),
    }
    table = pd.DataFrame(
        {"a": [1.5, 2.5], "c": pd.Categorical(["u", None], ["v", "u"])},
        pd.Index(["i", "j"], object),
    )
    data = anndata.AnnData(
        COUNTS,
        pd.DataFrame(kinds, cells),
        pd.DataFrame(index=pd.Index(list("abc"), object, name="gene")),
    )
    data.obsm["scores"] = pd.DataFrame({"z": range(4), "k": kinds["n"]}, cells)
    names = np.rec.fromarrays([np.array(["a", "b"], object), np.float32([1, 2])], names=["0", "1"])
    data.uns["deep"] = {"table": table, "ranked": names, "graph": COUNTS}
    data.write_h5ad(tmp_path / "in.h5ad")
    with ingested(tmp_path / "in.h5ad") as db:
        path = tw.export(db, tmp_path / "out.h5ad")
    back, given = anndata.read_h5ad(path), anndata.read_h5ad(tmp_path / "in.h5ad")
    for frame in (
        lambda d: d.obs,
        lambda d: d.var,
        lambda d: d.obsm["scores"],
        lambda d: d.uns["deep"]["table"],
    ):
        pd.testing.assert_frame_equal(frame(back), frame(given))
    assert back.uns["deep"]["ranked"].tolist() == names.tolist() and list(back.uns) == ["deep"]
    assert_same(back.uns["deep"]["graph"], COUNTS), assert_same(back.X, COUNTS)
    with h5py.File(path) as file:
        assert file["X/indices"].dtype == file["X/indptr"].dtype == "i8"


def big_endian_schema():
    """Of one int32 column, x. pyarrow reads such a schema, but has no way to make one."""
    builder = flatbuffers.Builder()

    def table(*slots):
        builder.StartObject(6)
        for kind, slot, value in slots:
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()

    name, kind = builder.CreateString("x"), table(("Int32", 0, 32), ("Bool", 1, True))
    field = table(("UOffsetTRelative", 0, name), ("Uint8", 2, 2), ("UOffsetTRelative", 3, kind))
    builder.StartVector(4, 1, 4)
    builder.PrependUOffsetTRelative(field)
    schema = table(("Int16", 0, 1), ("UOffsetTRelative", 1, builder.EndVector()))
    builder.Finish(table(("Int16", 0, 4), ("Uint8", 1, 1), ("UOffsetTRelative", 2, schema)))
    body = bytes(builder.Output())
    body += bytes(-len(body) % 8)
    return pa.ipc.read_schema(pa.py_buffer(b"\xff" * 4 + len(body).to_bytes(4, "little") + body))


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_big_endian_arrow(tmp_path, writer):
    schema, swapped = big_endian_schema(), np.array([1, 258], ">i4").view("<i4")
    with writer(tmp_path / "a.arrow", schema) as file:
        file.write_batch(pa.RecordBatch.from_arrays([pa.array(swapped)], schema=schema))
    check(tmp_path / "a.arrow", {"x": [1, 258]})


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(501, 511, 2, name="id"), pd.Index(list("abcde"), name="id")]
)
def test_a_pandas_index_is_kept(tmp_path, index):
    frame = pd.DataFrame({"v": range(5)}, index)
    table = pa.Table.from_pandas(frame)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, 2)
    for source in frame, table, tmp_path / "a.parquet", tmp_path / "a.arrow":
        assert tw.dataset(source)[:]["id"].tolist() == list(index)
        assert tw.dataset(source, ["id"])[[4]]["id"].tolist() == [index[4]]


def test_an_index_without_a_name_is_kept_unless_it_only_counts():
    days = pd.date_range("2024-01-01", periods=2)
    assert list(tw.dataset(pd.DataFrame({"v": [1, 2]}, days)).schema) == ["index", "v"]
    assert list(tw.dataset(pd.DataFrame({"v": [1, 2]}, [7, 3])).schema) == ["v"]


@pytest.mark.parametrize("inspected", [0, 1 << 20])
def test_a_chat_in_parquet_keeps_its_tool_calls(tmp_path, monkeypatch, inspected):
    set_limits(monkeypatch, _MOST_INSPECTED=inspected)
    chats = [[{"role": "a", "calls": None}, {"role": "b", "calls": [{"name": "clock"}]}]]
    pq.write_table(pa.table({"chat": chats, "n": [1]}), tmp_path / "a.parquet")
    text = '[{"role": "a", "calls": null}, {"role": "b", "calls": [{"name": "clock"}]}]'
    check(tmp_path / "a.parquet", {"chat": [text], "n": [1]})
    assert tw.dataset(tmp_path / "a.parquet", ["chat"], json_text="chat")[0] == {"chat": text}
