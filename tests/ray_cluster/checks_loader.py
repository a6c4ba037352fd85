"""`executor="ray"`."""

import gc
import os
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import ray

import tensorwell as tw
from tensorwell._loader.executors.ray import RayConnection
from tests.ray_cluster.support import (
    NODE,
    assert_same_batches,
    die,
    every_kind,
    first_time,
    run_driver,
)
from tests.watching import eventually

pytestmark = pytest.mark.usefixtures("cluster")
X = {"x": tw.Field("int64")}


def numbers(count=64):
    return tw.dataset({"x": np.arange(count)})


def with_pid(dataset):
    return dataset.map(lambda batch: batch | {"pid": np.full(len(batch["x"]), os.getpid())})


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(pids):
    assert pids and os.getpid() not in pids
    eventually(lambda: not any(map(is_alive, pids)))
    assert not [t for t in threading.enumerate() if t.name.startswith("tensorwell-loader")]


class Counted:
    """A transform that leaves a line in a file whenever it is unpickled."""

    def __init__(self, log):
        self.log, self.scratch = log, np.zeros(3)

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log, "a") as file:
            print(os.getpid(), ray.get_runtime_context().get_node_id(), file=file)

    def __call__(self, batch):
        self.scratch += 1
        return batch


def test_batches_are_those_of_threads_and_are_the_callers_own(db, tmp_path):
    dataset = (
        every_kind(db)
        .map(Counted(tmp_path / "log"))
        .map(lambda batch, rng: batch | {"a": rng.random(len(batch["id"]))}, rng=True)
        .map_rows(lambda row, rng: row | {"b": rng.integers(1000)}, rng=True)
    )
    options = {"shuffle": True, "seed": 3, "last": "pad", "rank": 1, "world_size": 2}
    expected = list(tw.Loader(dataset, 3, **options).repeat(3))
    with tw.Loader(dataset, 3, executor="ray", workers=2, **options) as loader:
        found = [batch for _ in range(2) for batch in loader]
        state = loader.state_dict()
        found += loader
    assert_same_batches(found, expected)
    assert all(batch[name].flags.writeable for batch in found for name in ("id", "grid", "a"))
    assert all(batch["tokens"].values.flags.writeable for batch in found)

    resumed = tw.Loader(dataset, 3, **options)
    resumed.load_state_dict(state)
    assert_same_batches(list(resumed), expected[-len(resumed) :])
    # Once for each worker, over three epochs, and on both nodes.
    pids, nodes = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert len(pids) == len(set(pids)) == len(set(nodes)) == 2
    assert_gone(set(map(int, pids)))


def test_more_than_the_object_store_holds_can_be_kept():
    table = np.arange(3 << 20).reshape(3, -1)
    wide = tw.dataset({"x": np.arange(40)}).map(lambda batch: {"x": table[batch["x"] % 3]})
    with tw.Loader(wide, 1, executor="ray", workers=1) as loader:
        kept = list(loader)
    assert all((batch["x"] == table[row % 3]).all() for row, batch in enumerate(kept))
    assert len(kept) == 40


def test_break_ends_workers_even_in_a_long_transform():
    def stall(batch):
        time.sleep(600 * (batch["x"][0] > 0))
        return batch

    dataset = with_pid(numbers()).map(stall, schema=X | {"pid": tw.Field("int64")})
    loader = tw.Loader(dataset, 4, executor="ray", workers=1)
    for batch in loader:
        pid = int(batch["pid"][0])
        break
    assert_gone({pid})


def test_idle_loaders_block_no_other_and_go_with_their_workers():
    loaders = [tw.Loader(with_pid(numbers()), 16, executor="ray", workers=1) for _ in range(3)]
    pids = {int(batch["pid"][0]) for loader in loaders for batch in loader}
    assert len(pids) == 3 > ray.cluster_resources()["CPU"]
    del loaders
    gc.collect()
    assert_gone(pids)


def test_a_killed_worker_is_replaced(tmp_path):
    def crash(batch):
        if 30 in batch["x"] and first_time(tmp_path / "died"):
            die()
        return batch

    with tw.Loader(numbers().map(crash, schema=X), 4, shuffle=True, executor="ray") as loader:
        assert_same_batches(list(loader), list(tw.Loader(numbers(), 4, shuffle=True)))
    assert (tmp_path / "died").exists()


def test_a_killed_node_is_survived(cluster, tmp_path):
    (victim,) = cluster.worker_nodes
    doomed = victim.node_id

    def hang_on_the_victim(batch):
        if ray.get_runtime_context().get_node_id() == doomed and batch["x"][0] >= 8:
            (tmp_path / "busy").touch()
            time.sleep(600)
        time.sleep(0 if (tmp_path / "busy").exists() else 0.5)
        return batch

    def kill():
        eventually((tmp_path / "busy").exists)
        cluster.remove_node(victim, allow_graceful=False)

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        dataset = numbers(120).map(hang_on_the_victim, schema=X)
        with tw.Loader(dataset, 4, executor="ray", workers=2) as loader:
            assert_same_batches(list(loader), list(tw.Loader(numbers(120), 4)))
    finally:
        killer.join()
        assert not cluster.worker_nodes
        cluster.add_node(**NODE)


