"""The positions that an append gave its rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Array
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.state.footprint import About
from tensorwell._db.state.snapshot import Snapshot
from tensorwell.errors import StateError


def positions_of_ids(snapshot: Snapshot, dimension: str, ids: range) -> range:
    """Ids that were appended together stay neighbours, whatever is deleted."""
    if dimension not in snapshot.nodes:
        return range(0)
    live = snapshot.ids(dimension)
    return range(live.rank(ids.start), live.rank(ids.stop))


class Appended(Sequence[int]):
    """Like a range, and final once the transaction commits.

    Looking at a position before then reads the dimension's length, so that another process's append
    becomes a conflict.
    """

    step = 1

    def __init__(self, transaction: Transaction, dimension: str, ids: range) -> None:
        self._transaction = transaction
        self._dimension = dimension
        self._ids = ids
        self._mark = transaction.mark()

    def _resolve(self) -> range:
        transaction, uid, ids = self._transaction, self._dimension, self._ids
        if not transaction.holds(self._mark):
            raise StateError("These rows have no positions: an error undid their block.")
        if transaction.is_open:
            transaction.note(About.LENGTH, uid)
            return positions_of_ids(transaction.snapshot, uid, ids)
        if transaction.outcome is None:
            raise StateError("These rows have no positions: their transaction did not commit.")
        before, landing = transaction.base.nodes.get(uid), transaction.landing.nodes.get(uid)
        if before is not None and ids.start >= before.extent:
            shift = landing.extent - before.extent  # type: ignore[union-attr]
            ids = range(ids.start + shift, ids.stop + shift)
        return positions_of_ids(transaction.outcome, uid, ids)

    @property
    def start(self) -> int:
        return self._resolve().start

    @property
    def stop(self) -> int:
        return self._resolve().stop

    def __len__(self) -> int:
        if self._transaction.is_open and self._transaction.holds(self._mark):
            return len(positions_of_ids(self._transaction.snapshot, self._dimension, self._ids))
        return len(self._resolve())

    def __getitem__(self, index: Any) -> Any:
        return self._resolve()[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._resolve())

    def __eq__(self, other: object) -> bool:
        return self._resolve() == (other._resolve() if isinstance(other, Appended) else other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.arange(self.start, self.stop, dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return range, (self.start, self.stop)

    def __repr__(self) -> str:
        if self._transaction.outcome is None or not self._transaction.holds(self._mark):
            return f"<{len(self._ids)} rows, not committed>"
        return repr(self._resolve())
