"""Data of every kind, and batches as plain Python values that compare with ==."""

import json

import numpy as np
import scipy.sparse

import tensorwell as tw


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if scipy.sparse.issparse(value):
        return value.toarray().tolist()
    return value.tolist() if hasattr(value, "tolist") else value


def stream(batches):
    return [plain(batch) for batch in batches]


def joined(batches, field):
    return [value for batch in batches for value in plain(batch[field])]


def saved(loader, **options):
    """Its state, as it comes back from a JSON file."""
    return json.loads(json.dumps(loader.state_dict(**options)))


def numbers(count, first=0):
    return tw.dataset({"x": np.arange(first, first + count)})


def every_kind(count):
    x = np.arange(count)
    return {
        "x": x,
        "grid": np.arange(count * 6, dtype=np.float32).reshape(count, 2, 3),
        "text": np.array([f"row\0{i}" for i in x], dtype=object),
        "maybe": np.ma.MaskedArray(x.astype(np.int16), mask=x % 3 == 1),
        "tokens": tw.Ragged.from_rows([np.arange(i % 4) + i for i in x], np.int32),
        "counts": scipy.sparse.csr_array((x[:, None] + np.arange(5)) % 3 * 1.0),
    }


class Counting(tw.Source):
    """Rows that hold their own positions, and a record of those read."""

    def __init__(self, length, width=1):
        self.length, self.width, self.reads = length, width, []
        self.schema = {"x": ("int64", ()), "wide": ("uint8", (width,))}

    def __len__(self):
        return self.length

    def read(self, rows, fields):
        self.reads.append((rows, fields))
        return {"x": rows.copy(), "wide": np.ones((len(rows), self.width), np.uint8)}

    def rows_read(self):
        return [row for rows, _ in self.reads for row in rows.tolist()]