def test_a_transform_that_always_crashes_is_given_up():
    dataset = numbers().map(lambda batch: die(), schema=X)
    with pytest.raises(tw.WorkerError, match="4 Ray workers in turn died at position 0 of epoch 0"):
        list(tw.Loader(dataset, 4, executor="ray", workers=1))


def test_an_error_comes_in_its_place_with_traceback_and_rows():
    def fussy(batch):
        if 21 in batch["x"]:
            raise ZeroDivisionError("not 21")
        return batch

    seen = []
    with pytest.raises(ZeroDivisionError, match="not 21") as caught:
        for batch in tw.Loader(numbers().map(fussy, schema=X), 4, executor="ray", workers=1):
            seen += batch["x"].tolist()
    assert seen == list(range(20))
    told = "".join(traceback.format_exception(caught.value))
    assert 'raise ZeroDivisionError("not 21")' in told
    assert "20, 21, 22, 23" in told


def test_a_worker_that_cannot_reach_the_database_says_so(db, tmp_path):
    db.ingest({"x": np.arange(9)})
    loader = tw.Loader(tw.dataset(db), 3, executor="ray", workers=1)
    os.rename(tmp_path / "test.tw", tmp_path / "elsewhere.tw")
    with pytest.raises(tw.StorageError, match=r"Ray worker on \S+ cannot reach the data.*test\.tw"):
        list(loader)


def test_bad_arguments():
    with pytest.raises(tw.SchemaError, match="1 or more workers, not 0"):
        tw.Loader(numbers(), 4, executor="ray", workers=0)
    lock = threading.Lock()
    with pytest.raises(tw.SchemaError, match=r"cannot be sent to Ray's workers.*lock"):
        list(tw.Loader(numbers().map(lambda batch: lock and batch), 4, executor="ray"))


def test_ray_still_has_the_private_lock_that_guards_a_shutdown():
    """Without it the loader works, but a shutdown during a pass may end the process."""
    assert RayConnection("A test")._lock is ray._private.worker._connect_or_shutdown_lock


def test_ray_may_end_before_the_loader_does(cluster, tmp_path):
    program = """
import time
import numpy as np, pytest, ray, tensorwell as tw

rows = tw.dataset({"x": np.arange(400)}).map(lambda batch: time.sleep(0.02) or batch)
ray.init(address="auto")
loader = tw.Loader(rows, 4, executor="ray", workers=1)
batches = iter(loader)
next(batches), next(batches)
ray.shutdown()
with pytest.raises(tw.StateError, match="connect"):
    list(batches)
assert not ray.is_initialized()

ray.init(address="auto")
batches = iter(loader)
print(next(batches)["x"], next(batches)["x"])
"""
    assert "[0 1 2 3] [4 5 6 7]" in run_driver(cluster, ["-c", program], tmp_path)


def test_actors_seed_their_global_generators_as_processes_do():
    ds = numbers(16).map_rows(lambda _: {"x": np.random.rand()})
    found = []
    for executor, workers in {"ray": 2, "process": 1}.items():
        with tw.Loader(ds, 4, executor=executor, workers=workers) as loader:
            found.append([x for batch in loader.repeat(2) for x in batch["x"].tolist()])
    assert found[0] == found[1] and len(set(found[0])) == 32


def test_a_bucketed_mix_skips_errors_and_resumes_as_on_threads():
    tokens = tw.Ragged.from_rows([np.arange(n % 5 + 1) for n in range(40)], np.int32)
    rows = tw.dataset({"x": np.arange(40), "tokens": tokens})
    sources = {"all": rows, "late": rows.sample(np.arange(40) // 20)}
    dataset = tw.mix(sources, {"all": 2, "late": 1}, label="source").pad()
    dataset = dataset.map_rows(lambda row: row | {"y": 1 // (int(row["x"]) - 9)})
    plan, options = tw.ByLength("tokens", rows=4), {"shuffle": True, "skip_errors": 0.1}
    threads = tw.Loader(dataset, plan, **options)
    with tw.Loader(dataset, plan, executor="ray", workers=1, **options) as loader:
        threads.skip(2)
        loader.load_state_dict(threads.state_dict())
        assert_same_batches(list(loader.repeat(2)), list(threads.repeat(2)))
    assert [(at, type(error)) for at, error in loader.skipped] == [(9, ZeroDivisionError)]
    assert loader.state_dict() == threads.state_dict()
