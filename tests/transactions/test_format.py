"""docs/format.md is enough to read a database."""

import json
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._db.commit.log import Log
from tensorwell._db.state.ops import Op
from tests.transactions.reference_reader import Reader, attribute
from tests.transactions.samples import INDEXED_ROWS, Sample, contents, full_sample

ATTRIBUTE = {"numbers": np.eye(2), 7: [b"\0", None, 1.5], "names": np.array(["a", "é"])}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    db = tw.open(folder, mode="a")
    model = full_sample(db).model
    db.attrs["mixed"] = ATTRIBUTE
    return folder, db, model


def read_all(reader):
    return {path: reader.tensor(node) for path, node in reader.tensors()}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_another_reader_finds_the_same_contents(sample, checkpoints):
    folder, db, model = sample
    reader = Reader(folder, checkpoints=checkpoints)
    assert read_all(reader) == model
    assert (reader.state["version"], reader.state["tags"]) == (db.version, db.tags)
    assert reader.keyed("rows", "second") == [5, 2]
    attrs = reader.state["nodes"]["root"]["attrs"]
    np.testing.assert_equal(
        {name: attribute(json.loads(text)) for name, text in attrs.items()},
        {"classes": ["a", "b"], "long": "x" * 5000, "mixed": ATTRIBUTE},
    )


def test_the_sample_uses_every_operation_and_the_page_lists_each(db):
    with mock.patch.object(Log, "erase"):
        full_sample(db)
    records = db._scope.connection.log.records(range(1, db.version + 1))
    ops = [op for record in records for op in record.ops]
    assert set(map(type, ops)) == set(Op.__subclasses__())
    assert any(getattr(op, "replaces", ()) for op in ops)
    assert any(stream.chunk for op in ops for stream in op.streams())
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    for cls in Op.__subclasses__():
        assert f"`{cls.__name__}({', '.join(field.name for field in fields(cls))})`" in page


def test_bounds_and_indexes(sample):
    reader = Reader(sample[0], checkpoints=True)
    [segment] = dict(reader.tensors())["more/sorted"]["columns"]["values"]["bands"][0]["segments"]
    values, index = np.array(sample[2]["more/sorted"]), reader.stream(segment[64:112])
    keys = np.frombuffer(index, "<i8", INDEXED_ROWS)
    rows = np.frombuffer(index, "<u4", INDEXED_ROWS, keys.nbytes)
    assert keys.tolist() == values[rows].tolist() == sorted(values)
    assert index[12 * INDEXED_ROWS :] == keys[::512].tobytes()
    assert segment[112:] == keys[[0, -1]].tobytes()


def test_a_compaction_that_other_commits_overtook(location):
    sample = Sample(tw.open(location, mode="a"))
    sample.append([1, 2, 3, 4])
    sample.add_columns(3)
    sample.append([5])
    sample.delete(1)
    sample.overwrite(0, 9)

    def overtake(*_):
        patch.stop()
        sample.append([6, 7])
        sample.overwrite(2, 11)
        sample.add_columns(1)
        sample.delete(0)

    patch = mock.patch.object(Log, "check_unchanged", overtake)
    patch.start()
    assert tw.open(location, mode="a").compact()
    sample.append([8])
    assert read_all(Reader(location, checkpoints=False)) == contents(sample.db) == sample.model
