"""Four ranks under torchrun: two share the rows, and each of those is split in two."""

import sys

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tensorwell as tw
from tensorwell import catalog
from tensorwell.torch import Loader


def check_pairs(rows, count):
    everyone = [None] * 4
    dist.all_gather_object(everyone, rows)
    assert everyone[0] == everyone[1] and everyone[2] == everyone[3]
    assert sorted(everyone[0] + everyone[2]) == list(range(count))


def rows_of(loader):
    return [x for batch in loader for x in batch["x"].tolist()]


numbers = tw.dataset({"x": np.arange(8)})
for make in (lambda: tw.Loader(numbers, 2), lambda: catalog.load("digits", batch_size=2)):
    with pytest.raises(tw.SchemaError, match=r"one of 4 .*WORLD_SIZE.*rank and world_size"):
        make()
with pytest.raises(tw.SchemaError, match=r"start torch\.distributed"):
    rows_of(Loader(numbers, 2))
dist.init_process_group("gloo")
rank = dist.get_rank()
for options in ({}, {"rank": 0}, {"world_size": 4}):
    with pytest.raises(tw.SchemaError, match=r"by torch\.distributed"):
        tw.Loader(numbers, 2, **options)
assert rows_of(tw.Loader(numbers, 2, rank=0, world_size=1)) == list(range(8))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(1)), []

    def configure_model(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, _):
        self.rows += batch["x"].tolist()
        return self.weight.sum()


early = Loader(numbers, 2, shuffle=True)

# Each rank opens the data at another version.
db = tw.open(sys.argv[1], "a")
for turn in range(4):
    if turn == rank:
        db.append("rows", {"x": np.arange(4) + len(db["x"])})
        stored = tw.dataset(db)
    dist.barrier()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
for options in ({"group": mesh.get_group("dp")}, {}):
    loader = Loader(stored, 2, shuffle=True, **options)
    assert (loader.rank, loader.world_size, loader.version) == (rank // 2, 2, db.version)
    check_pairs(rows_of(loader), 16)
with pytest.raises(tw.SchemaError, match=r"Model-parallel processes .* seed"):
    Loader(numbers, 2, shuffle=True, seed=rank % 2, group=mesh.get_group("dp"))

strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 2)
trainer = lightning.Trainer(
    accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, barebones=True
)
trainer.fit(model := Model(), early)
check_pairs(model.rows, 8)
print("passed", flush=True)
dist.barrier()
