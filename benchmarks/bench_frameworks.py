"""Exactly shuffled small rows into PyTorch, TensorFlow and JAX, against each one's best in RAM."""

import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import drain, race, report
from benchmarks.workloads import BATCH, small_rows, write_database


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


def timed_epoch(batches, step) -> tuple[float, float]:
    """An epoch's seconds, and the percentage of them spent outside `step`."""
    began, computing = time.perf_counter(), 0.0
    for batch in batches:
        received = time.perf_counter()
        step(batch)
        computing += time.perf_counter() - received
    seconds = time.perf_counter() - began
    return seconds, 100 - 100 * computing / seconds


def report_waiting(framework: str, step, epochs, endless, cached) -> None:
    """The wait in separate epochs, in one endless pass, and on batches that need no loading.

    Each separate epoch starts with nothing prefetched. The last figure also counts what the
    loader's threads take from the step, on a machine with few cores.
    """
    steps, endless, cached = len(epochs), iter(endless), iter(cached)
    rounds = [
        [timed_epoch(b, step) for b in (epochs, islice(endless, steps), islice(cached, steps))]
        for _ in range(8)
    ]
    (_, separate), (own, steady), (best, floor) = np.median(rounds[1:], axis=0)
    report(f"{framework}: a 784-128-10 MLP waits for data, epoch by epoch", separate, "%")
    note = f"on cached batches: {floor:.1f} %"
    report(f"{framework}: the same, in one endless pass", steady, "%", note=note)
    report(f"{framework}: that pass, against the same loop on cached batches", best / own)


def bench_torch(rows: tw.Dataset, arrays) -> None:
    import torch
    from torch import nn

    import tensorwell.torch

    ours = tensorwell.torch.Loader(rows, BATCH, shuffle=True)
    plain = tw.Loader(rows, BATCH, shuffle=True)
    check(ours, arrays)
    own, bare = race(lambda: drain(ours), lambda: drain(plain), rounds=41)
    note = speeds(len(rows), own, bare)
    report("torch: against the plain Loader", bare / own, note=note)

    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def step(batch) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(batch["image"] / 255), batch["label"].long()).backward()
        optimizer.step()

    endless = tensorwell.torch.Loader(rows, BATCH, shuffle=True)
    report_waiting("torch", step, ours, endless.repeat(), cycle(list(ours)))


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
    report("TensorFlow: against shuffle, batch and prefetch", peer / own, note=note)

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
    endless = tensorwell.tensorflow.dataset(tw.Loader(rows, BATCH, shuffle=True), repeat=True)
    report_waiting("TensorFlow", step, ours.prefetch(32), endless.prefetch(32), ready.repeat())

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
    report("JAX: against np.take and device_put", peer / own, note=note)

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

    endless = tensorwell.jax.Loader(rows, BATCH, shuffle=True)
    report_waiting("JAX", step, ours, endless.repeat(), cycle(list(ours)))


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
