"""Ends while TensorFlow's prefetching is in the middle of a call into the loader."""

import atexit
import time

import numpy as np

# Registered before Tensorwell's own handlers, and so run after them.
atexit.register(lambda: print("ended" if sum(1 for _ in batches) < 1000 else "went on"))

import tensorwell as tw  # noqa: E402
import tensorwell.tensorflow  # noqa: E402


def slowly(batch):
    time.sleep(0.05)
    return batch


loader = tw.Loader(tw.dataset({"x": np.arange(10_000)}).map(slowly), 1, workers=0)
batches = iter(tensorwell.tensorflow.dataset(loader, repeat=True).prefetch(10_000))
print(int(next(batches)["x"][0]))
