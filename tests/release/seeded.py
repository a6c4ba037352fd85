"""Everything that a seed decides, as functions whose results are frozen."""

import tempfile
from functools import partial
from itertools import islice

import numpy as np

import tensorwell as tw
from tests.release.model import plain
from tests.release.runs import raw_draws


class Numbers(tw.Source):
    schema = {"id": tw.Field("int64")}  # noqa: RUF012

    def __init__(self, length, blocks=None):
        self._length, self._blocks = length, blocks

    def __len__(self):
        return self._length

    def read(self, rows, fields):
        return {"id": rows}

    def blocks(self):
        return self._blocks


def numbers(length, blocks=None):
    return tw.dataset(Numbers(length, blocks))


def starts(dataset, shuffle=True, *, seeds=(0, 2**100), **options):
    """The first two batches of a few epochs."""
    found = []
    for seed in seeds:
        with tw.Loader(dataset, 8, shuffle=shuffle, seed=seed, **options) as loader:
            for epoch in (0, 1, 1000):
                loader.set_epoch(epoch)
                found.append([plain(list(batch.values())) for batch in islice(loader, 2)])
    return found


def checksums(dataset, shuffle=True):
    """One number for a whole epoch, which any change of its order would change."""
    with tw.Loader(dataset, 2**16, shuffle=shuffle, seed=3) as loader:
        order = np.concatenate([batch["id"] for batch in loader]).astype(object)
    return int(order @ np.arange(len(order), dtype=object) ** 2)


def sides(dataset, fractions, **options):
    found = np.zeros(len(dataset), int)
    for side, part in enumerate(dataset.with_index().split(fractions, **options)):
        found[part[:]["index"]] = side
    return "".join(map(str, found))


def sides_by(**keys):
    return sides(tw.dataset(keys), [0.5, 0.3, 0.2], seed=2, by=list(keys))


def mix(weights, length=None):
    every = numbers(10**6)
    parts = [every.take(slice(n * 1000, n * 1000 + 50 + n)) for n in range(len(weights))]
    return tw.mix(parts, weights, length=length)


def second_draws(batch, rng):
    return {"first": batch["draw"], "second": raw_draws(batch, rng)["draw"]}


def digits():
    with tempfile.TemporaryDirectory() as root:
        data = tw.catalog.load("digits", batch_size=16, seed=4, root=root)
        first = [next(data.train), next(iter(data.test))]
        data.train.close(), data.test.close()
    sizes = [data.meta["num_train_examples"], data.meta["num_eval_examples"]]
    return sizes + [
        plain([batch["label"], (batch["inputs"] > 0).sum((1, 2, 3))]) for batch in first
    ]


def exact(length):
    return starts(numbers(length))


def whole_epoch(length):
    return checksums(numbers(length))


KEYS = np.arange(60)
UNEVEN = [0, 3, 40, 41, 100, 160, 300]
SEEDED = {
    **{f"exact, {n} rows": partial(exact, n) for n in (2, 3, 7, 16, 17, 1000, 2**32 + 1, 2**61)},
    **{f"whole epoch, {n} rows": partial(whole_epoch, n) for n in (255, 4096, 4097, 70_001)},
    "exact, rank 2 of 5": lambda: starts(numbers(1000), rank=2, world_size=5),
    "cut epochs": lambda: starts(numbers(50), samples_per_epoch=12),
    "long epochs": lambda: starts(numbers(5), samples_per_epoch=16),
    "default blocks": lambda: starts(numbers(10**8), tw.BlockShuffle(), seeds=[0]),
    "a source's blocks": lambda: starts(numbers(10**5, 100), tw.BlockShuffle()),
    "uneven blocks": lambda: starts(numbers(300, UNEVEN), tw.BlockShuffle(100)),
    "lanes": lambda: starts(numbers(999), tw.BlockShuffle(40, block_rows=10), rank=1, world_size=2),
    "whole epoch of blocks": lambda: checksums(numbers(9999, 70), tw.BlockShuffle(500, lanes=3)),
    "mix": lambda: starts(mix([0.7, 0.2, 0.1])),
    "mix of tenths": lambda: starts(mix([0.1] * 10)),
    "mix without a period": lambda: checksums(mix([np.pi, np.e, 1], 70_000)),
    "mix in order": lambda: starts(mix([3, 1]), False, seeds=[0]),
    "split": lambda: [sides(numbers(250), [0.7, 0.2, 0.1], seed=seed) for seed in (0, 9)],
    "split of a split": lambda: [
        plain(part[:]["id"]) for part in numbers(40).split([0.5, 0.5])[0].split([0.5, 0.5])
    ],
    "split by integers": lambda: sides_by(key=KEYS - 30),
    "split by floats": lambda: sides_by(key=np.append(KEYS / 4, np.nan).astype("float32")),
    "split by times": lambda: sides_by(key=KEYS.astype("datetime64[D]")),
    "split by strings": lambda: sides_by(key=[None, *(f"é{n}" for n in KEYS)]),
    "split by bytes": lambda: sides_by(key=[b"\0%d" % n for n in KEYS]),
    "split by two keys": lambda: sides_by(number=KEYS % 7, flag=KEYS % 2 == 0),
    "random maps": lambda: starts(numbers(99).map(raw_draws, rng=True).map(second_draws, rng=True)),
    "random map_rows": lambda: starts(numbers(99).map_rows(raw_draws, rng=True)),
    "random map, indexed": lambda: plain(numbers(99).map(raw_draws, rng=True)[[5, 1]]["draw"]),
    "catalog digits": digits,
}
