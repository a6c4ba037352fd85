"""Deleting rows of a dimension."""

from tensorwell._core.filters import Filter
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.query.positions import Selector
from tensorwell._db.query.selection import select_ids
from tensorwell._db.state.ops import Delete
from tensorwell._layout.grid.ids import IdSet
from tensorwell.errors import SchemaError


def delete_rows(transaction: Transaction, workspace: str, dim: str, selector: Selector) -> int:
    dimension = transaction.dimension(workspace, dim)
    label = transaction.describe(dimension.uid)
    if dimension.fixed:
        raise SchemaError(
            f"Cannot delete from {label}, whose size is fixed; overwrite the rows instead."
        )
    reading = transaction if isinstance(selector, Filter) else transaction.origin
    reading.node(dimension.uid, label)
    ids = IdSet.of(select_ids(reading, dimension.uid, {}, selector, label, to_read=False))
    ids &= dimension.ids
    # Of two transactions that delete one row, only one may count it as theirs.
    transaction.note_cells(dimension.uid, [ids])
    if len(ids):
        transaction.apply(Delete(dimension.uid, ids), f"delete {len(ids)} from {label}")
    return len(ids)
