"""Lists that hold nulls."""

import datetime
import pickle
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import tensorwell as tw
from tests.formats.support import DATA, needs_data

WRITERS = {"t.parquet": pq.write_table, "t.arrow": feather.write_feather}


def with_nulls(values, mask):
    """The lists that a field and its item mask stand for."""
    if isinstance(mask, list):
        return [with_nulls(*pair) for pair in zip(values, mask, strict=True)]
    return None if mask else values


@needs_data
def test_the_real_file_trains_and_imports_whole(db):
    path, names = DATA / "parquet/list_columns.parquet", ["int64_list", "utf8_list"]
    db.ingest(path, item_masks=names)
    (batch,) = tw.Loader(pickle.loads(pickle.dumps(tw.dataset(path, item_masks=names))), 8)
    for name, expected in pq.read_table(path).to_pydict().items():
        for read in (batch, db):
            found = read[name][:].tolist(), read[f"{name}.is_null"][:].tolist()
            assert with_nulls(*found) == expected


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize(
    ("kind", "item"),
    [
        (pa.float16(), 1.5),
        (pa.bool_(), True),
        (pa.binary(2), b"ab"),
        (pa.large_string(), "a"),
        (pa.decimal128(30, 0), Decimal(7)),
        (pa.date32(), datetime.date(2024, 1, 31)),
    ],
)
@pytest.mark.parametrize("size", [-1, 2])
def test_types(db, tmp_path, file, kind, item, size):
    rows = [[item, None], [None, None], [item, item]]
    WRITERS[file](pa.table({"x": pa.array(rows, pa.list_(kind, size))}), tmp_path / file)
    db.create_workspace("plain").ingest(tmp_path / file)
    assert db["plain/x"][:].tolist() == rows
    db.ingest(tmp_path / file, item_masks=["x"])
    assert with_nulls(db["x"][:].tolist(), db["x.is_null"][:].tolist()) == rows
    assert not db["x"].nullable and not db["x.is_null"].nullable


@pytest.mark.parametrize("file", WRITERS)
def test_a_member_over_files_that_differ(tmp_path, file):
    tables = [
        {"id": [0]},
        {"id": [1], "box": [[{"x": 1}, {"x": None}]]},
        {"id": [2], "box": [[{"x": 0.5}]]},
    ]
    for number, table in enumerate(tables):
        WRITERS[file](pa.table(table), tmp_path / f"{number}{file}")
    rows = tw.dataset(tmp_path, item_masks="box.x")[[0, 1, 2]]
    assert rows["box.x"].tolist() == [None, [1, 0], [0.5]]
    masks = tw.dataset(tmp_path, ["box.x.is_null"], item_masks="box.x")[[0, 1, 2]]
    assert masks["box.x.is_null"].tolist() == [None, [False, True], [False]]
    with pytest.raises(tw.NotFoundError, match="no column of lists is named 'id'"):
        tw.dataset(tmp_path, item_masks="id")
