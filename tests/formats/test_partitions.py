"""Files of a partitioned folder, imported one by one."""

import pyarrow as pa
import pyarrow.dataset as pds
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import tensorwell as tw


@pytest.fixture(params=["csv", "parquet", "arrow", "export"])
def write(request, tmp_path):
    def write(place):
        path = tmp_path / place / f"p.{request.param.replace('export', 'parquet')}"
        path.parent.mkdir(parents=True)
        if request.param == "csv":
            path.write_text("x\n1\n")
        elif request.param == "parquet":
            pq.write_table(pa.table({"x": [1]}), path)
        elif request.param == "arrow":
            feather.write_feather(pa.table({"x": [1]}), path)
        else:
            tw.export({"x": [1]}, path)
        return path

    return write


def test_a_key_stays_text_once_it_is(db, tmp_path, write):
    for code in ("01234", "90210", "__HIVE_DEFAULT_PARTITION__"):
        db.ingest(write(f"zip={code}"), partition_root=tmp_path, widen=True)
    assert db["zip"][:].tolist() == ["01234", "90210", None]


def test_only_folders_under_the_root_count(tmp_path, write, monkeypatch):
    path = write("run=1/sales/year=2024/extra")
    monkeypatch.chdir(tmp_path)
    assert tw.dataset(path, partition_root="run=1/sales/")[0] == {"x": 1, "year": 2024}
    assert list(tw.dataset(path).schema) == ["x"]
    with pytest.raises(tw.SchemaError, match="does not lie under"):
        tw.dataset(path, partition_root=write("run=1/sale").parent)


@pytest.mark.parametrize("format", ["arrow", "parquet", "csv"])
def test_a_folder_is_read_as_pyarrow_reads_it(db, tmp_path, format):
    table, folder = pa.table({"x": [1, 2, 3], "k": ["a", "a", "b"], "n": [7, 8, 9]}), tmp_path / "t"
    pds.write_dataset(
        table, folder, format=format, partitioning=["k", "n"], partitioning_flavor="hive"
    )
    db.ingest(folder)
    for source in folder, db:
        found = {name: rows.tolist() for name, rows in tw.dataset(source)[:].items()}
        assert found == table.to_pydict()
    assert tw.dataset(folder, ["k"])[[2, 0]]["k"].tolist() == ["b", "a"]
