"""Loaders as tf.data datasets. test_jobs.py runs this file."""

import gc
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensorwell as tw
from tensorwell.tensorflow import dataset
from tests.frameworks import support


def numbers(count=20):
    return tw.dataset({"x": np.arange(count)})


def as_tf(rows, batch_size, **options):
    return dataset(tw.Loader(rows, batch_size, **options))


def values(batches):
    return [np.asarray(batch["x"]).tolist() for batch in batches]


def test_numbers_keep_their_dtype_and_bits():
    arrays = {dtype: support.extremes(dtype) for dtype in support.NUMBERS}
    data = as_tf(tw.dataset(arrays), 6)
    assert data.element_spec == {name: tf.TensorSpec((6, 2), name) for name in arrays}
    (batch,) = data
    for name, array in arrays.items():
        np.testing.assert_array_equal(batch[name].numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("batch_size", "last", "shape", "length"),
    [
        (8, "keep", [None], 3),
        (5, "keep", [5], 4),
        (8, "drop", [8], 2),
        (8, "pad", [8], 3),
        (None, "keep", [], 20),
        (32, "drop", [32], 0),
    ],
)
def test_shapes_cardinality_and_epochs(batch_size, last, shape, length):
    data = as_tf(numbers(), batch_size, last=last, shuffle=True)
    plain = tw.Loader(numbers(), batch_size, last=last, shuffle=True)
    assert (data.element_spec["x"].shape.as_list(), len(data)) == (shape, length)
    assert values(data) + values(data) + values(data.repeat(2)) == values(plain.repeat(4))


def test_tuples_maps_mixes_and_windows():
    rows = tw.dataset({"x": np.arange(20), "m": np.ones((20, 2, 3), np.float32)})
    doubled = as_tf(rows.map_rows(lambda row: (row["m"] * 2, {"x": row["x"]})), 8, last="pad")
    assert doubled.element_spec == (
        tf.TensorSpec((8, 2, 3), tf.float32),
        {"x": tf.TensorSpec((8,), tf.int64)},
        tf.TensorSpec((8,), tf.bool),
    )
    assert sum(float(tf.reduce_sum(m)) for m, _, _ in doubled) == 240
    assert as_tf(rows.windows(4), None).element_spec["m"].shape == (4, 2, 3)
    mixed = tw.mix([rows.windows({-1: ["x"], 0: ["x", "m"]})] * 2, [1, 1])
    data = as_tf(mixed, 2, shuffle=True)
    x = tf.TensorSpec((2,), tf.int64)
    assert data.element_spec == {-1: {"x": x}, 0: {"x": x, "m": tf.TensorSpec((2, 2, 3))}}
    assert [(b[0]["x"] - b[-1]["x"]).numpy().tolist() for b in data] == [[1, 1]] * len(data)


@pytest.mark.parametrize("batch_size", [6, None])
def test_text_and_times(batch_size):
    encoded = [text.encode() for text in support.TEXTS]
    times = np.datetime64("2024-01-01", "ns") + np.arange(6)
    columns = {"text": np.array(support.TEXTS, object), "bytes": np.array(encoded, object)}
    data = as_tf(tw.dataset(columns | {"time": times}), batch_size)
    (batch,) = data if batch_size else data.batch(6)
    assert batch["text"].numpy().tolist() == batch["bytes"].numpy().tolist() == encoded
    np.testing.assert_array_equal(batch["time"].numpy(), times.astype(np.int64), strict=True)


@pytest.mark.parametrize("shape", [(None,), (None, 3), (2, None), (None, None, 3), (None, 2, None)])
def test_ragged_rows(db, shape):
    rows = support.ragged_rows(shape)
    source = support.stored(db, "int32", shape, rows)
    expected = [row.tolist() for row in rows]
    for last, size in {"keep": None, "pad": 4}.items():
        data = as_tf(source, 4, last=last)
        assert isinstance(data.element_spec["x"], tf.RaggedTensorSpec)
        assert data.element_spec["x"].shape.as_list() == [size, *shape]
        assert [row for batch in data for row in batch["x"].to_list()][:7] == expected
    single = as_tf(source, None)
    assert single.element_spec["x"] == tf.TensorSpec(shape, tf.int32)
    assert values(single) == expected


def test_ragged_text_and_rows_that_a_map_pads(db):
    words = tw.Ragged(np.array(["a", "b", "c"], object), [2, 0, 1])
    (batch,) = as_tf(tw.dataset({"x": words}), 3)
    assert batch["x"].to_list() == [[b"a", b"b"], [], [b"c"]]
    rows = support.stored(db, "int32", (None,), [[1], [2, 3], [], [4, 5, 6]])
    data = as_tf(rows.map(lambda batch: {"x": batch["x"].pad()}), 2)
    assert data.element_spec["x"] == tf.TensorSpec((2, None), tf.int32)
    assert values(data) == [[[1, 0], [2, 3]], [[0, 0, 0], [4, 5, 6]]]


