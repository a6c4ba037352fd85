"""To Ray Data and back."""

import numpy as np
import pandas as pd
import pytest
import ray

import tensorwell as tw
import tensorwell.ray
from tests.ray_cluster.support import assert_same_batches, die_after_next_commit, every_kind

pytestmark = pytest.mark.usefixtures("cluster")


def test_every_kind_goes_there_and_back(db):
    source = every_kind(db.create_workspace("source"))
    rows = tensorwell.ray.dataset(source, batch_size=5, override_num_blocks=4)
    db["source"].delete("rows", slice(10))
    assert rows.count() == 40
    assert rows.columns() == list(source.schema)

    rows = rows.materialize()
    for batch in rows.iter_batches(batch_size=15):
        expected = source[batch["id"]]
        for name in ("grid", "flags", "photo"):
            np.testing.assert_array_equal(batch[name], expected[name], strict=True)
        for name in ("tokens", "boxes", "text"):
            np.testing.assert_equal(list(batch[name]), list(expected[name]))

    copy = db.create_workspace("copy")
    rows.write_datasink(tensorwell.ray.sink(copy, schema=source.schema))
    assert tw.dataset(copy).schema == source.schema
    assert_same_batches([tw.dataset(copy).sort("id")[:]], [source[:]])


def test_random_maps_do_not_depend_on_the_number_of_tasks():
    noisy = tw.dataset({"id": np.arange(30_001)}).map(
        lambda batch, rng: batch | {"noise": rng.random(len(batch["id"]))}, rng=True
    )
    expected = np.concatenate([batch["noise"] for batch in tw.Loader(noisy, 256)])
    for blocks in (1, 7):
        frame = tensorwell.ray.dataset(noisy, override_num_blocks=blocks).to_pandas()
        np.testing.assert_array_equal(frame.sort_values("id")["noise"], expected)


def test_no_rows(db):
    rows = tensorwell.ray.dataset(tw.dataset({"x": np.zeros((0, 3))}))
    assert (rows.count(), rows.columns(), rows.take_all()) == (0, ["x"], [])
    rows.write_datasink(tensorwell.ray.sink(db))
    assert not db.history()


def test_a_transforms_error_reaches_the_reader():
    broken = tw.dataset({"x": np.arange(9)}).map(lambda batch: 1 / 0, schema={"x": ("int64", ())})
    with pytest.raises(ZeroDivisionError, match="rows"):
        tensorwell.ray.dataset(broken).take_all()


def test_the_sink_creates_tensors_and_may_be_used_again(db):
    def widen(batch):
        ids = batch["id"]
        return batch | {"km/h": ids / 2, "image": np.ones((len(ids), 2, 2), "uint8")}

    sink = tensorwell.ray.sink(db, "samples")
    rows = ray.data.range(60, override_num_blocks=6).map_batches(widen)
    rows.write_datasink(sink)
    rows.write_datasink(sink)
    assert sorted(db["id"][:]) == sorted([*range(60)] * 2)
    assert (db["km_h"][:] == db["id"][:] / 2).all()
    assert (db["image"].dims, db["image"].dtype) == (("samples", 2, 2), np.uint8)


def test_retried_writes_add_no_row_twice(db, tmp_path):
    def arm(batch):
        die_after_next_commit(tmp_path / "died")
        return batch

    rows = ray.data.range(200, override_num_blocks=4).map_batches(arm)
    rows.write_datasink(tensorwell.ray.sink(db))
    assert (tmp_path / "died").exists()
    assert sorted(db["id"][:]) == list(range(200))


def test_a_task_of_several_blocks_is_one_commit_however_they_are_cut(db):
    class Context:
        task_idx, kwargs = 0, {"write_uuid": "one"}

    frame, sink = pd.DataFrame({"x": range(9)}), tensorwell.ray.sink(db)
    sink.write(iter([frame[:4], frame[:0], frame[4:]]), Context)
    sink.write(iter([frame[:2], frame[2:3], frame[3:]]), Context)
    assert db["x"][:].tolist() == list(range(9))
    assert len(db.history()) == 1


def test_rows_that_do_not_fit_name_the_remedy(db):
    first = pd.DataFrame({"score": [1.5], "name": ["a"]})
    second = pd.DataFrame({"score": [None, None], "name": ["b", None]})
    strict, lenient = db.create_workspace("strict"), db.create_workspace("lenient")
    ray.data.from_pandas(first).write_datasink(tensorwell.ray.sink(strict))
    with pytest.raises(tw.SchemaError, match="give the sink schema="):
        ray.data.from_pandas(second).write_datasink(tensorwell.ray.sink(strict))
    assert strict.dimensions == {"rows": 1}
    ray.data.from_pandas(second).write_datasink(tensorwell.ray.sink(strict, widen=True))
    assert strict["score"][:].tolist() == [1.5, None, None]

    schema = {
        "score": tw.Field("float32", nullable=True),
        "name": tw.Field("string", nullable=True),
    }
    ray.data.from_pandas([first, second]).write_datasink(
        tensorwell.ray.sink(lenient, schema=schema)
    )
    found = zip(lenient["score"][:].tolist(), lenient["name"][:], strict=True)
    assert set(found) == {(1.5, "a"), (None, "b"), (None, None)}


def test_bad_arguments(db):
    rows = tw.dataset({"x": np.arange(9)})
    for message, call in {
        "wrap it in tw.dataset": lambda: tensorwell.ray.dataset(db),
        "needs named columns": lambda: tensorwell.ray.dataset(rows.map(lambda b: (b["x"],))),
        "batch_size is None": lambda: tensorwell.ray.dataset(rows, batch_size=None),
        "not to a Dataset": lambda: tensorwell.ray.sink(rows),
        "schema is 3": lambda: tensorwell.ray.sink(db, schema=3),
    }.items():
        with pytest.raises(tw.SchemaError, match=message):
            call()
    with pytest.raises(tw.ReadOnlyError):
        tensorwell.ray.sink(db.at(0))
