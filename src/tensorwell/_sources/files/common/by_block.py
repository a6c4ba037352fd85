"""Rows in any order as one visit to each block, and back."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tensorwell._core.values.columns import (
    Column,
    concat_rows,
)
from tensorwell._core.values.dtypes import Ints


def sorted_runs(owners: Ints) -> tuple[Ints, list[slice]]:
    """The order that sorts `owners`, and the run of each distinct one within that order."""
    # NumPy sorts 16-bit keys by radix, many times faster.
    order = np.argsort(
        owners.astype(np.uint16) if owners.max() < 1 << 16 else owners, kind="stable"
    )
    cuts = [0, *(np.flatnonzero(np.diff(owners[order])) + 1).tolist(), len(owners)]
    return order, [slice(start, stop) for start, stop in pairwise(cuts)]


def by_block(rows: Ints, edges: Ints) -> tuple[Ints, list[tuple[int, Ints]]]:
    """The order that sorts `rows` by block; then each block, with the rows inside it."""
    owners = edges.searchsorted(rows, side="right") - 1
    order, runs = sorted_runs(owners)
    inside = (rows - edges[owners])[order]
    return order, [(owners.item(order[run.start]), inside[run]) for run in runs]


def restore_order(pieces: Sequence[Column], order: Ints) -> Column:
    """Undo `by_block` for the pieces of one field."""
    if len(pieces) == 1:
        return pieces[0]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return concat_rows(pieces)[back]
