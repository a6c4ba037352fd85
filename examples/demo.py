"""The main job: store images, slice them, train on exactly shuffled batches, stop, and resume at
the next row while another process appends.

Usage: python examples/demo.py [--data FOLDER_OF_MNIST_STYLE_IDX_FILES]
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

import tensorwell as tw
import tensorwell.torch

BATCH = 128
STEPS = 2000


def store(path: Path, data: str | None) -> tw.Database:
    db = tw.open(path, mode="a")
    if data:
        db.ingest(data, "samples")
        return db
    from sklearn.datasets import load_digits

    digits = load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    for name, rows in [("train", ~held_out), ("test", held_out)]:
        ws = db.create_workspace(name)
        ws.create_dimension("samples")
        ws.create_tensor("image", "uint8", ("samples", 8, 8))
        ws.create_tensor("label", "uint8", ("samples",))
        ws.append("samples", {"image": digits.images[rows], "label": digits.target[rows]})
    return db


def keep_appending(path: Path, started, stop) -> None:
    """Another process, which adds mirrored images for as long as training goes on."""
    train = tw.open(path, mode="a")["train"]
    while not stop.wait(0.05):
        train.append("samples", {"image": train["image"][:8, :, ::-1], "label": train["label"][:8]})
        started.set()


def new_loader(path: Path) -> tw.Loader:
    dataset = tw.dataset(tw.open(path)["train"]).with_index()
    return tensorwell.torch.Loader(dataset, BATCH, shuffle=True, seed=0)


def main(path: Path, data: str | None) -> None:
    db = store(path, data)
    images = db["train/image"]
    print(db["train"], f"A slice of the first image:\n{images[0, 2:6, 2:6]}", sep="\n")
    count, scale = len(images), float(images[:1000].max())
    epochs = -(-STEPS * BATCH // count)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = torch.nn.Sequential(
        torch.nn.Flatten(),
        torch.nn.Linear(images[0].size, 128),
        torch.nn.ReLU(),
        torch.nn.Linear(128, int(db["train/label"][:].max()) + 1),
    )
    optimiser, seen = torch.optim.Adam(net.parameters(), lr=2e-3), []

    def step(batch) -> None:
        loss = torch.nn.functional.cross_entropy(net(batch["image"] / scale), batch["label"].long())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        seen.append(batch["index"].numpy())
        progress.advance(task, len(batch["index"]))

    context = multiprocessing.get_context("spawn")
    started, stop = context.Event(), context.Event()
    writer = context.Process(target=keep_appending, args=(path, started, stop), daemon=True)
    with Progress() as progress:
        task = progress.add_task("Training", total=epochs * count)
        loader = new_loader(path)
        writer.start()
        for batch in loader.repeat(epochs):
            step(batch)
            if len(seen) == STEPS // 2 + 3:
                break
        saved = json.dumps(loader.state_dict())
        print(f"Stopped in epoch {loader.epoch}, with a state of {len(saved)} bytes.")

        assert started.wait(60), "the appending process did not start"
        loader = new_loader(path)
        loader.load_state_dict(json.loads(saved))
        print(f"Resumed at version {loader.version}; the database is at version {db.version}.")
        for batch in loader.repeat(epochs):
            step(batch)
    stop.set()
    writer.join()

    assert (np.sort(np.concatenate(seen).reshape(epochs, count)) == np.arange(count)).all()
    print(f"Each of {epochs} epochs saw each of {count:,} rows once.")
    print(f"Meanwhile another process appended {len(images) - count:,} rows.")
    with torch.no_grad():
        right = sum(
            int((net(batch["image"] / scale).argmax(dim=1) == batch["label"]).sum())
            for batch in tensorwell.torch.Loader(tw.dataset(db["test"]), 1024)
        )
    print(f"Held-out accuracy: {right / len(db['test/label']):.1%}")

    loader, start = (
        tensorwell.torch.Loader(tw.dataset(db["train"]), 256, shuffle=True),
        time.perf_counter(),
    )
    rows = sum(len(batch["label"]) for batch in loader.repeat(4 * epochs))
    print(f"The loader alone: {rows / (time.perf_counter() - start):,.0f} rows a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder of MNIST-style IDX files; default: 8 x 8 digits")
    with tempfile.TemporaryDirectory() as folder:
        try:
            main(Path(folder) / "demo.tw", parser.parse_args().data)
        except tw.TensorwellError as error:
            sys.exit(str(error))
