"""The JAX loader on four devices of one process. test_jobs.py runs this file."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorwell as tw
from tensorwell.jax import Loader
from tests.frameworks import support

MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
TABLE = np.arange(80, dtype=np.float32).reshape(20, 4)


def over(*axes):
    return NamedSharding(MESH, PartitionSpec(*axes))


def table():
    return tw.dataset({"x": TABLE, "label": np.arange(20)})


def only(array, **options):
    (batch,) = Loader(tw.dataset({"x": array}), len(array), **options)
    return batch["x"]


def test_batches_and_state_are_those_of_the_plain_loader():
    ours, plain = (make(table(), 3, shuffle=True, seed=2) for make in (Loader, tw.Loader))
    for found, expected in zip(ours.repeat(2), plain.repeat(2), strict=True):
        assert isinstance(found["x"], jax.Array)
        np.testing.assert_array_equal(found["x"], expected["x"], strict=True)
        assert ours.state_dict() == plain.state_dict()
    assert [row["label"].shape for row in Loader(table(), None)] == [()] * 20


@pytest.mark.parametrize("dtype", support.NUMBERS)
def test_values_are_kept_or_refused(dtype):
    array = support.extremes(dtype)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(np.asarray(only(array)), array, strict=True)
    if dtype in ("int64", "uint64", "float64", "complex128"):
        with pytest.raises(tw.SchemaError, match=rf"'x' holds .* {dtype} to .*jax_enable_x64"):
            only(array)
        array = array[1:]
    assert np.asarray(only(array)).tolist() == array.tolist()


def test_narrowing_is_judged_by_value():
    np.testing.assert_array_equal(only(np.array([np.nan, np.inf, 0.5])), [np.nan, np.inf, 0.5])
    assert only(np.array([-(2**31), 2**31 - 1])).tolist() == [-(2**31), 2**31 - 1]
    for value in (0.1, 2**31, np.datetime64("2024-01-01", "ns")):
        with pytest.raises(tw.SchemaError, match=f"holds {value}, which JAX would change"):
            only(np.array([value]))


def test_times_text_and_padded_indexes():
    days = np.arange(6).astype("M8[D]")
    rows = tw.dataset({"day": days, "text": np.array(support.TEXTS, dtype=object)}).with_index()
    (batch,) = Loader(rows, 8, last="pad")
    assert batch["day"].tolist() == [0, 1, 2, 3, 4, 5, 0, 0]
    assert batch["text"].tolist() == [*support.TEXTS, "", ""]
    assert batch["index"][-1] >= 6
    assert [row["text"] for row in Loader(rows, None)] == support.TEXTS
    assert next(iter(Loader(rows, 6, devices=2)))["text"].shape == (2, 3)


def test_a_null_is_refused_at_its_own_batch():
    seen = []
    with pytest.raises(tw.SchemaError, match=r"'x' has a null.*JAX.*fill_nulls"):
        seen.extend(Loader(support.with_null(300), 2))
    assert len(seen) == 150


def test_ragged_rows_need_padding(db):
    rows = support.stored(db, "int32", (None,), [[1], [2, 3], [], [4, 5, 6]])
    with pytest.raises(tw.SchemaError, match=r"ragged.*pad\(length="):
        Loader(rows, 2)
    with pytest.raises(tw.SchemaError, match="ragged"):
        list(Loader(rows.map(lambda batch: batch), 2))
    padded = rows.map(lambda batch: {"x": batch["x"].pad()})
    assert [b["x"].tolist() for b in Loader(padded, 2)] == [[[1, 0], [2, 3]], [[0] * 3, [4, 5, 6]]]
    assert [row["x"].tolist() for row in Loader(rows, None)] == [[1], [2, 3], [], [4, 5, 6]]


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [(2, {}), (None, {}), (4, {"devices": 2}), (4, {"sharding": over("data")})],
)
def test_sparse_rows(db, batch_size, options):
    matrix = support.sparse_rows()
    rows = support.stored(db, "float32", (5,), matrix, sparse=True)
    batches = [batch["x"] for batch in Loader(rows, batch_size, **options)]
    assert all(isinstance(batch, BCOO) for batch in batches)
    dense = np.concatenate([np.asarray(batch.todense()).reshape(-1, 5) for batch in batches])
    np.testing.assert_array_equal(dense, matrix.toarray())
    assert sum(float((b @ np.ones(5, np.float32)).sum()) for b in batches) == matrix.sum()


@pytest.mark.parametrize("devices", [4, 1, jax.devices()[:0:-2]])
def test_devices_each_get_a_slice(devices):
    chosen = devices if isinstance(devices, list) else jax.devices()[:devices]
    batches = list(Loader(table(), 8, devices=devices, last="pad"))
    x = batches[0]["x"]
    assert x.shape == (len(chosen), 8 // len(chosen), 4)
    for shard in x.addressable_shards:
        expected = TABLE[:8].reshape(x.shape)[chosen.index(shard.device)]
        np.testing.assert_array_equal(shard.data[0], expected)
    total = jax.pmap(lambda batch: (batch["label"] * batch["mask"]).sum(), devices=chosen)
    assert sum(int(np.sum(np.asarray(total(batch)))) for batch in batches) == 190


def test_one_sharding_for_all_fields_or_one_for_each():
    for batch in Loader(table(), 8, sharding=over("data")):
        assert {array.sharding for array in batch.values()} == {over("data")}
    each = {"x": over("data", "model"), "label": over()}
    batch = next(iter(Loader(table(), 8, sharding=each, last="pad")))
    assert {name: array.sharding for name, array in batch.items()} == each | {"mask": over("data")}
    np.testing.assert_array_equal(batch["x"], TABLE[:8])


def test_a_device_is_given_or_the_default():
    third = jax.devices()[2]
    assert only(TABLE, sharding=third).devices() == {third}
    with jax.default_device(third):
        assert only(TABLE).devices() == {third}


@pytest.mark.parametrize(
    ("batch_size", "options", "message"),
    [
        (6, {"devices": 4}, "give a multiple of 4"),
        (3, {"sharding": over("data")}, "give a multiple of 2"),
        (8, {"devices": jax.devices()[:1] * 2}, "different ones"),
        (8, {"devices": ["cpu"]}, "jax.local_devices"),
        (8, {"devices": 0}, "number of devices is 0"),
        (None, {"devices": 2}, "single rows"),
        (8, {"devices": 2, "sharding": over()}, "give one of them"),
        (8, {"sharding": PartitionSpec("data")}, "give a device, or a jax.sharding.Sharding"),
        (8, {"sharding": over("data", "model")}, "'label' has 1 axes"),
        (8, {"sharding": {"x": over()}}, "no entry for 'label'"),
    ],
)
def test_bad_placements_are_refused(batch_size, options, message):
    with pytest.raises(tw.SchemaError, match=message):
        Loader(table(), batch_size, **options)


def test_what_does_not_divide_is_refused_before_the_first_batch():
    with pytest.raises(tw.SchemaError, match=r'last batch has 3 rows.*last="pad"'):
        iter(Loader(table().take(slice(19)), 8, devices=2))
    with pytest.raises(tw.SchemaError, match=r"shape \(3,\)"):
        only(TABLE[:, :3], sharding=over("data", "model"))


def test_a_count_beyond_the_devices_only_shapes_the_batch():
    x = only(TABLE, devices=10)
    np.testing.assert_array_equal(x, TABLE.reshape(10, 2, 4))
    assert x.devices() == {jax.devices()[0]}
    matrix = support.sparse_rows()
    (batch,) = Loader(tw.dataset({"x": matrix}), 8, devices=8)
    np.testing.assert_array_equal(batch["x"].todense(), matrix.toarray()[:, None])


def test_a_list_shards_the_items_of_a_tuple():
    pairs = table().map(lambda batch: (batch["x"], batch["label"]))
    each = [over("data", "model"), over()]
    assert [array.sharding for array in next(iter(Loader(pairs, 4, sharding=each)))] == each


def documents():
    tokens = tw.Ragged.from_rows([np.arange(n % 7 + 1) for n in range(42)], np.int32)
    return tw.dataset({"tokens": tokens, "key": np.arange(42) % 3})


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        (tw.ByLength("tokens", budget=24), {}),
        (tw.ByLength("tokens", rows=4), {"sharding": over("data")}),
        (tw.ByKey("key", 4), {"sharding": over("data")}),
    ],
)
def test_bucketed_batches_are_those_of_the_plain_loader(plan, options):
    rows = documents().pad(multiple=4, mask="real")
    ours = Loader(rows, plan, shuffle=True, last="pad", **options)
    plain = tw.Loader(rows, plan, shuffle=True, last="pad")
    asked = ours.batch_at(0)
    for found, expected in zip([asked, *ours], [plain.batch_at(0), *plain], strict=True):
        assert isinstance(found["tokens"], jax.Array)
        assert {k: v.tolist() for k, v in found.items()} == {
            k: v.tolist() for k, v in expected.items()
        }
    assert ours.state_dict() == plain.state_dict()


def test_shapes_that_devices_cannot_share_are_refused_with_what_to_add():
    rows = documents().pad(length=8)
    with pytest.raises(tw.SchemaError, match="rows in place of a budget"):
        Loader(rows, tw.ByLength("tokens", budget=32), devices=2)
    with pytest.raises(tw.SchemaError, match='skip_errors shortens; add last="pad"'):
        Loader(rows, 4, devices=2, skip_errors=0.1)
    with pytest.raises(tw.SchemaError, match=r'has 2 rows.*last="pad"'):
        iter(Loader(rows, tw.ByKey("key", 4), devices=4))
    with pytest.raises(tw.SchemaError, match=r"ragged.*pad\(length="):
        Loader(documents(), tw.ByLength("tokens", rows=4))
