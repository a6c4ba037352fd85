"""A dataset by name, and a classifier trained across JAX's devices, as in Scenic.

Usage: python examples/catalog_jax.py [NAME [FOLDER]]
Without FOLDER, the dataset is downloaded from its publisher.
"""

import sys
from functools import partial
from itertools import islice
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from tensorwell import catalog

name = sys.argv[1] if len(sys.argv) > 1 else "digits"
source = sys.argv[2] if len(sys.argv) > 2 else None
devices = jax.local_device_count()
data = catalog.load(name, batch_size=64 * devices, devices=devices, source=source)
print(data.meta)


def logits(weights, inputs):
    return inputs.reshape(len(inputs), -1) @ weights


def loss(weights, batch):
    chances = jax.nn.log_softmax(logits(weights, batch["inputs"]))
    return -jnp.take_along_axis(chances, batch["label"][:, None], axis=1).mean()


@partial(jax.pmap, axis_name="devices")
def step(weights, batch):
    return weights - 0.1 * jax.lax.pmean(jax.grad(loss)(weights, batch), "devices")


@jax.pmap
def hits(weights, batch):
    return (logits(weights, batch["inputs"]).argmax(1) == batch["label"]) & batch["mask"]


shape = (devices, prod(data.meta["input_shape"][1:]), data.meta["num_classes"])
weights = np.zeros(shape, np.float32)
for batch in islice(data.train, 400):
    weights = jax.block_until_ready(step(weights, batch))
print("inputs:", batch["inputs"].shape)

right = rows = 0
for batch in data.test:
    right += np.asarray(hits(weights, batch)).sum()
    rows += batch["mask"].sum()
print(f"test rows: {rows}, accuracy: {right / rows:.3f}")
