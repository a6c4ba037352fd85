import pytest

import tensorwell as tw


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_train_and_test_files_are_not_joined(db, tmp_path):
    folder = write(tmp_path / "data", {"train.csv": "x,y\n1,2\n3,4\n", "test.csv": "x\n5\n"})
    db.ingest(folder, types={"y": "uint8"})
    assert db["train/x"][:].tolist() == [1, 3] and db["test/x"][:].tolist() == [5]
    assert db["train/y"].dtype == "uint8"
    assert tw.dataset(folder, ["x"], split="test")[0] == {"x": 5}
    assert len(tw.dataset(folder, ["train/y"])) == 2
    with pytest.raises(tw.SchemaError, match="split="):
        tw.dataset(folder)
    with pytest.raises(tw.NotFoundError, match="'z'"):
        db.ingest(folder, types={"z": "uint8"})


def test_a_list_of_files_is_one_table(tmp_path):
    write(tmp_path, {"train.csv": "x\n1\n", "test.csv": "x\n5\n"})
    assert len(tw.dataset([tmp_path / "train.csv", tmp_path / "test.csv"])) == 2


@pytest.mark.parametrize(("name", "text"), [("p.csv", "x\n1\n"), ("p.jsonl", '{"x": 1}\n')])
def test_hive_folders_are_fields(db, tmp_path, name, text):
    places = ["year=2023/zip=01", "year=__HIVE_DEFAULT_PARTITION__/zip=a%20b"]
    folder = write(tmp_path / "data", {f"{place}/{name}": text for place in places})
    assert tw.dataset(folder, ["zip"])[[1, 0]]["zip"].tolist() == ["a b", "01"]
    db.ingest(folder)
    db.ingest(write(tmp_path / "more", {f"year=0/zip=10/{name}": text}))
    assert db["year"][:].tolist() == [2023, None, 0]
    assert db["zip"][:].tolist() == ["01", "a b", "10"]
