"""A tensor of each kind with one dtype, and the values that they should give back, bit for bit."""

import numpy as np
import scipy.sparse

from tests.kernel.numbers import PATTERNS, numbers

ROWS, WIDTH = 48, 171


def matrix(rng, dtype, patterns):
    """Mostly flags, so that packing pays, with some rows in every pattern."""
    values = rng.integers(2, size=(ROWS, WIDTH)).astype(dtype)
    for row, pattern in zip(range(0, ROWS, 6), patterns, strict=False):
        values[row] = numbers(rng, dtype, pattern, WIDTH)
    return values


def write_every_kind(db, dtype, codec, patterns=PATTERNS):
    """Gives each tensor's rows, with None for a null one."""
    rng, options = np.random.default_rng(0), {"codec": codec}
    values, patch = matrix(rng, dtype, patterns), matrix(rng, dtype, patterns)[:30, :160]
    patched = values.copy()
    patched[7:37, 3:163] = patch
    lengths = rng.integers(100, 2 * WIDTH, size=ROWS) * (np.arange(ROWS) % 9 > 0)
    model = {
        "dense": values,
        "tiled": values,
        "patched": patched,
        "flat": values[0, :ROWS],
        "nullable": [None if n % 5 == 1 else row for n, row in enumerate(values)],
        "ragged": [np.tile(row, 2)[:n] for row, n in zip(values, lengths, strict=True)],
    }
    with db.transaction():
        db.create_dimension("rows", size=ROWS)
        for name, chunks in {"dense": None, "tiled": (8, 50), "patched": None}.items():
            db.create_tensor(name, dtype, ("rows", WIDTH), data=values, chunks=chunks, **options)
        db.create_tensor("flat", dtype, ("rows",), data=model["flat"], **options)
        db.create_tensor("ragged", dtype, ("rows", None), data=model["ragged"], **options)
        db.create_tensor("nullable", dtype, ("rows", WIDTH), data=values, nullable=True, **options)
        db["nullable"][1::5] = [None] * len(range(1, ROWS, 5))
        db["patched"][7:37, 3:163] = patch
        if dtype.kind in "biufc" and dtype != np.float16:
            sparse = scipy.sparse.csr_array(values)
            db.create_tensor("sparse", dtype, ("rows", WIDTH), data=sparse, **options)
            model["sparse"] = rows_of(sparse)
    return model


def rows_of(column):
    if not scipy.sparse.issparse(column):
        return [None if row is None or np.ma.is_masked(row) else np.asarray(row) for row in column]
    # Adding to zeros, as toarray() does, would change a NaN's bits.
    rows, entries = np.zeros(column.shape, column.dtype), column.tocoo()
    rows[entries.row, entries.col] = entries.data
    return rows


def bits(column):
    return [None if row is None else (row.dtype, row.tobytes()) for row in rows_of(column)]


def assert_holds(db, model):
    picked = [47, 3, 3, 21, 0, 46]
    for name, rows in model.items():
        assert bits(db[name][picked]) == bits([rows[n] for n in picked]), name
        assert bits(db[name][:]) == bits(rows), name
    for name in model.keys() & {"dense", "tiled", "patched", "sparse"}:
        for columns in (slice(49, 120), [170, 2, 51]):
            assert bits(db[name][5:, columns]) == bits(model[name][5:, columns]), name
