"""The node behind take, sort, filter and split: the parent's rows, renumbered."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from tensorwell._core.filters import Filter
from tensorwell._core.support.lazy import cached_property
from tensorwell._core.values.digest import digest
from tensorwell._core.values.dtypes import Array, Ints
from tensorwell._core.values.rowset import RowSet
from tensorwell._dataset.node import Node, Request, blocks_through
from tensorwell._dataset.structure import Flat, Key


class Rule(Protocol):
    """Chooses rows, and can do so again at another version."""

    def choose(self, parent: Node) -> RowSet | Ints | range: ...

    def describe(self) -> str: ...


class Reindex(Node):
    def __init__(self, parent: Node, rule: Rule, rows: RowSet | Ints | range | None = None) -> None:
        self._rows = rule.choose(parent) if rows is None else rows
        super().__init__([parent], len(self._rows), parent.schema)
        self._parent, self.rule = parent, rule

    def _in_parent(self, rows: Ints) -> Ints:
        if isinstance(self._rows, range):
            return rows * self._rows.step + self._rows.start
        return self._rows.take(rows)

    def read(self, request: Request, keys: Sequence[Key]) -> Flat:
        return self._parent.read(request.at(self._in_parent(request.rows)), keys)

    def read_runs(self, request: Request, length: int, keys: Sequence[Key]) -> Flat:
        if isinstance(self._rows, range) and self._rows.step == 1:
            return self._parent.read_runs(request.at(self._in_parent(request.rows)), length, keys)
        return super().read_runs(request, length, keys)

    def read_into(self, request: Request, outs: Flat, places: Ints) -> None:
        self._parent.read_into(request.at(self._in_parent(request.rows)), outs, places)

    def chunks(self, request: Request, keys: Sequence[Key], size: int) -> Iterator[Flat]:
        return self._parent.chunks(request.at(self._in_parent(request.rows)), keys, size)

    def over(self, *parents: Node) -> Node:
        return Reindex(parents[0], self.rule)

    def positions(self, rows: Ints) -> Ints:
        return self._parent.positions(self._in_parent(rows))

    def row_ids(self, rows: Ints) -> Ints:
        return self._parent.row_ids(self._in_parent(rows))

    def drawn_from(self, rows: Ints, *, whole_runs: bool) -> Iterable[tuple[Node, Ints]]:
        return [(self._parent, self._in_parent(rows))]

    def read_ahead(self, rows: Ints, keys: Sequence[Key]) -> None:
        self._parent.read_ahead(self._in_parent(rows), keys)

    def matching(self, condition: Filter) -> Array:
        return self._parent.matching(condition)[self._in_parent(np.arange(self.length))]

    def blocks(self) -> int | Ints | None:
        rows = self._rows
        if isinstance(rows, range):
            blocks = self._parent.blocks()
            if blocks is None or isinstance(blocks, int):
                return blocks and max(1, blocks // abs(rows.step))
            # Going backwards, a block is entered by its last row.
            edges = -((rows.start + (rows.step < 0) - blocks) // rows.step)
            return np.unique(np.append(edges.clip(0, self.length), [0, self.length]))
        listed = rows.positions() if isinstance(rows, RowSet) else rows
        return None if (listed[1:] < listed[:-1]).any() else blocks_through(self._parent, listed)

    def describe(self) -> str:
        return self.rule.describe()

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        rows = self._rows
        if isinstance(rows, range):
            return f"{len(rows)} from {rows.start} by {rows.step}"
        return digest(rows.positions() if isinstance(rows, RowSet) else rows)
