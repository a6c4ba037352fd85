"""Exactly shuffled small rows into PyTorch, TensorFlow and JAX, against each one's best in RAM."""

import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import race, report
from benchmarks.workloads import BATCH, small_rows, write_database


def drain(batches) -> None:
    deque(batches, maxlen=0)


def check(batches, arrays) -> None:
    """Fail unless the epoch is shuffled, and holds every image once, with its own label."""
    parts = [(np.asarray(batch["image"]), np.asarray(batch["label"])) for batch in batches]
    images, labels = map(np.concatenate, zip(*parts, strict=True))
    assert not np.array_equal(labels, arrays["label"])
    found, stored = (
        sorted(zip(map(bytes, pictures), classes.tolist(), strict=True))
        for pictures, classes in ((images, labels), (arrays["image"], arrays["label"]))
    )
    assert found == stored


def speeds(rows: int, ours: float, theirs: float) -> str:
    return f"{rows / ours:,.0f} against {rows / theirs:,.0f} rows/s"


def waiting(batches, step) -> float:
    """The percentage of an epoch spent getting batches: the median of five, after a warm-up."""
    shares = []
    for _ in range(6):
        began, computing = time.perf_counter(), 0.0
        for batch in batches:
            received = time.perf_counter()
            step(batch)
            computing += time.perf_counter() - received
        shares.append(100 - 100 * computing / (time.perf_counter() - began))
    return float(np.median(shares[1:]))


def report_waiting(framework: str, share: float, note: str = "") -> None:
    report(f"{framework}: a 784-128-10 MLP waits for data", share, "%", at_most=5, note=note)


def bench_torch(rows: tw.Dataset, arrays) -> None:
    import torch
    from torch import nn
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    import tensorwell.torch

    ours = tensorwell.torch.Loader(rows, BATCH, shuffle=True)
    plain = tw.Loader(rows, BATCH, shuffle=True)
    tensors = TensorDataset(*map(torch.from_numpy, arrays.values()))
    sampler = BatchSampler(RandomSampler(tensors), BATCH, drop_last=False)
    theirs = DataLoader(tensors, batch_size=None, sampler=sampler)
    check(ours, arrays)
    own, bare = race(lambda: drain(ours), lambda: drain(plain), rounds=41)
    note = speeds(len(rows), own, bare)
    report("torch: against the plain Loader", bare / own, at_least=0.7, note=note)
    own, peer = race(lambda: drain(ours), lambda: drain(theirs), rounds=15)
    note = speeds(len(rows), own, peer)
    report("torch: against DataLoader with a BatchSampler", peer / own, at_least=3, note=note)

    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def step(batch) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(batch["image"] / 255), batch["label"].long()).backward()
        optimizer.step()

    report_waiting("torch", waiting(ours, step))


def bench_tensorflow(rows: tw.Dataset, arrays) -> None:
    import keras
    import tensorflow as tf

    import tensorwell.tensorflow

    ours = tensorwell.tensorflow.dataset(tw.Loader(rows, BATCH, shuffle=True))
    in_ram = tf.data.Dataset.from_tensor_slices(arrays)
    theirs = in_ram.shuffle(len(rows)).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    check(ours, arrays)
    own, peer = race(lambda: drain(ours), lambda: drain(theirs))
    note = speeds(len(rows), own, peer)
    report("TensorFlow: against shuffle, batch and prefetch", peer / own, at_least=1, note=note)

    layers = keras.layers
    net = keras.Sequential(
        [keras.Input((28, 28)), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10)]
    )
    optimizer = keras.optimizers.SGD(0.1)

    @tf.function(input_signature=[ours.element_spec])
    def step(batch) -> None:
        with tf.GradientTape() as tape:
            logits = net(tf.cast(batch["image"], tf.float32) / 255)
            losses = keras.losses.sparse_categorical_crossentropy(batch["label"], logits, True)
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)

    # Even batches that are ready in TensorFlow's memory cost a call to its iterator.
    ready = theirs.cache()
    floor = waiting(ready, step)
    report_waiting("TensorFlow", waiting(ours.prefetch(32), step), f"cached batches: {floor:.1f} %")

    def fit(batches) -> None:
        net.fit(batches, shuffle=False, verbose=0)

    net.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    pairs = [d.map(lambda b: (b["image"] / 255, b["label"])).prefetch(32) for d in (ours, ready)]
    own, peer = race(lambda: fit(pairs[0]), lambda: fit(pairs[1]), rounds=5)
    note = speeds(len(rows), own, peer)
    report("TensorFlow: Keras's fit, against cached batches", peer / own, note=note)


def bench_jax(rows: tw.Dataset, arrays) -> None:
    import jax
    import jax.numpy as jnp

    import tensorwell.jax

    ours = tensorwell.jax.Loader(rows, BATCH, shuffle=True)
    rng = np.random.default_rng(0)

    def theirs():
        order = rng.permutation(len(rows))
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            yield jax.device_put({k: np.take(array, chosen, axis=0) for k, array in arrays.items()})

    check(ours, arrays)
    own, peer = race(
        lambda: drain(map(jax.block_until_ready, ours)),
        lambda: drain(map(jax.block_until_ready, theirs())),
        rounds=15,
    )
    note = speeds(len(rows), own, peer)
    report("JAX: against np.take and device_put", peer / own, at_least=0.8, note=note)

    def loss(weights, batch):
        hidden = jax.nn.relu(batch["image"].reshape(-1, 784) / 255 @ weights[0])
        chances = jax.nn.log_softmax(hidden @ weights[1])
        return -jnp.take_along_axis(chances, batch["label"][:, None], axis=1).mean()

    @jax.jit
    def update(weights, batch):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, batch))

    weights = [jnp.asarray(rng.normal(0, 0.05, shape)) for shape in ((784, 128), (128, 10))]

    def step(batch) -> None:
        weights[:] = jax.block_until_ready(update(weights, batch))

    report_waiting("JAX", waiting(ours, step))


BENCHES = {"torch": bench_torch, "tensorflow": bench_tensorflow, "jax": bench_jax}


def run(scratch: Path) -> None:
    """Each framework gets a process, so that its idle threads do not slow the next."""
    write_database(scratch / "small.tw", small_rows()).close()
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"}
    for name in BENCHES:
        command = [sys.executable, "-m", __name__, name, scratch / "small.tw"]
        subprocess.run(command, check=True, env=quiet)


if __name__ == "__main__":
    BENCHES[sys.argv[1]](tw.dataset(tw.open(sys.argv[2])), small_rows())
