"""Scenic's remote preprocessing: a Ray cluster reads and augments the batches of a trainer.

Usage: python examples/scenic_remote.py [NAME [FOLDER [ROOT]]]
Start a cluster first, and set RAY_ADDRESS if it is on other machines. Without FOLDER, the dataset
is downloaded from its publisher. It is kept under ROOT, which every node must see.
"""

import sys
from itertools import islice

import numpy as np
import ray

from tensorwell import catalog

name = sys.argv[1] if len(sys.argv) > 1 else "digits"
source = sys.argv[2] if len(sys.argv) > 2 else None
root = sys.argv[3] if len(sys.argv) > 3 else None


def shift_and_add_noise(batch, rng):
    shifted = np.roll(batch["inputs"], rng.integers(-2, 3, size=2), axis=(1, 2))
    noise = rng.standard_normal(shifted.shape, dtype=np.float32)
    return batch | {"inputs": shifted + 0.05 * noise}


def load(executor):
    return catalog.load(
        name,
        batch_size=128,
        devices=4,
        seed=7,
        source=source,
        root=root,
        augment=shift_and_add_noise,
        executor=executor,
    )


ray.init(address="auto")
remote, local = load("ray"), load("thread")

for theirs, ours in islice(zip(remote.train, local.train, strict=True), 50):
    np.testing.assert_equal(theirs, ours)
remote.train.close()
print("inputs:", theirs["inputs"].shape)

rows = 0
for theirs, ours in zip(remote.test, local.test, strict=True):
    np.testing.assert_equal(theirs, ours)
    rows += theirs["mask"].sum()
print(f"test rows: {rows}; the cluster's batches equal the local ones")
