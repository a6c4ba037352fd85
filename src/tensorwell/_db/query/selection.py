"""Resolves selectors, filters among them, on a snapshot."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._db.query.filtering import Evaluation
from tensorwell._db.query.read import ids_at
from tensorwell._db.state.snapshot import Axis
from tensorwell._layout.grid.ids import Selection
from tensorwell._model.filters import Filter
from tensorwell._model.positions import (
    Positions,
    Selector,
    as_ints,
    compose,
    depends_on_length,
    positions_of,
)
from tensorwell._util.arrays import Array, Ints
from tensorwell.errors import SchemaError

Picks: TypeAlias = Mapping[str, Positions]
"""A view's positions on each dimension that it narrows."""


def narrow(
    reading: SnapshotReader,
    axis: Axis,
    pick: Positions | None,
    selector: Selector,
    label: str,
    rerun_from: int | None = None,
) -> Positions:
    """The positions in the whole axis that `selector` chooses from those of `pick`."""
    if isinstance(selector, Filter):
        matches = matching(reading, axis, selector, label, rerun_from)
        return matches if pick is None else compose(pick, np.flatnonzero(among(pick, matches)))
    length = len(reading.snapshot.ids(axis) if pick is None else pick)
    try:
        return compose(pick, positions_of(selector, length, label))
    finally:
        if reading.within and pick is None and _needs_length(selector, length):
            reading.length(axis)


def _needs_length(selector: int | slice | Array, length: int) -> bool:
    try:
        return depends_on_length(selector, length)
    except TypeError:
        return False  # A slice of the wrong form, which is being reported.


def matching(
    reading: SnapshotReader,
    axis: Axis,
    condition: Filter,
    label: str,
    rerun_from: int | None = None,
) -> Ints:
    return evaluation_on(reading, axis, condition, label, rerun_from).positions()


def evaluation_on(
    reading: SnapshotReader,
    axis: Axis,
    condition: Filter,
    label: str,
    rerun_from: int | None = None,
) -> Evaluation:
    evaluation = Evaluation(reading, condition, rerun_from)
    if evaluation.axis != axis:
        raise SchemaError(
            f"A filter on {evaluation.label} cannot select from {label}, which is another "
            "dimension; filter on a tensor of the same one."
        )
    return evaluation


def among(positions: Positions, ascending: Ints) -> Array:
    """Which of `positions` are in `ascending`."""
    wanted = as_ints(positions)
    if not len(ascending):
        return np.zeros(len(wanted), dtype=bool)
    return np.asarray(ascending.take(ascending.searchsorted(wanted), mode="clip") == wanted)


def select_ids(
    reading: SnapshotReader,
    axis: Axis,
    picks: Picks,
    selector: Selector,
    label: str,
    *,
    to_read: bool,
) -> Selection:
    pick = picks.get(axis) if isinstance(axis, str) else None
    ids = ids_at(reading.snapshot.ids(axis), narrow(reading, axis, pick, selector, label))
    reading.note_positions(axis, ids, numbering=to_read)
    return ids
