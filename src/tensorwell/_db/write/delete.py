"""Deleting rows of a dimension."""

from collections.abc import Mapping

from tensorwell._core.filters import Filter
from tensorwell._db.commit.reading import Sequel
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.positions import Selector
from tensorwell._db.state.ops import Delete
from tensorwell._db.write.reach import Reach
from tensorwell._layout.grid.ids import IdSet
from tensorwell.errors import SchemaError


def delete_rows(
    transaction: Transaction, workspace: str, dim: str, selector: Selector, *, alone: bool
) -> list[int]:
    """Returns numbers of deleted rows, to add up. If the delete is `alone` in its transaction,
    nobody sees them before the commit, which can then add rows that were appended meanwhile."""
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

    if alone and reach.dimension:
        reach.follow()
        transaction.follow(Sequel([uid], remove_more, writes=True))
    else:
        reach.close()
    remove(IdSet.of(reach.ids))
    return counts
