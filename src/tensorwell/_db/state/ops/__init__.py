"""The changes that a commit can make.

Replaying the log, re-basing a transaction and reading one's own writes all call `apply`. An
operation is applied to whatever commits came before it, so it must hold for any snapshot that
leaves its transaction's reads as they were.
"""

from tensorwell._db.state.ops.base import Op
from tensorwell._db.state.ops.cells import Append, Delete, Index, Key, Patch, Rewrite
from tensorwell._db.state.ops.tree import Create, Drop, Move, Restore, SetAttr
from tensorwell._db.state.ops.versions import Expire, Tag, Untag

__all__ = [
    "Append",
    "Create",
    "Delete",
    "Drop",
    "Expire",
    "Index",
    "Key",
    "Move",
    "Op",
    "Patch",
    "Restore",
    "Rewrite",
    "SetAttr",
    "Tag",
    "Untag",
]
