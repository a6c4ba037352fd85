"""map and map_rows: schemas, structures, random draws and mistakes."""

import pickle
from functools import partial

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, every_kind, joined, numbers, plain, stream

BOTH = pytest.mark.parametrize("recipe", ["map", "map_rows"])


@BOTH
def test_a_map_adds_and_drops_fields(recipe):
    ds = getattr(tw.dataset(every_kind(9)), recipe)(lambda b: {"twice": b["grid"] * 2})
    assert ds.schema == {"twice": tw.Field("float32", (2, 3))}
    assert joined(tw.Loader(ds, 4), "twice") == (every_kind(9)["grid"] * 2).tolist()


@BOTH
@pytest.mark.parametrize("count", [1, 30])
def test_fields_that_pass_through_keep_their_kind(recipe, count):
    ds = tw.dataset(every_kind(count))
    mapped = getattr(ds, recipe)(dict)
    assert mapped.schema == ds.schema
    for size in (1, 7):
        assert stream(tw.Loader(mapped, size)) == stream(tw.Loader(ds, size))


@BOTH
def test_results_may_nest(recipe):
    ds = getattr(numbers(3), recipe)(lambda b: ({"a": b["x"], "b": -b["x"]}, b["x"] > 0))
    assert plain(ds[1:]) == ({"a": [1, 2], "b": [-1, -2]}, [True, True])
    assert ds.schema == ({"a": tw.Field("int64"), "b": tw.Field("int64")}, tw.Field("bool"))
    again = getattr(ds, recipe)(lambda pair: pair[0], schema=ds.schema[0])
    assert again[2] == {"a": 2, "b": -2}


def test_a_map_sees_one_batch_at_a_time():
    def sized(batch):
        return {"size": np.full(len(batch["x"]), len(batch["x"]))}

    ds = numbers(10_003).map(sized).take(slice(None, None, -1)).with_index()
    assert joined(tw.Loader(ds, 10), "size") == [10] * 10_000 + [3] * 3


def test_rows_of_differing_shapes_become_ragged():
    ds = numbers(20).map_rows(lambda row: {"r": np.ones((row["x"] % 3, 2)), "s": f"{row['x']}\0"})
    assert ds.schema["r"].ragged and ds.schema["s"].type_name == "string"
    assert plain(ds[[4, 7]]) == {"r": [[[1, 1]]] * 2, "s": ["4\0", "7\0"]}
    assert isinstance(ds[[4, 7]]["r"], tw.Ragged)


def test_a_row_that_passes_through_only_sometimes_decides_nothing():
    ds = tw.dataset({"t": [[1, 2], [3], [4, 5, 6]], "n": [None, 1, 2]})
    fixed = ds.map_rows(lambda row: {"t": row["t"] if len(row["t"]) == 2 else np.zeros(2, int)})
    assert fixed.schema == {"t": tw.Field("int64", (2,))}
    assert plain(ds.map_rows(lambda row: {"m": row["n"]})[:]) == {"m": [None, 1, 2]}


def test_python_integers_above_int64_keep_their_value():
    ds = numbers(4).map_rows(lambda row: {"hash": 2**63 + 1 if row["x"] % 2 else 1})
    assert joined(tw.Loader(ds, 1), "hash") == ds[:]["hash"].tolist() == [1, 2**63 + 1] * 2


def test_lambdas_survive_plain_pickle():
    ds = numbers(6).filter(lambda b: b["x"] > 3).map(lambda b: {"y": -b["x"]})
    assert plain(pickle.loads(pickle.dumps(ds))[:]) == {"y": [-4, -5]}


def test_a_batch_padded_to_its_longest_row_stays_dense():
    ds = tw.dataset({"t": [[1] * n for n in range(1, 21)]}).map(lambda b: {"t": b["t"].pad()})
    assert [b["t"].shape for b in tw.Loader(ds, 8, last="pad")] == [(8, 8), (8, 16), (8, 20)]


