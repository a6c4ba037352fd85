"""To Ray Data and back."""

from types import SimpleNamespace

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


def task(**kwargs):
    return SimpleNamespace(task_idx=0, kwargs=kwargs)


@pytest.mark.parametrize("known_dim", [None, "samples"])
def test_a_task_of_several_blocks_is_one_commit_however_they_are_cut(db, known_dim):
    if known_dim:
        db.create_dimension(known_dim)
        db.create_tensor("x", "int64", (known_dim,))
    frame, sink, before = pd.DataFrame({"x": range(9)}), tensorwell.ray.sink(db), db.version
    sink.write(iter([frame[:4], frame[:0], frame[4:]]), task(write_uuid="one"))
    sink.write(iter([frame[:2], frame[2:3], frame[3:]]), task(write_uuid="one"))
    assert db["x"][:].tolist() == list(range(9))
    assert db.version == before + 1


def test_a_write_whose_retries_could_not_be_known_is_refused(db, monkeypatch):
    sink, blocks = tensorwell.ray.sink(db), [pd.DataFrame({"x": range(9)})]
    with pytest.raises(tw.StateError, match="gives its write tasks no id"):
        sink.write(blocks, task())
    context = ray.data.DataContext.get_current()
    monkeypatch.setattr(type(context), "enable_ray_data_reconstruction", True)
    with pytest.raises(tw.StateError, match="preserve_order"):
        sink.write(blocks, task(write_uuid="one"))
    assert not db.history()
    monkeypatch.setattr(context.execution_options, "preserve_order", True)
    sink.write(blocks, task(write_uuid="one"))
    assert len(db["x"]) == 9


def test_a_schema_puts_tensors_on_the_dimension_that_the_rows_go_to(db):
    db.ingest({"x": [0]})
    fresh, used = db.create_workspace("fresh"), db.create_workspace("used")
    used.ingest({"x": [0]}, "samples")
    schema = {"x": tw.Field("int64"), "km/h": tw.Field("float32")}
    for workspace in (fresh, used):
        sink = tensorwell.ray.sink(workspace, schema=schema)
        sink.write([pd.DataFrame({"x": [1], "km/h": [2.5]})], task(write_uuid="one"))
    assert tw.dataset(fresh).schema["km_h"] == schema["km/h"]
    assert (len(db["x"]), fresh["km_h"][:].tolist()) == (1, [2.5])
    assert (used["km_h"].dims, used["km_h"][:].tolist()) == (("samples",), [None, 2.5])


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
