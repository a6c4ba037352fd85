"""Where a row's cells lie inside a segment.

The axes after the first are cut into tiles. A segment holds its first tile for all of its rows,
then its second, and so on. Without `chunks=` there is one tile, and a segment is in plain C order.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tensorwell._layout.grid.ids import IdSet, Selection, as_array
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.ranges import expand_ranges


class Overlap(NamedTuple):
    """The part of a selection that a layer holds: ranks in the layer, and places in the result."""

    ranks: Selection
    places: Selection


def overlaps(held: Sequence[IdSet], wanted: Sequence[Selection]) -> list[Overlap] | None:
    """One overlap per axis, or None if the layer holds none of the wanted cells."""
    found = []
    for have, want in zip(held, wanted, strict=True):
        if isinstance(want, IdSet) and len(have.edges) == len(want.edges) == 2:
            (ours, our_stop), (theirs, their_stop) = have.edges.tolist(), want.edges.tolist()
            start, stop = max(ours, theirs), min(our_stop, their_stop)
            found.append(Overlap(*(IdSet.span(start - at, stop - at) for at in (ours, theirs))))
        elif isinstance(want, IdSet):
            common = have & want
            found.append(Overlap(have.rank_runs(common), want.rank_runs(common)))
        else:
            places = np.flatnonzero(have.holds(want))
            found.append(Overlap(have.ranks(want[places]), places))
        if not len(found[-1].ranks):
            return None
    return found


def same_ids(held: Sequence[IdSet], wanted: Sequence[Selection]) -> bool:
    pairs = zip(held, wanted, strict=True)
    return all(isinstance(want, IdSet) and (have is want or have == want) for have, want in pairs)


def fit_tile(tile: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(min, tile, shape)) if tile else tuple(shape)


def tiles_of(block: Array, tile: Sequence[int]) -> Iterator[Array]:
    """Each tile of the rows in `block`, in stored order."""
    if not tile:
        return iter([block])
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(block.shape[1:], fit_tile(tile, block.shape[1:]), strict=True)
    ]
    return (block[(slice(None), *key)] for key in product(*cuts))


class RowRuns(NamedTuple):
    """Runs of cells that are neighbours both in a segment and in the result.

    In row `r` of a segment of `n` rows, a run starts at cell `before * n + width * r + within`. It
    goes to cell `place` of the result's row.
    """

    before: Ints
    width: Ints
    within: Ints
    length: Ints
    place: Ints


def row_runs(
    shape: Sequence[int], tile: Sequence[int], wanted: Sequence[Overlap], result: Sequence[int]
) -> RowRuns:
    """The runs that copy `wanted` from rows of `shape` into rows of shape `result`."""
    tile = fit_tile(tile, shape)
    # Trailing axes that are taken whole only make the runs longer.
    rank = len(shape)
    while rank > 1 and tile[rank - 1] == shape[rank - 1] == result[rank - 1]:
        ranks = wanted[rank - 1].ranks
        if not isinstance(ranks, IdSet) or len(ranks) != shape[rank - 1]:
            break
        rank -= 1
    zero = np.zeros(1, dtype=np.int64)
    before, width, within, place, length = zero, zero + 1, zero, zero, zero
    for axis in range(rank):
        if axis == rank - 1:
            cells, places, length = _runs_along(wanted[axis], tile[axis])
        else:
            cells, places = as_array(wanted[axis].ranks), as_array(wanted[axis].places)
        corner = cells // tile[axis] * tile[axis]
        side = np.minimum(tile[axis], shape[axis] - corner)
        before = (before[:, None] + width[:, None] * corner * prod(shape[axis + 1 :])).reshape(-1)
        within = (within[:, None] * side + (cells - corner)).reshape(-1)
        width = (width[:, None] * side).reshape(-1)
        place = (place[:, None] * result[axis] + places).reshape(-1)
    inner = prod(shape[rank:])
    length = np.tile(length, len(place) // len(length))
    return RowRuns(before, width * inner, within * inner, length * inner, place * inner)


def _runs_along(wanted: Overlap, tile: int) -> tuple[Ints, Ints, Ints]:
    """Each run's first rank, first place and length. No run crosses a tile's edge."""
    ranks, places = wanted
    if isinstance(ranks, IdSet) and isinstance(places, IdSet):
        if len(ranks.edges) == len(places.edges) == 2 and ranks.edges.item(1) <= tile:
            return ranks.starts, places.starts, ranks.stops - ranks.starts
        first = ranks.starts // tile + 1
        edges = expand_ranges(first, (ranks.stops - 1) // tile + 1 - first) * tile
        cuts = np.unique(np.concatenate([ranks.run_ranks, places.run_ranks, ranks.ranks(edges)]))
        return ranks.take(cuts[:-1]), places.take(cuts[:-1]), np.diff(cuts)
    ranks, places = as_array(ranks), as_array(places)
    breaks = (np.diff(ranks) != 1) | (np.diff(places) != 1) | (ranks[1:] % tile == 0)
    cuts = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
    return ranks[cuts[:-1]], places[cuts[:-1]], np.diff(cuts)
