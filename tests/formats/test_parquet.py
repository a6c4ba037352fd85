import csv
import datetime as dt
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw
from tests.formats.support import (
    DATA,
    block_edges,
    check,
    needs_data,
    read_uncached,
    refuses,
    warns_of_exact_shuffle,
)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@needs_data
@pytest.mark.parametrize("path", sorted(DATA.glob("parquet/*.parquet")), ids=lambda path: path.stem)
def test_files_of_other_programs(path):
    table, schema = pq.read_table(path).flatten(), tw.dataset(path).schema
    expected = {}
    for name in table.column_names:
        column, field = table[name], schema[name]
        if field.dtype.kind in "fM":
            cells = column.to_numpy().astype(field.dtype)
            expected[name] = np.ma.array(cells, mask=column.is_null().to_numpy())
        elif pa.types.is_map(column.type):
            expected[name] = list(map(json.dumps, column.to_pylist(maps_as_pydicts="strict")))
        else:
            expected[name] = column.to_pylist()
    check(path, expected)


@needs_data
def test_delta_encoding_matches_its_published_values():
    stem = DATA / "parquet/delta_encoding_optional_column"
    with open(f"{stem}_expect.csv") as file:
        expected = list(csv.reader(file))[1:]
    columns = [column.tolist() for column in tw.dataset(f"{stem}.parquet")[:].values()]
    found = [
        ["" if cell is None else str(cell) for cell in row] for row in zip(*columns, strict=True)
    ]
    assert found == expected


def test_hive_partitions(tmp_path):
    write(tmp_path / "year=2/zip=01234/part-10.parquet", x=[2])
    write(tmp_path / "year=2/zip=01234/part-9.parquet", x=[1])
    write(tmp_path / "year=10/zip=a%2Fb/0.parquet", x=[3, 4])
    write(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/zip=7/0.parquet", x=[5])
    write(tmp_path / "_temporary/0.parquet", x=[6])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("notes")
    zips = ["01234", "01234", "a/b", "a/b", "7"]
    check(tmp_path, {"x": [1, 2, 3, 4, 5], "year": [2, 2, 10, 10, None], "zip": zips})
    assert tw.dataset(tmp_path, ["zip"])[[3]]["zip"].tolist() == ["a/b"]
    check(f"{tmp_path}/year=2/*/*.parquet", {"x": [1, 2], "year": [2, 2], "zip": zips[:2]})


def test_a_list_keeps_its_order_and_merges_schemas(tmp_path):
    late = write(tmp_path / "b.parquet", x=pa.array([1], "int8"), tags=[None], added=[[7]])
    early = write(tmp_path / "a.parquet", tags=["t"], x=[2**40])
    dataset = check([late, early], {"x": [1, 2**40], "tags": [None, "t"], "added": [[7], None]})
    assert dataset.schema["x"] == tw.Field("int64")
    assert warns_of_exact_shuffle(dataset) and block_edges(dataset) == [0, 1, 2]


def test_files_that_disagree_are_named(tmp_path):
    paths = [
        write(tmp_path / "a.parquet", x=[1], y=[1]),
        write(tmp_path / "b.parquet", x=["1"], y=[2]),
    ]
    with pytest.raises(tw.FormatError, match=r"'x' is string in .*b\.parquet"):
        tw.dataset(paths)
    assert tw.dataset(paths, ["y"])[[0, 1]]["y"].tolist() == [1, 2]
    with pytest.raises(tw.FormatError, match="share no column"):
        tw.dataset([paths[0], write(tmp_path / "c.parquet", z=[1])])


def test_train_and_test_files_are_not_mixed(tmp_path):
    write(tmp_path / "data/train-00000-of-00001.parquet", x=[1, 2])
    write(tmp_path / "data/test-00000-of-00001.parquet", x=[3, 4])
    with pytest.raises(tw.SchemaError, match="split="):
        tw.dataset(tmp_path)
    check(tmp_path, {"x": [3, 4]}, split="test")


def test_a_thousand_columns(tmp_path):
    columns = {f"c{index}": np.arange(5) + index for index in range(1000)}
    check(write(tmp_path / "wide.parquet", **columns), columns)


def test_int96_times_beyond_nanoseconds(tmp_path):
    path, times = tmp_path / "spark.parquet", [dt.datetime(9999, 12, 31), dt.datetime(2020, 1, 1)]
    pq.write_table(
        pa.table({"t": times}), path, use_deprecated_int96_timestamps=True, store_schema=False
    )
    refuses(path, "int96='us'")
    check(path, {"t": np.array(times, "M8[us]")}, int96="us")


def test_a_flipped_bit_fails_its_page_checksum(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(
        pa.table({"x": np.arange(1000)}), path, compression=None, write_page_checksum=True
    )
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)
    refuses(path)


def test_a_delta_table_is_refused(tmp_path):
    write(tmp_path / "part-0.parquet", x=[1])
    (tmp_path / "_delta_log").mkdir()
    refuses(tmp_path, "Delta")


@pytest.mark.parametrize("cached", [False, True])
def test_uneven_row_groups_in_any_order(tmp_path, cached):
    sizes, rows = [1, 700, 0, 1, 2, 296], np.random.default_rng(0).permutation(1000)
    columns = {f"n{index}": np.arange(1000) + index for index in range(5)}
    table = pa.table(columns | {"text": np.arange(1000).astype(str)})
    with pq.ParquetWriter(tmp_path / "t.parquet", table.schema) as writer:
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            writer.write_table(table.slice(start, size))
    dataset = tw.dataset(tmp_path / "t.parquet")
    for wanted in (rows[:2], rows):
        batch = dataset[wanted] if cached else read_uncached(dataset.take(wanted))
        assert {name: batch[name].tolist() for name in batch} == table.take(wanted).to_pydict()


def test_pandas_periods_are_times_and_not_counts(tmp_path):
    periods = {f: pd.period_range("2020-01-01", periods=2, freq=f) for f in ("Y", "M", "h", "Q")}
    pd.DataFrame(periods).to_parquet(tmp_path / "t.parquet")
    program = (
        "import sys, tensorwell as tw\n"
        "print([str(v) for v in tw.dataset(sys.argv[1], [*'YMh'])[1].values()])"
    )
    # Without pandas loaded, Arrow shows the same file as integers with a note.
    fresh = subprocess.check_output([sys.executable, "-c", program, tmp_path / "t.parquet"])
    found = [str(value) for value in tw.dataset(tmp_path / "t.parquet", [*"YMh"])[1].values()]
    assert found == ["2021", "2020-02", "2020-01-01T01"] and fresh.decode().strip() == str(found)
    with pytest.raises(tw.FormatError, match=r"period\[Q-DEC\]"):
        tw.dataset(tmp_path / "t.parquet", ["Q"])
