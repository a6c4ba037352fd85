"""The data that benchmarks share."""

import gzip
from pathlib import Path

import numpy as np

import tensorwell as tw

BATCH = 256
VOCABULARY = 50_257
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
Arrays = dict[str, np.ndarray]


def small_rows() -> Arrays:
    """Fashion-MNIST's training rows if Debian's package is there, else noise of that shape."""
    if not FASHION_MNIST.exists():
        print("  (dataset-fashion-mnist is not installed: small rows are random bytes)")
        rng = np.random.default_rng(0)
        image = rng.integers(256, size=(60_000, 28, 28), dtype=np.uint8)
        return {"image": image, "label": rng.integers(10, size=60_000, dtype=np.uint8)}

    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((FASHION_MNIST / f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header).copy()

    return {"image": read("images-idx3", 16).reshape(-1, 28, 28), "label": read("labels-idx1", 8)}


def wide_rows(count: int = 200_000) -> Arrays:
    vectors = np.random.default_rng(0).random((count, 768), dtype=np.float32)
    return {"vector": vectors, "label": np.arange(count)}


def documents(count: int) -> tw.Ragged:
    """Token ids with Zipf's frequencies, in rows of log-normal length."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.7, 0.9, count).clip(8, 2048).astype(np.int64)
    frequencies = np.arange(1, VOCABULARY + 1) ** -1.1
    tokens = rng.choice(VOCABULARY, lengths.sum(), p=frequencies / frequencies.sum())
    return tw.Ragged(tokens, lengths[:, None])


def write_database(path: Path | str, arrays: Arrays, commits: int = 1) -> tw.Database:
    """A database whose root holds `arrays` on the dimension "rows"."""
    db = tw.open(path, mode="a")
    with db.transaction():
        db.create_dimension("rows")
        for name, array in arrays.items():
            db.create_tensor(name, array.dtype, ("rows", *array.shape[1:]))
    pieces = [np.array_split(array, commits) for array in arrays.values()]
    for piece in zip(*pieces, strict=True):
        db.append("rows", dict(zip(arrays, piece, strict=True)))
    return db


def check_epoch(dataset: tw.Dataset, arrays: Arrays) -> None:
    """Fail unless a shuffled epoch holds every row once, with the right values."""
    seen = []
    for batch in tw.Loader(dataset.with_index(), BATCH, shuffle=True):
        seen.append(batch["index"])
        for name, array in arrays.items():
            np.testing.assert_array_equal(batch[name], array[batch["index"]])
    order = np.concatenate(seen)
    np.testing.assert_array_equal(np.sort(order), np.arange(len(dataset)))
    assert (np.diff(order) < 0).mean() > 0.4, "the epoch is not shuffled"


def counts(cells: int = 30_000, genes: int = 20_000, entries: int = 1000):
    """A `csr_array` of geometric counts, in genes of log-normal frequency."""
    import scipy.sparse

    rng = np.random.default_rng(0)
    frequencies = rng.lognormal(0, 1.5, genes).astype(np.float32)
    columns = np.empty((cells, entries), np.int32)
    for start in range(0, cells, 1000):
        # The first genes to fire, each at its own rate: a weighted draw without replacement.
        waits = (
            rng.standard_exponential((min(1000, cells - start), genes), np.float32) / frequencies
        )
        columns[start : start + 1000] = np.sort(waits.argpartition(entries)[:, :entries])
    values = rng.geometric(0.5, columns.size).astype(np.float32)
    offsets = np.arange(cells + 1, dtype=np.int32) * entries
    return scipy.sparse.csr_array((values, columns.reshape(-1), offsets), (cells, genes))


def read_every_byte(*columns) -> None:
    """As a model would. Of all NumPy's passes over an array, this is about the quickest."""
    for column in columns:
        if isinstance(column, tw.Ragged):
            read_every_byte(column.values)
        elif hasattr(column, "indptr"):
            read_every_byte(column.data, column.indices)
        else:
            column.reshape(-1).view(np.uint8).max(initial=0)
