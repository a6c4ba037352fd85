"""Which ids a write or a delete is for, rows that others append meanwhile included; and deletes."""

from collections.abc import Mapping

from tensorwell._db.commit.reading import Sequel
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.filtering import Evaluation
from tensorwell._db.query.selection import evaluation_on, select_ids
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import Delete
from tensorwell._db.state.snapshot import Axis
from tensorwell._layout.grid.ids import END, IdSet, Selection
from tensorwell._model.filters import Filter
from tensorwell._model.positions import Selector
from tensorwell.errors import SchemaError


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


def delete_rows(
    transaction: Transaction, workspace: str, dim: str, selector: Selector, *, unseen: bool
) -> list[int]:
    """Returns numbers of deleted rows, to add up.

    If they stay `unseen` until the commit, that can add rows that were appended meanwhile.
    """
    uid = transaction.dimension(workspace, dim).uid
    label = transaction.describe(uid)
    if transaction.snapshot.nodes[uid].fixed:
        raise SchemaError(
            f"Cannot delete from {label}, whose size is fixed; overwrite the rows instead."
        )
    if not isinstance(selector, Filter):
        transaction.origin.node(uid, label)
    reach, counts = Reach(transaction, uid, selector, label), []

    def remove(ids: IdSet) -> None:
        ids &= transaction.snapshot.ids(uid)
        # Of two transactions that delete one row, only one may count it as theirs.
        transaction.note_cells(uid, [ids])
        if len(ids):
            transaction.apply(Delete(uid, ids), f"delete {len(ids)} from {label}")
        counts.append(len(ids))

    def remove_more(appended: Mapping[str, IdSet]) -> bool:
        remove(reach.among(appended[uid]))
        return True

    if unseen and reach.dimension:
        reach.follow()
        transaction.follow(Sequel([uid], remove_more, writes=True))
    else:
        reach.close()
    remove(IdSet.of(reach.ids))
    return counts
