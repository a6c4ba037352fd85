"""A tiny language model on a scheduled mix of packed sources. It stops, and resumes changed.

Usage: torchrun --nproc-per-node 2 examples/language_model.py FOLDER --steps 80
 then: python examples/language_model.py FOLDER --steps 160 --weights sums=1 letters=1 dates=2

The first run makes up three kinds of text in FOLDER, and trains on two of them by a schedule. The
second has another world size, other weights and a third source. Each source goes on at its next
row: FOLDER/seen-RANK.jsonl lists the step, source and documents of each packed row.
"""

import argparse
import json
import os
import string
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import tensorwell as tw
import tensorwell.torch

LENGTH, ROWS_IN_A_STEP, DOCUMENTS = 64, 16, 8000
END, VOCABULARY = 1, 128
SCHEDULE = {0: {"sums": 3, "letters": 1}, 640: {"sums": 1, "letters": 1}}


def write_corpus(path):
    rng = np.random.default_rng(0)
    pairs, days = rng.integers(1, 20, (DOCUMENTS, 2)), rng.integers(20_000, size=DOCUMENTS)
    corpus = {
        "sums": [f"{a} plus {b} makes {a + b}" for a, b in pairs],
        "letters": [string.ascii_uppercase[a : a + b + 3] for a, b in pairs],
        "dates": [f"Today is {day}." for day in days.astype("datetime64[D]")],
    }
    with tw.open(path, mode="a") as db, db.transaction():
        for name, texts in corpus.items():
            source = db.create_workspace(name)
            source.create_dimension("documents")
            source.create_tensor("tokens", "uint8", ("documents", None))
            source.append("documents", {"tokens": [list(text.encode()) for text in texts]})


class Model(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens, positions, segments):
        """The loss. A token sees, and predicts, only tokens of its own document."""
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.tokens(tokens) + self.positions(positions), ~visible)
        counted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        return nn.functional.cross_entropy(
            self.head(hidden[:, :-1][counted]), tokens[:, 1:][counted]
        )


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=80, help="stop after this many, in all runs")
parser.add_argument("--weights", nargs="+", metavar="NAME=WEIGHT", help="in place of the schedule")
arguments = parser.parse_args()
folder, checkpoint = arguments.folder, arguments.folder / "checkpoint.pt"

rank, ranks = 0, 1
if "TORCHELASTIC_RUN_ID" in os.environ:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
if rank == 0 and not (folder / "corpus.tw").exists():
    folder.mkdir(parents=True, exist_ok=True)
    write_corpus(folder / "corpus.tw")
if ranks > 1:
    dist.barrier()

weights, names = SCHEDULE, SCHEDULE[0]
if arguments.weights:
    pairs = (pair.split("=") for pair in arguments.weights)
    weights = names = {name: float(weight) for name, weight in pairs}
db = tw.open(folder / "corpus.tw")
packs = {
    name: tw.dataset(db[name]).pack("tokens", LENGTH, whole=True, separator=END).with_index()
    for name in names
}
mixed = tw.mix(packs, weights, label="source")
loader = tensorwell.torch.Loader(mixed, ROWS_IN_A_STEP // ranks, shuffle=True, last="drop")

torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    step = saved["step"]
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loader"])
trained = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

losses, sources = [], Counter()
with (folder / f"seen-{rank}.jsonl").open("a") as log:
    for _, batch in zip(range(step, arguments.steps), loader.repeat(), strict=False):
        loss = trained(batch["tokens"].long(), batch["positions"], batch["segment_ids"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        firsts = (batch["positions"] == 0) & (batch["segment_ids"] > 0)
        for name, index, first in zip(batch["source"], batch["index"], firsts, strict=True):
            print(json.dumps([step, name, index[first].tolist()]), file=log)
        losses.append(loss.item())
        sources.update(batch["source"])
        if len(losses) == 20:
            if rank == 0:
                rows = dict(sorted(sources.items()))
                print(f"step {step}, world size {ranks}: loss {np.mean(losses):.2f}, rows {rows}")
            losses, sources = [], Counter()

if rank == 0:  # Any rank's state serves all, at any world size.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    torch.save(
        {name: part.state_dict() for name, part in parts.items()} | {"step": step}, checkpoint
    )
if dist.is_initialized():
    dist.destroy_process_group()
