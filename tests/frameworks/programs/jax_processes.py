"""One of two JAX processes, each with two devices."""

import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.experimental.multihost_utils import process_allgather, sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorwell as tw
from tensorwell.jax import Loader

path, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
# JAX has no setting for this, and would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("process", "device"))


def over(*axes):
    return NamedSharding(mesh, PartitionSpec(*axes))


def whole(array):
    return process_allgather(array, tiled=True)


db = tw.open(path, "a")
for turn in range(2):
    if turn == rank:
        db.append("rows", {"x": np.arange(15) + len(db["x"])})
        rows = tw.dataset(db)
    sync_global_devices(f"turn {turn}")

# Each process gives its part of a global batch, from one version.
loader = Loader(rows, 4, shuffle=True, last="pad", sharding=over(("process", "device")))
assert (loader.version, loader.rank, loader.world_size) == (db.version, rank, 2)
batches = list(loader)
assert {batch["x"].shape for batch in batches} == {(8,)}
assert {shard.data.shape for shard in batches[0]["x"].addressable_shards} == {(2,)}
assert sorted(x for b in batches for x in whole(b["x"])[whole(b["mask"])]) == list(range(30))
assert sum(int(jax.jit(lambda b: (b["x"] * b["mask"]).sum())(b)) for b in batches) == 435

with pytest.raises(tw.SchemaError, match=r'last batch has 6 rows.*last="pad"'):
    iter(Loader(rows, 4, sharding=over(("process", "device"))))

# Processes that hold the same rows, and other columns, are one rank.
table = np.arange(48, dtype=np.float32).reshape(8, 6)
loader = Loader(tw.dataset({"x": table}), 4, sharding=over("device", "process"))
assert (loader.rank, loader.world_size) == (0, 1)
np.testing.assert_array_equal(np.concatenate([whole(batch["x"]) for batch in loader]), table)

batch = next(iter(Loader(rows, 4, devices=2, last="drop")))
assert batch["x"].tolist() == [[rank, 2 + rank], [4 + rank, 6 + rank]]

own = tw.dataset({"x": np.arange(5 + 3 * rank)})
assert [b["x"].shape for b in Loader(own, 4, local=True, sharding=over("process"))] == [(8,)] * 2

sync_global_devices("end")
print(f"rank {rank} passed")
