"""What the checks share. Ray's workers import it too."""

import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np

import tensorwell as tw

NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}


def first_time(mark):
    """True for exactly one caller, in whichever process."""
    try:
        os.close(os.open(mark, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_next_commit(mark):
    """The worst moment for a task: its rows are in, and nobody has heard. Once for each mark."""
    from tensorwell._db.commit.transaction import Transaction

    commit = Transaction.commit

    def commit_and_die(self):
        commit(self)
        if self.ops and first_time(mark):
            die()

    if not os.path.exists(mark):
        Transaction.commit = commit_and_die


def assert_same_batches(found, expected):
    assert len(found) == len(expected) > 0
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_same(ours, theirs, f"batch {number}")


def assert_same(ours, theirs, where):
    """Alike in nesting, order of fields, types, nulls and values. NaN equals NaN."""
    assert type(ours) is type(theirs), where
    if isinstance(ours, tuple):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), where)
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}, {key!r}")
    elif isinstance(ours, tw.Ragged):
        assert [row is None for row in ours] == [row is None for row in theirs], where
        assert np.array_equal(ours.shapes, theirs.shapes), where
        assert_same(ours.values, theirs.values, where)
    elif hasattr(ours, "toarray"):
        assert_same(ours.toarray(), theirs.toarray(), where)
    else:
        nulls = np.ma.getmaskarray(ours)
        assert np.array_equal(nulls, np.ma.getmaskarray(theirs)), where
        cells = (np.asarray(column)[~nulls] for column in (ours, theirs))
        np.testing.assert_array_equal(*cells, err_msg=where, strict=True)


def run_driver(cluster, arguments, folder):
    """What another program prints, when `ray.init(address="auto")` leads it to the cluster."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"RAY_ADDRESS": cluster.address},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def every_kind(workspace, count=40):
    import scipy.sparse

    rng, ids = np.random.default_rng(0), np.arange(count)
    grid = rng.integers(100, size=(count, 2, 3))
    holes = np.broadcast_to((ids % 7 == 6)[:, None, None], grid.shape)
    times = ids.astype("datetime64[s]")
    times[5] = "NaT"
    tensors = {
        "id": ("int64", (), ids, {}),
        "grid": ("uint8", (2, 3), grid, {}),
        "flags": ("bool", (2, 3), grid > 50, {}),
        "half": ("bfloat16", (3,), grid[:, 0].astype(ml_dtypes.bfloat16), {}),
        "wave": ("complex64", (3,), grid[:, 0] + 1j, {}),
        "when": ("datetime64[s]", (), times, {}),
        "text": ("string", (), [f"é{i}\0" if i % 9 else None for i in ids], {"nullable": True}),
        "blob": ("bytes", (), [bytes(i) for i in range(count)], {}),
        "score": ("float32", (), np.ma.masked_greater(ids, 30), {"nullable": True}),
        "patch": ("int16", (2, 3), np.ma.MaskedArray(grid, holes), {"nullable": True}),
        "tokens": ("int32", (None,), [np.arange(i % 4) for i in ids], {}),
        "boxes": (
            "float64",
            (None, 4),
            [np.full((i % 3, 4), i) if i < 30 else None for i in ids],
            {"nullable": True},
        ),
        "words": ("string", (None,), [["w"] * (i % 3) for i in ids], {}),
        "photo": ("uint8", (2, 3, 3), np.stack([grid] * 3, -1).astype("u1"), {"codec": "png"}),
        "counts": (
            "float32",
            (6,),
            scipy.sparse.csr_array(grid.reshape(-1, 6) % 3),
            {"sparse": True},
        ),
    }
    with workspace.database.transaction():
        workspace.create_dimension("rows")
        for name, (dtype, shape, _, options) in tensors.items():
            workspace.create_tensor(name, dtype, ("rows", *shape), **options)
        workspace.append("rows", {name: values for name, (_, _, values, _) in tensors.items()})
    return tw.dataset(workspace)
