"""What tensors, workspaces and views share."""

from tensorwell._db.commit.reading import Reading
from tensorwell._db.handles.attrs import Attrs
from tensorwell._db.handles.display import Summary
from tensorwell._db.handles.scope import Scope
from tensorwell._db.query.views import Cut
from tensorwell._db.state.snapshot import WorkspaceNode
from tensorwell.errors import TensorwellError


class Handle:
    """Names one object, and follows it when it moves."""

    def __init__(self, scope: Scope, uid: str, path: str, cut: Cut | None = None) -> None:
        self._scope = scope
        self._uid = uid
        self._label = f"{type(self).__name__} {path!r}"
        self._view = cut

    def _cut(self, reading: Reading) -> Cut:
        """The view that the handle belongs to, or else all of its workspace."""
        node = reading.node(self._uid, self._label)
        workspace = node.uid if isinstance(node, WorkspaceNode) else node.parent
        return self._view or Cut.whole(reading, workspace)

    @property
    def path(self) -> str:
        """The path from the root of the database, such as `"train/image"`; `""` for the root."""
        return self._scope.read(lambda r: r.snapshot.path(r.node(self._uid, self._label).uid))

    @property
    def name(self) -> str:
        """The last part of `path`."""
        return self.path.rpartition("/")[2]

    @property
    def attrs(self) -> Attrs:
        """Small named values, as a mutable mapping that is versioned with the data.

        A value is `None`, a bool, int, float, str or bytes, a NumPy array or scalar, or a list or
        dict of those; a tuple comes back as a list. A read gives a copy, so assign a changed list
        again. Each method, such as `update`, `setdefault` or `pop`, is one commit. One object's
        attributes may take 16 MiB.
        """
        return Attrs(self._scope, self._uid)

    def _summary(self) -> Summary:
        return self._scope.read(lambda r: Summary(type(self).__name__, self._cut(r), self._uid))

    def __repr__(self) -> str:
        try:
            return self._summary().text()
        except TensorwellError as error:
            return f"<{self._label}: {type(error).__name__}>"

    def _repr_html_(self) -> str:
        return self._summary().html()
