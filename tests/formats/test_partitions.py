"""Files of a partitioned folder, imported one by one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw


@pytest.fixture(params=["csv", "parquet", "export"])
def write(request, tmp_path):
    def write(place):
        path = tmp_path / place / ("p.csv" if request.param == "csv" else "p.parquet")
        path.parent.mkdir(parents=True)
        if request.param == "csv":
            path.write_text("x\n1\n")
        elif request.param == "parquet":
            pq.write_table(pa.table({"x": [1]}), path)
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
