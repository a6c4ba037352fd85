"""Sets of ids, kept as runs so that their cost does not depend on their size."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tensorwell._kernel import locate
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.locks import cached_property
from tensorwell._util.ranges import expand_ranges, offsets_of

END = 2**62
"""Above every id. A set that runs to here also holds the ids that are yet to be given out."""


class IdSet:
    """Immutable. `edges` alternates starts and stops, strictly ascending.

    An id's rank is the number of smaller ids in the set.
    """

    def __init__(self, edges: Ints) -> None:
        self.edges = edges

    @classmethod
    def span(cls, start: int, stop: int) -> "IdSet":
        return cls(np.array([start, stop] if start < stop else [], dtype=np.int64))

    @classmethod
    def of_runs(cls, starts: Ints, stops: Ints) -> "IdSet":
        """From runs that are not empty, sorted by start. They may touch or overlap."""
        if not len(starts):
            return EMPTY
        reach = np.maximum.accumulate(stops)
        gaps = np.flatnonzero(starts[1:] > reach[:-1])
        edges = np.empty(2 * len(gaps) + 2, dtype=np.int64)
        edges[0], edges[-1] = starts[0], reach[-1]
        edges[1:-1:2], edges[2::2] = reach[gaps], starts[gaps + 1]
        return cls(edges)

    @classmethod
    def of(cls, ids: "Selection") -> "IdSet":
        if isinstance(ids, IdSet):
            return ids
        ordered = np.sort(ids)
        return cls.of_runs(ordered, ordered + 1)

    @classmethod
    def union(cls, sets: Sequence["IdSet"]) -> "IdSet":
        if len(sets) <= 1:
            return sets[0] if sets else EMPTY
        edges = np.concatenate([ids.edges for ids in sets])
        order = edges[::2].argsort(kind="stable")
        return cls.of_runs(edges[::2][order], edges[1::2][order])

    @classmethod
    def odd(cls, sets: Sequence["IdSet"]) -> "IdSet":
        """The ids that an odd number of the sets hold."""
        edges, counts = np.unique(np.concatenate([ids.edges for ids in sets]), return_counts=True)
        return cls(edges[counts % 2 == 1])

    @classmethod
    def from_edges(cls, stored: Sequence[int] | Ints) -> "IdSet":
        """As the constructor, for edges that come from a file."""
        edges = np.array(stored, dtype=np.int64)
        if (
            edges.ndim != 1
            or len(edges) % 2
            or (np.diff(edges, prepend=-1, append=END + 1) < 1).any()
        ):
            raise ValueError("the edges of a set of ids do not ascend")
        return cls(edges)

    @classmethod
    def from_text(cls, text: str) -> "IdSet":
        ids = cls.from_edges(np.frombuffer(zlib.decompress(b64decode(text)), np.int64).cumsum())
        ids.__dict__["text"] = text
        return ids

    @cached_property
    def text(self) -> str:
        return b64encode(zlib.compress(np.diff(self.edges, prepend=0).tobytes(), 1)).decode()

    @property
    def starts(self) -> Ints:
        return self.edges[::2]

    @property
    def stops(self) -> Ints:
        return self.edges[1::2]

    @cached_property
    def run_ranks(self) -> Ints:
        """The rank of each run's first id, and then the size of the set."""
        return offsets_of(self.stops - self.starts)

    @cached_property
    def _shifts(self) -> Ints:
        return self.starts - self.run_ranks[:-1]

    def __len__(self) -> int:
        if len(self.edges) == 2:
            return self.edges.item(1) - self.edges.item(0)
        return self.run_ranks.item(-1)

    @cached_property
    def _key(self) -> bytes:
        return self.edges.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdSet) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"IdSet({self.edges.reshape(-1, 2).tolist()})"

    def __and__(self, other: "IdSet") -> "IdSet":
        if len(self.edges) == 2:
            return other.between(*self.edges.tolist())
        if len(other.edges) == 2:
            return self.between(*other.edges.tolist())
        first = other.stops.searchsorted(self.starts, side="right")
        counts = other.starts.searchsorted(self.stops) - first
        theirs = expand_ranges(first, counts)
        starts = np.maximum(self.starts.repeat(counts), other.starts[theirs])
        stops = np.minimum(self.stops.repeat(counts), other.stops[theirs])
        return IdSet(np.stack([starts, stops], axis=1).reshape(-1))

    def __sub__(self, other: "IdSet") -> "IdSet":
        return self & IdSet(np.concatenate([[-1], other.edges, [END + 1]]))

    def between(self, start: int, stop: int) -> "IdSet":
        """The ids from `start` up to `stop`."""
        if not len(self.edges) or (start <= self.edges[0] and self.edges[-1] <= stop):
            return self
        if start >= stop:
            return EMPTY
        first = int(self.edges.searchsorted(start, side="right")) // 2 * 2
        edges = self.edges[first : (int(self.edges.searchsorted(stop)) + 1) // 2 * 2].copy()
        if len(edges):
            edges[0], edges[-1] = max(edges[0], start), min(edges[-1], stop)
        return IdSet(edges)

    def shifted(self, by: int) -> "IdSet":
        return IdSet(self.edges + by)

    def to_array(self) -> Ints:
        if len(self.edges) == 2:
            return np.arange(*self.edges.tolist(), dtype=np.int64)
        return expand_ranges(self.starts, self.stops - self.starts)

    def holds(self, ids: Ints) -> Array:
        return np.asarray(self.edges.searchsorted(ids, side="right") & 1, dtype=bool)

    def spans(self, ascending: Ints) -> bool:
        """Whether the set is one run that holds all of the ids."""
        if len(self.edges) != 2 or not len(ascending):
            return False
        return self.edges.item(0) <= ascending.item(0) and ascending.item(-1) < self.edges.item(1)

    def ranks(self, ids: Ints) -> Ints:
        """How many members lie below each id."""
        if not len(self.edges):
            return np.zeros_like(ids)
        run = np.maximum(self.starts.searchsorted(ids, side="right") - 1, 0)
        return np.maximum(np.minimum(ids, self.stops[run]) - self._shifts[run], 0)

    def rank(self, below: int) -> int:
        if len(self.edges) == 2:
            return max(min(below, self.edges.item(1)) - self.edges.item(0), 0)
        return self.ranks(np.array([below])).item()

    def take(self, ranks: Ints) -> Ints:
        """The members of those ranks. May return `ranks` itself."""
        if len(self.edges) <= 2:
            return ranks + self.edges[0] if len(ranks) and self.edges[0] else ranks
        ids, unused = np.empty((2, len(ranks)), dtype=np.int64)
        starts = self.run_ranks[:-1]
        locate(starts, self._shifts, starts, np.ascontiguousarray(ranks), ids, unused)
        return ids

    def slice(self, start: int, stop: int) -> "IdSet":
        """The members whose ranks lie from `start` up to `stop`."""
        stop = min(stop, len(self))
        if start >= stop:
            return EMPTY
        if len(self.edges) == 2:
            return IdSet.span(self.edges.item(0) + start, self.edges.item(0) + stop)
        first, last = self.take(np.array([start, stop - 1])).tolist()
        return self.between(first, last + 1)

    def rank_runs(self, subset: "IdSet") -> "IdSet":
        """The ranks of `subset`, all of whose ids are members."""
        return IdSet.of_runs(self.ranks(subset.starts), self.ranks(subset.stops))


EMPTY = IdSet.span(0, 0)
EVERY = IdSet.span(0, END)

Selection: TypeAlias = IdSet | Ints
"""The ids wanted along one axis: a set, in ascending order, or an array in any order."""


def as_array(ids: Selection) -> Ints:
    return ids.to_array() if isinstance(ids, IdSet) else ids


def pieces(ids: Selection, size: int) -> Iterator[tuple[int, Selection]]:
    """`ids` in pieces of at most `size`, each with its place in the whole."""
    if len(ids) <= size:
        yield 0, ids
        return
    for start in range(0, len(ids), size):
        stop = start + size
        yield start, ids.slice(start, stop) if isinstance(ids, IdSet) else ids[start:stop]


def same_selection(first: Selection, second: Selection) -> bool:
    if isinstance(first, IdSet) or isinstance(second, IdSet):
        return isinstance(first, IdSet) and first == second
    return np.array_equal(first, second)
