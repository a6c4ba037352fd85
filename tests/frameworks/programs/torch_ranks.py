"""Three ranks under torchrun. Each checks what it sees against the others."""

import sys

import numpy as np
import pytest
import torch.distributed as dist

import tensorwell as tw
from tensorwell.torch import Loader


def gathered(value):
    everyone = [None] * 3
    dist.all_gather_object(everyone, value)
    return everyone


def rows_of(batches):
    return [x for batch in batches for x in batch["x"][batch.get("mask", ...)].tolist()]


def all_rows(batches):
    return sorted(x for rows in gathered(rows_of(batches)) for x in rows)


def numbers(count):
    return tw.dataset({"x": np.arange(count)})


early = Loader(numbers(100), 4, shuffle=tw.BlockShuffle(8, block_rows=2), last="pad")
dist.init_process_group("gloo")
rank = dist.get_rank()
db = tw.open(sys.argv[1], "a")

# A loader made before the job began joins it.
assert (len(early), early.rank, early.world_size) == (9, rank, 3)
assert early.state_dict()["shuffle"]["lanes"] == 3
assert all_rows(early) == list(range(100))

# Each rank opens the data at another version, and more is written afterwards.
for turn in range(3):
    if turn == rank:
        db.append("rows", {"x": np.arange(10) + len(db["x"])})
        rows = tw.dataset(db)
        part = tw.dataset(db.select(db["x"] >= 10 * rank))
    dist.barrier()
if rank == 0:
    db.append("rows", {"x": np.arange(30, 41)})
dist.barrier()
loader = Loader(rows, 4, shuffle=True, last="pad")
assert len(set(gathered(rows.version))) == 3
assert gathered(loader.version) == [db.version - 1] * 3
assert all_rows(loader) == list(range(30))
loader.refresh()
assert gathered(loader.version) == [db.version] * 3

# Any rank's state serves all.
batches = iter(loader)
seen = [next(batches)]
resumed = Loader(rows, 2, last="pad")
resumed.load_state_dict(gathered(loader.state_dict())[1])
assert all_rows([*seen, *resumed]) == list(range(41))

# Local ranks take the longest one's steps, also after a refresh.
local = Loader(part, 4, shuffle=True, local=True)
assert gathered((local.version, len(local))) == [(db.version - 1, 8)] * 3
assert set(rows_of(local)) == set(range(10 * rank, 30))
local.refresh()
assert gathered(len(list(local))) == [11] * 3
assert len(rows_of(Loader(numbers(5 + rank), 4, local=True, samples_per_epoch=3))) == 3

# What would repeat rows or part the ranks is refused on all of them.
with pytest.raises(tw.SchemaError, match=r"length is 5 on rank 0 and 6 on rank 1.*local=True"):
    Loader(numbers(5 + rank), 4)
with pytest.raises(tw.SchemaError, match="seed is 0 on rank 0 and 1 on rank 1"):
    Loader(numbers(5), 4, shuffle=True, seed=rank)
with pytest.raises(tw.SchemaError, match="Rank 2 has no rows"):
    Loader(numbers(2 - rank), 4, local=True)

pair = dist.new_group([1, 2])
if rank == 0:
    assert rows_of(Loader(numbers(6), 4, world_size=1)) == list(range(6))
else:
    assert rows_of(Loader(numbers(6), 4, group=pair)) == list(range(rank - 1, 6, 2))

dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} passed")
