"""The transactional database."""

from tensorwell._db.handles.database import Commit, Database, open
from tensorwell._db.handles.tensor import Tensor
from tensorwell._db.handles.view import View
from tensorwell._db.handles.workspace import Workspace

__all__ = ["Commit", "Database", "Tensor", "View", "Workspace", "open"]