@pytest.mark.parametrize(("batch_size", "shape"), [(2, (2, 5)), (3, (None, 5)), (None, (5,))])
def test_sparse_rows(db, batch_size, shape):
    matrix = support.sparse_rows()
    data = as_tf(support.stored(db, "float32", (5,), matrix, sparse=True), batch_size)
    assert data.element_spec["x"] == tf.SparseTensorSpec(shape, tf.float32)
    dense = np.vstack([tf.sparse.to_dense(batch["x"]) for batch in data])
    np.testing.assert_array_equal(dense, matrix.toarray())


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize(
    "column",
    [
        np.ma.MaskedArray([1, 2], mask=[False, True]),
        np.array(["a", None], object),
        tw.Ragged.from_rows([[1], None]),
    ],
    ids=["number", "text", "ragged"],
)
def test_a_null_is_refused(column, batch_size):
    with pytest.raises(tf.errors.OpError, match=r"'x' has a null.*TensorFlow.*fill_nulls"):
        list(as_tf(tw.dataset({"x": column}), batch_size))


def test_an_error_in_a_map_reaches_the_caller():
    def failing(batch):
        return {"x": batch["x"] * (1 // int(batch["x"][0] != 16))}

    with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
        list(as_tf(numbers().map(failing), 8))


def test_only_a_plain_loader_is_taken():
    with pytest.raises(tw.SchemaError, match=r"needs a tw\.Loader"):
        dataset(numbers())


@pytest.mark.parametrize("made_first", [True, False])
def test_a_resumed_epoch_is_short_and_the_next_whole(made_first):
    expected = values(tw.Loader(numbers(), 4, shuffle=True).repeat(3))
    first = tw.Loader(numbers(), 4, shuffle=True)
    assert values(dataset(first).prefetch(8).take(2)) == expected[:2]
    second = tw.Loader(numbers(), 4, shuffle=True)
    data = dataset(second)
    second.load_state_dict(first.state_dict(consumed=2))
    data = data if made_first else dataset(second)
    assert values(data) == expected[2:5]
    assert values(data.repeat(2)) == expected[5:]


def test_repeat_is_endless_and_its_place_is_counted_across_epochs():
    loader = tw.Loader(numbers(), 4, shuffle=True)
    data = dataset(loader, repeat=True)
    assert data.cardinality() == tf.data.INFINITE_CARDINALITY
    plain = tw.Loader(numbers(), 4, shuffle=True)
    assert values(data.prefetch(8).take(15)) == values(plain.repeat(3))
    assert loader.state_dict(consumed=15) == plain.state_dict()
    assert not len(dataset(tw.Loader(numbers(0), 4), repeat=True))


def test_a_refresh_that_changes_the_length_is_never_cut_off(db):
    loader = tw.Loader(support.stored(db, "int64", (), np.arange(8)), 4)
    data = dataset(loader)
    db.append("rows", {"x": np.arange(4)})
    loader.refresh()
    with pytest.raises(tf.errors.OpError, match="has 3 batches in an epoch, not 2"):
        list(data)
    assert len(list(dataset(loader))) == 3


@pytest.mark.parametrize("prefetch", [0, 8])
def test_a_look_changes_nothing_and_short_passes_each_get_an_epoch(prefetch):
    loader, plain = (tw.Loader(numbers(4000), 4, shuffle=True) for _ in range(2))
    data = dataset(loader).prefetch(prefetch) if prefetch else dataset(loader)
    next(iter(data))
    assert values(data) == values(plain)
    expected = []
    for epoch in (1, 1, 2, 3):  # The first may be a look.
        plain.set_epoch(epoch)
        expected.append(values(plain)[:5])
    assert [values(data.take(5)) for _ in range(4)] == expected


def test_keras_fits_of_a_few_steps_go_on_to_new_rows():
    seen = set()

    class Noting(keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(lambda x: seen.update(x[:, 0].tolist()), [data[0]], [])
            return super().train_step(data)

    rows = tw.dataset({"x": np.linspace(0, 1, 4000, dtype=np.float32)[:, None]})
    data = as_tf(rows.map(lambda batch: (batch["x"], batch["x"])), 4, shuffle=True)
    model = Noting([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    for _ in range(5):
        model.fit(data, epochs=2, steps_per_epoch=5, shuffle=False, verbose=0)
    assert len(seen) > 3 * 40


def test_abandoned_iterators_start_over_and_leave_no_thread():
    def workers():
        return {thread for thread in threading.enumerate() if "tensorwell" in thread.name} - before

    before = set(threading.enumerate())
    data = as_tf(numbers(100_000), 4, workers=2).prefetch(2)
    held = [iter(data) for _ in range(20)]
    assert values(map(next, held)) == [[0, 1, 2, 3]] * 20
    assert len(workers()) <= 2
    with pytest.raises(tf.errors.OpError, match="iterated again"):
        list(held[0])
    del held, data
    gc.collect()
    assert not workers()
    data = as_tf(numbers(), 4)
    assert len(list(data)) == 5
    assert not workers()


def test_batches_before_a_null_still_come():
    seen = []
    with pytest.raises(tf.errors.OpError, match="has a null"):
        seen.extend(as_tf(support.with_null(300), 2))
    assert values(seen) == np.arange(300).reshape(-1, 2).tolist()


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("skipped", [0, 2])
def test_keras_fits_each_epoch_in_a_new_order(skipped):
    seen = []

    class Noting(keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(lambda x: seen.append(x[:, 0].tolist()), [data[0]], [])
            return super().train_step(data)

    x = np.linspace(-1, 1, 22, dtype=np.float32)[:, None]
    rows = tw.dataset({"x": x, "y": 3 * x}).map(lambda batch: (batch["x"], batch["y"]))
    plain, loader = (tw.Loader(rows, 4, shuffle=True) for _ in range(2))
    expected = [inputs[:, 0].tolist() for inputs, _ in plain.repeat(3)]
    loader.load_state_dict(plain.state_dict(consumed=skipped))
    model = Noting([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.3), "mse", jit_compile=False)
    held_out = as_tf(rows, 8)
    history = model.fit(
        dataset(loader), validation_data=held_out, epochs=3, shuffle=False, verbose=0
    )
    assert seen == expected[skipped:]
    assert history.history["val_loss"][-1] < 0.05


@pytest.mark.parametrize(("batch_size", "shape"), [(4, [None]), (3, [3]), (None, [])])
def test_every_column_of_a_wide_table_keeps_its_values(batch_size, shape):
    kinds = [np.arange(6), np.arange(6).astype("M8[s]"), np.ones((6, 2), np.float32)]
    columns = {f"c{n}": kinds[n % 3] + n for n in range(60)}
    columns |= {f"t{n}": np.roll(np.array(support.TEXTS, object), n) for n in range(20)}
    data = as_tf(tw.dataset(columns | {"odd": np.arange(6, dtype=np.uint8)}), batch_size)
    batches = list(data)
    assert len(data) == len(batches)
    for name, column in columns.items():
        assert data.element_spec[name].shape.as_list() == [*shape, *column.shape[1:]]
        found = (tf.concat if batch_size else tf.stack)([batch[name] for batch in batches], 0)
        if column.dtype == object:
            assert found.numpy().tolist() == [text.encode() for text in column]
        else:
            expected = column.view(np.int64) if column.dtype.kind == "M" else column
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def documents():
    tokens = tw.Ragged.from_rows([np.arange(n % 7 + 1) for n in range(42)], np.int32)
    return tw.dataset({"x": tokens, "key": np.arange(42) % 3})


@pytest.mark.parametrize(
    ("plan", "length", "last", "shape"),
    [
        (tw.ByLength("x", budget=24), None, "keep", [None, None]),
        (tw.ByLength("x", budget=24), 8, "pad", [None, 8]),
        (tw.ByLength("x", rows=4), None, "drop", [4, None]),
        (tw.ByKey("key", 4), 8, "keep", [None, 8]),
        (tw.ByKey("key", 4), 8, "pad", [4, 8]),
    ],
)
def test_bucketed_batches_are_dense_and_as_static_as_they_can_be(plan, length, last, shape):
    rows = documents().pad(-1, length=length).balance("key", length=41)
    data, plain = (make(rows, plan, shuffle=True, last=last) for make in (as_tf, tw.Loader))
    assert data.element_spec["x"] == tf.TensorSpec(shape, tf.int32) and len(data) == len(plain)
    assert values(data) + values(data) == values(plain.repeat(2))


@pytest.mark.parametrize(("last", "size"), [("keep", None), ("drop", None), ("pad", 4)])
def test_skipped_rows_shorten_a_batch_unless_it_is_padded(last, size):
    rows = documents().take(slice(20)).map_rows(lambda row: row | {"y": 1 // (len(row["x"]) - 1)})
    rows = rows.pad()
    data, plain = (make(rows, 4, last=last, skip_errors=0.2) for make in (as_tf, tw.Loader))
    assert data.element_spec["x"].shape.as_list() == [size, None]
    assert values(data) == values(plain)


def test_a_schedule_may_change_the_number_of_steps():
    sources = {"short": documents().take([0] * 30), "long": documents().take([6] * 30)}
    rows = tw.mix(sources, {0: {"short": 1}, 300: {"long": 1}}).pad()
    plan = tw.ByLength("x", budget=21)
    expected = values(tw.Loader(rows, plan).repeat(12))
    assert values(dataset(tw.Loader(rows, plan), repeat=True).take(len(expected))) == expected
    with pytest.raises(tf.errors.OpError, match="repeat=True if a mix's schedule"):
        values(as_tf(rows, plan).repeat(12))
