"""Arrow's types, through Parquet and both forms of IPC."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import tensorwell as tw
from tests.formats.support import assert_same, block_edges, check, cut, ingested, refuses
from tests.limits import set_limits

F, masked = tw.Field, np.ma.masked_equal
GRID = np.arange(18, dtype="f4").reshape(3, 2, 3)
TYPES = {
    "big": (pa.array([0, 2**64 - 1, 2**63], "uint64"), F("uint64"), [0, 2**64 - 1, 2**63]),
    "holes": (
        pa.array([2**62 + 1, None, 3]),
        F("int64", nullable=True),
        masked([2**62 + 1, 0, 3], 0),
    ),
    "half": (
        pa.array(np.array([1, -0.0, np.nan], "f2")),
        F("float16"),
        np.array([1, -0.0, np.nan]),
    ),
    "flag": (pa.array([True, None, False]), F(bool, nullable=True), [True, None, False]),
    "text": (pa.array(["a\0", None, "🙂"]), F("string", nullable=True), ["a\0", None, "🙂"]),
    "blob": (pa.array([b"a\0", b"", b"\xff"], "large_binary"), F("bytes"), [b"a\0", b"", b"\xff"]),
    "code": (pa.array([b"a\0", b"bb", b"cc"], pa.binary(2)), F("bytes"), [b"a\0", b"bb", b"cc"]),
    "kind": (pa.array(["x", "y", "x"]).dictionary_encode(), F("string"), ["x", "y", "x"]),
    "none": (pa.nulls(3), F("string", nullable=True), [None] * 3),
    "price": (
        pa.array(map(Decimal, ["1.15", "-0.07", "33.33"])),
        F("float64"),
        np.array([1.15, -0.07, 33.33]),
    ),
    "key": (pa.array([2**62 + 1, 0, -1], pa.decimal128(38, 0)), F("int64"), [2**62 + 1, 0, -1]),
    "when": (
        pa.array([1, 2, 3], pa.timestamp("ns", "Asia/Tokyo")),
        F("M8[ns]"),
        np.array([1, 2, 3], "M8[ns]"),
    ),
    "day": (
        pa.array([dt.date(1969, 12, 31), None, dt.date(1970, 1, 3)]),
        F("M8[D]", nullable=True),
        np.ma.array(np.array([-1, 0, 2], "M8[D]"), mask=[0, 1, 0]),
    ),
    "clock": (pa.array([1, 2, 3], pa.time32("ms")), F("m8[ms]"), np.array([1, 2, 3], "m8[ms]")),
    "fine": (pa.array([1, 2, 3], pa.time64("ns")), F("m8[ns]"), np.array([1, 2, 3], "m8[ns]")),
    "span": (pa.array([1, -2, 3], pa.duration("us")), F("m8[us]"), np.array([1, -2, 3], "m8[us]")),
    "tokens": (pa.array([[1, 2], [], [3]]), F("int64", (None,)), [[1, 2], [], [3]]),
    "maybe": (pa.array([[1], None, []]), F("int64", (None,), nullable=True), [[1], None, []]),
    "words": (pa.array([["a", "b"], [], ["c"]]), F("string", (None,)), [["a", "b"], [], ["c"]]),
    "pair": (
        pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        F("int8", (2,)),
        [[1, 2], [3, 4], [5, 6]],
    ),
    "gap": (
        pa.array([[1, 2], None, [5, 6]], pa.list_(pa.int8(), 2)),
        F("int8", (2,), nullable=True),
        masked([[1, 2], [0, 0], [5, 6]], 0),
    ),
    "boxes": (
        pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int8(), 2))),
        F("int8", (None, 2)),
        [[[1, 2]], [], [[3, 4], [5, 6]]],
    ),
    "sheet": (
        pa.array([[[1], [2]], [], [[3, 4, 5]]]),
        F("int64", (None, None)),
        [[[1], [2]], [], [[3, 4, 5]]],
    ),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), F("float32", (2, 3)), GRID),
}
TABLE = pa.table({name: entry[0] for name, entry in TYPES.items()})


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "t.parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "bare.parquet": lambda table, path: pq.write_table(table, path, write_statistics=False),
    "t.feather": lambda table, path: feather.write_feather(table, path, chunksize=2),
    "t.arrow": lambda table, path: feather.write_feather(table, path, "uncompressed"),
    "t.arrows": write_stream,
}


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    def write(table):
        WRITERS[request.param](table, str(tmp_path / request.param))
        return tmp_path / request.param

    return write


def test_every_type(save):
    path = save(TABLE)
    dataset = check(path, {name: entry[2] for name, entry in TYPES.items()})
    assert dataset.schema == {name: entry[1] for name, entry in TYPES.items()}
    with ingested(path) as db:
        attrs = {name: dict(tensor.attrs) for name, tensor in db.tensors.items() if tensor.attrs}
    assert attrs == {"when": {"timezone": "Asia/Tokyo"}}


def test_slices_and_chunks_of_a_table():
    table = pa.concat_tables([TABLE.slice(1), TABLE.slice(0, 0), TABLE.slice(0, 1)])
    batch = tw.dataset(table)[[2, 0, 1]]
    for name, (_, _, expected) in TYPES.items():
        assert_same(batch[name], expected, name)


def test_a_table_without_rows(save):
    check(save(TABLE.slice(0, 0)), {name: [] for name in TYPES})


def test_structs_give_dotted_names(save):
    table = pa.table(
        {
            "s": [{"a": 1, "in": {"b": "x"}}, None, {"a": 3, "in": None}],
            "objects": [[{"id": 1}, {"id": 2}], [], [{"id": 3}]],
        }
    )
    expected = {"s.a": [1, None, 3], "s.in.b": ["x", None, None], "objects.id": [[1, 2], [], [3]]}
    check(save(table), expected)


def test_columns_with_no_array_form_are_json_text(save):
    table = pa.table(
        {
            "id": [1, 2],
            "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
            "jagged": [[[1], [2, 3]], []],
            "holes": [[1, None], [2]],
            "huge": pa.array([10**30, 1], pa.decimal128(38, 0)),
        }
    )
    texts = {
        "map": ['{"a": 1}', "{}"],
        "jagged": ["[[1], [2, 3]]", "[]"],
        "huge": [str(10**30), "1"],
    }
    dataset = tw.dataset(path := save(table))
    assert dataset[:]["holes"].tolist() == [[1, None], [2]]
    check(path, {"id": [1, 2], **texts}, fields=["id", *texts])


def test_a_cut_file_is_refused(save):
    path = save(TABLE)
    cut(path)
    refuses(path)


def test_a_stream_cut_between_batches_is_refused(tmp_path):
    path = tmp_path / "t.arrows"
    write_stream(pa.table({"x": range(6)}), str(path))
    check(path, {"x": np.arange(6)})
    path.write_bytes(path.read_bytes()[:-8])
    refuses(path, "end marker")


def test_groups_too_large_for_one_block(save, monkeypatch):
    set_limits(monkeypatch, _LARGEST_BLOCK=0)
    set_limits(monkeypatch, _PART_BYTES=1)
    dataset = check(save(TABLE), {name: entry[2] for name, entry in TYPES.items()})
    assert block_edges(dataset) == [0, 1, 2, 3]


def test_a_file_written_again_is_noticed(save):
    dataset = tw.dataset(save(pa.table({"x": [1, 2, 3]})))
    save(pa.table({"x": [4]}))
    with pytest.raises(tw.StateError, match="changed"):
        dataset[:]