def test_with_a_schema_nothing_runs_at_definition_and_python_numbers_take_its_dtype():
    source = Counting(5)
    schema = {"n": ("uint8", ()), "f": tw.Field("float32", nullable=True)}
    ds = tw.dataset(source).map_rows(lambda r: {"n": 7, "f": int(r["x"]) or None}, schema=schema)
    assert not source.reads
    assert plain(ds[:2]) == {"n": [7, 7], "f": [None, 1]} and plain(ds[[0]])["f"] == [None]
    assert ds[:]["n"].dtype == np.uint8 and ds[:]["f"].dtype == np.float32


@pytest.mark.parametrize(
    ("recipe", "function", "message"),
    [
        ("map", lambda b: {"x": b["x"][:1]}, "1 rows of 'x' for a batch of 3.*filter"),
        ("map", lambda b: {"x": b["x"].sum()}, "a single value"),
        ("map", lambda b: b["x"], "returned a ndarray; return a dict or a tuple"),
        ("map_rows", lambda row: None, "returned a NoneType"),
        ("map_rows", lambda row: {}, "no field"),
        ("map_rows", lambda row: {f"k{row['x']}": 1}, "'k0' for one row and 'k1' for another"),
        ("map", "upper", "give a function"),
    ],
)
def test_a_mistake_is_refused_at_definition(recipe, function, message):
    with pytest.raises(tw.SchemaError, match=message):
        getattr(numbers(50), recipe)(function)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda x: {"x": x[1:]}, "keep the row count"),
        (lambda x: {"x": x / 2}, "float64.*int64.*schema="),
        (lambda x: {"x": x[:, None]}, r"\(1,\)"),
        (lambda x: {"y": x}, "returned 'y', not 'x'"),
        (lambda x: {"x": np.ma.masked_all(len(x), int)}, "nullable"),
    ],
)
def test_later_batches_are_checked(late, message):
    ds = numbers(50).map(lambda b: late(b["x"]) if b["x"][0] >= 40 else b)
    seen = []
    with pytest.raises(tw.SchemaError, match=message):
        seen.extend(tw.Loader(ds, 10))
    assert len(seen) == 4


def noisy(ds, name="noise"):
    return ds.map_rows(lambda row, rng: {**row, name: rng.random()}, rng=True)


def noisy_batches(ds, name="noise"):
    return ds.map(lambda b, rng: {**b, name: rng.random(len(b["x"]))}, rng=True)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("add", [noisy, noisy_batches])
def test_draws_differ_by_row_rank_stage_epoch_and_seed_and_repeat_on_a_second_run(add, local):
    ds = add(tw.mix([add(numbers(12), "first")] * 2, [1, 1]))

    def draws():
        loaders = [
            tw.Loader(ds, 4, seed=seed, rank=rank, world_size=2, local=local)
            for seed in (0, 1)
            for rank in (0, 1)
        ]
        batches = [batch for loader in loaders for batch in loader.repeat(2)]
        return joined(batches, "first") + joined(batches, "noise")

    first = draws()
    assert len(set(first)) == len(first) >= 192
    assert draws() == first


def test_a_rows_draws_do_not_depend_on_batch_or_world_size():
    def by_row(batch_size, world_size):
        options = {"shuffle": True, "world_size": world_size}
        loaders = [tw.Loader(ds, batch_size, rank=r, **options) for r in range(world_size)]
        batches = [batch for loader in loaders for batch in loader]
        return dict(zip(joined(batches, "x"), joined(batches, "noise"), strict=True))

    ds = noisy(numbers(24))
    assert by_row(5, 1) == by_row(2, 3)
    assert joined(tw.Loader(ds, 5), "noise") == ds[:]["noise"].tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda row, *, rng: {"draw": rng.random()},
        lambda row, scale=1, rng=None: {"draw": rng.random() * scale},
        partial(lambda row, scale, rng: {"draw": rng.random() * scale}, scale=1),
    ],
)
def test_the_generator_reaches_a_parameter_named_rng(function):
    plainly = numbers(5).map_rows(lambda row, draws: {"draw": draws.random()}, rng=True)
    assert plain(numbers(5).map_rows(function, rng=True)[:]) == plain(plainly[:])
