"""Whether what came out is the source's, and whether its order is an exact shuffle."""

import numpy as np

from benchmarks.peers.worker.source import Block, Source
from benchmarks.peers.workloads import BATCH

DEVIATIONS = 7
REFERENCE_BATCHES = 400


class WrongOutput(Exception):
    pass


def checked_rows(source: Source, batch: Block) -> np.ndarray:
    """The numbers of a batch's rows, once every value is known to be right."""
    rows = source.numbers(batch)
    if rows.min() < 0 or rows.max() >= source.rows:
        raise WrongOutput(f"it gave rows numbered {rows.min()} to {rows.max()}")
    expected = source.expected(rows)
    if batch.keys() != expected.keys():
        raise WrongOutput(f"it gave the fields {sorted(batch)}, not {sorted(expected)}")
    for name, array in expected.items():
        retyped = name in ("x", "values") and batch[name].dtype != array.dtype
        if retyped or not np.array_equal(batch[name], array):
            raise WrongOutput(f"it gave wrong values of {name!r}")
    return rows


def check_each_once(rows: np.ndarray, wanted: np.ndarray | None) -> None:
    """No row twice; and if `wanted` is given, those rows and no others."""
    ascending = np.sort(rows)
    if (ascending[1:] == ascending[:-1]).any():
        raise WrongOutput("it gave a row twice")
    if wanted is not None and not np.array_equal(ascending, np.sort(wanted)):
        raise WrongOutput(f"it gave {len(rows):,} rows that are not the {len(wanted):,} written")


def _spread(batches: np.ndarray, rows: int) -> np.ndarray:
    """For each batch: its distance from an even spread, and how closely its rows cluster."""
    ascending = np.sort(batches, axis=1)
    distance = np.abs(ascending / rows - (np.arange(BATCH) + 0.5) / BATCH).max(axis=1)
    return np.column_stack([distance, np.log(np.diff(ascending)).mean(axis=1)])


def is_exact(batches: list[np.ndarray], rows: int) -> bool:
    """Whether the batches look drawn from all the rows, beside batches that really are.

    The first statistic catches a shuffle within a buffer or a chunk, and the second one a shuffle
    of short runs. The order within a batch is ignored, as it makes no difference to training.
    """
    whole = [batch for batch in batches if len(batch) == BATCH][:REFERENCE_BATCHES]
    rng = np.random.default_rng(0)
    drawn = [rng.choice(rows, BATCH, replace=False) for _ in range(REFERENCE_BATCHES)]
    found, reference = _spread(np.array(whole), rows), _spread(np.array(drawn), rows)
    error = reference.std(axis=0) * np.sqrt(1 / len(whole) + 1 / REFERENCE_BATCHES)
    return bool((np.abs(found.mean(axis=0) - reference.mean(axis=0)) < DEVIATIONS * error).all())
