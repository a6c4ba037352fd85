"""Trains with Lightning, then resumes from its checkpoints and compares with the unbroken run."""

import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

import tensorwell as tw
from tensorwell.torch import Loader

folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
STEPS, EPOCHS = 3, 3
ROWS = 4 * STEPS * ranks
rows = tw.dataset({"x": np.arange(ROWS, dtype=np.float32), "name": np.full(ROWS, "row")})


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch["x"].tolist())
        return (batch["x"] * self.weight).square().mean()

    def validation_step(self, batch):
        self.log("mean", batch["x"].mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def fit(checkpoint=None, callbacks=(), **options):
    model = Model()
    # On the first call, these are made before Lightning has started torch.distributed.
    loaders = Loader(rows, 4, shuffle=True), Loader(rows, 4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        plugins=[LightningEnvironment()],
        max_epochs=EPOCHS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, *loaders, ckpt_path=checkpoint)
    return model


def saver(name, **when):
    return ModelCheckpoint(folder, name, save_top_k=-1, auto_insert_metric_name=False, **when)


savers = saver("step{step}", every_n_train_steps=1), saver("end{step}", every_n_epochs=1)
unbroken = fit(callbacks=savers)
rank = unbroken.trainer.global_rank
plain = tw.Loader(rows, 4, shuffle=True, rank=rank, world_size=ranks)
assert unbroken.seen == [batch["x"].tolist() for batch in plain.repeat(EPOCHS)]

for name, step in [*(("step", step) for step in range(1, 8)), ("end", 3), ("end", 6)]:
    resumed = fit(folder / f"{name}{step}.ckpt")
    assert resumed.seen == unbroken.seen[step:], (name, step, resumed.seen, unbroken.seen)
    assert resumed.weight == unbroken.weight

# Epochs that Lightning cuts short still each get their own order.
cut = fit(limit_train_batches=2)
assert cut.seen == [batch for step, batch in enumerate(unbroken.seen) if step % STEPS < 2]
assert fit(limit_train_batches=1).seen == unbroken.seen[::STEPS]
fit(limit_train_batches=2, callbacks=[saver("cut{step}", every_n_train_steps=1)])
for step in range(1, 5):
    resumed = fit(folder / f"cut{step}.ckpt", limit_train_batches=2)
    assert resumed.seen == cut.seen[step:], (step, resumed.seen, cut.seen)
print(f"rank {rank} passed")
