"""Narrows down where a condition can hold, from segments' bounds and indexes.

The answer is only ever a superset: the scan that follows decides.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorwell._core.cells import Cells
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.kinds import Kind
from tensorwell._core.kinds.base import VALUES
from tensorwell._db.query.operand import as_stored
from tensorwell._layout.ids import EMPTY, END, EVERY, IdSet
from tensorwell._layout.reader import ColumnReader
from tensorwell._layout.summaries import key_dtype, keys_of

_INDEX_SELECTIVITY = 32
"""A lookup beats a scan when it leaves at most one row in this many."""


class Candidates(NamedTuple):
    """Runs of ids to scan, and single ids that an index gave. Some may not be live."""

    runs: IdSet
    singles: list[Ints]

    def as_set(self) -> IdSet:
        return IdSet.union([self.runs, *map(IdSet.of, self.singles)])


ANYWHERE = Candidates(EVERY, [])


def candidates(reader: ColumnReader, kind: Kind, symbol: str, operand: Any) -> Candidates:
    ranges = _key_ranges(kind, symbol, operand) if reader.sheets else None
    if ranges is None:
        return ANYWHERE
    lows, highs = ranges
    if not len(lows):
        return Candidates(EMPTY, [])
    sheet, segments = reader.sheets[0], reader.segments
    scan = np.ones(len(segments) + 1, dtype=bool)
    if kind.dtype.kind != "O":
        first = highs.searchsorted(segments["low"].view(lows.dtype))
        scan[:-1] = first < lows.searchsorted(segments["high"].view(lows.dtype), side="right")
    found = []
    indexed = scan[:-1] & (segments["index"]["size"] > 0)
    for layer, base in sheet.layers if indexed.any() else ():
        ranks = []
        for part in (np.flatnonzero(indexed[base : base + len(layer.records)]) + base).tolist():
            count = reader.segment_rows.item(part)
            rows = reader.indexes.rows(part, count, lows, highs, count // _INDEX_SELECTIVITY)
            if rows is not None:
                ranks.append(rows + segments["start"].item(part))
                scan[part] = False
        if ranks:
            found.append(layer.axes[0].take(np.concatenate(ranks)))
    starts, _, parts = sheet.runs
    wanted = scan[parts]
    scanned = IdSet.of_runs(starts[wanted], np.append(starts[1:], END)[wanted])
    return Candidates(scanned, found)


def _key_ranges(kind: Kind, symbol: str, operand: Any) -> tuple[Array, Array] | None:
    """Inclusive ranges of keys, ascending, outside of which nothing matches."""
    if symbol in ("!=", "is_null"):
        return None
    if kind.dtype.kind == "O":
        if symbol not in ("==", "isin"):
            return None
        hashes = np.unique(text_keys(kind, operand))
        return hashes, hashes
    dtype = key_dtype(kind.dtype)
    stored = operand if symbol == "isin" else as_stored(kind, operand)
    if dtype is None or stored is None:
        return None
    keys = keys_of(stored.reshape(-1))
    if symbol == "isin":
        keys = np.sort(keys[keys == keys])
    elif dtype.kind != "f" and np.asarray(operand).dtype.kind in "fc" and abs(operand) >= 2**53:
        return None  # NumPy compares these as floats, where neighbouring integers are equal.
    if symbol in ("==", "isin"):
        return keys, keys
    least, most = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return (np.array([least], dtype), keys) if "<" in symbol else (keys, np.array([most], dtype))


def text_keys(kind: Kind, texts: Any) -> Ints:
    cells: Cells = kind.lower(np.array(texts, dtype=object).reshape(-1))[VALUES]
    return keys_of(cells)
