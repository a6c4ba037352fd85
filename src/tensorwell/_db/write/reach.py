"""Which ids a write or a delete is for, rows that others append meanwhile included."""

from tensorwell._core.filters import Filter
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.filtering import Evaluation
from tensorwell._db.query.positions import Selector
from tensorwell._db.query.selection import evaluation_on, select_ids
from tensorwell._db.state.footprint import About
from tensorwell._db.state.snapshot import Axis
from tensorwell._layout.grid.ids import END, IdSet, Selection


class Reach:
    """What a selector means on one axis. A filter, `:` and `n:` are open: they reach new rows.

    Call `follow` or `close` next, or the transaction will overlook those rows.
    """

    def __init__(
        self, transaction: Transaction, axis: Axis, selector: Selector, label: str
    ) -> None:
        self._transaction, self._selector = transaction, selector
        self._origin = origin = transaction.origin
        self._evaluation: Evaluation | None = None
        self.ids: Selection
        self.dimension = ""
        """The dimension's uid, if the selector is open."""
        grows = isinstance(axis, str) and not transaction.snapshot.nodes[axis].fixed
        if isinstance(selector, Filter):
            self._evaluation = evaluation_on(transaction, axis, selector, label)
            self.ids = self._evaluation.ids()
            transaction.note_positions(axis, self.ids, numbering=False)
            if grows and self._evaluation.can_follow:
                self.dimension = str(axis)
            else:
                self._evaluation.note_matches_seen()
        elif grows and (start := _open_start(selector, origin.snapshot.ids(axis))) is not None:
            live, self.dimension = origin.snapshot.ids(axis), str(axis)
            self.ids = live.slice(start, len(live))
            origin.note_positions(axis, live, numbering=False)
            origin.note_positions(axis, live.slice(0, start), numbering=True)
        else:
            self.ids = select_ids(origin, axis, {}, selector, label, to_read=False)

    def close(self) -> None:
        """The step is for `ids` alone, as when it has a value for each."""
        if self.dimension and self._evaluation:
            self._evaluation.note_matches_seen()
        elif self.dimension:
            self._origin.note(About.LENGTH, self.dimension)
        self.dimension, self._evaluation = "", None

    def follow(self) -> None:
        """The step has a sequel, which will ask `among`."""
        if not self._evaluation:
            # The rows that came since an earlier try of the same call.
            since = IdSet.span(self._origin.snapshot.nodes[self.dimension].extent, END)
            self.ids = IdSet.union([IdSet.of(self.ids), self.among(since)])
        self._evaluation = None

    def among(self, appended: IdSet) -> IdSet:
        transaction = self._transaction
        if isinstance(self._selector, Filter):
            return IdSet.of(Evaluation(transaction, self._selector).ids(appended))
        ids: IdSet = transaction.node(self.dimension).ids & appended
        return ids


def _open_start(selector: Selector, live: IdSet) -> int | None:
    """The `n` of `n:`, if any row appended to `live` would be selected."""
    if not isinstance(selector, slice) or selector.stop is not None:
        return None
    start = 0 if selector.start is None else selector.start
    is_plain = hasattr(start, "__index__") and selector.step in (None, 1)
    return int(start) if is_plain and 0 <= start <= len(live) else None
