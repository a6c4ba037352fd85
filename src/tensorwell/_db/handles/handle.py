"""What tensors, workspaces and views share."""

from tensorwell._db.commit.reading import Reading
from tensorwell._db.handles.attrs import Attrs
from tensorwell._db.handles.display import Summary
from tensorwell._db.handles.scope import Scope
from tensorwell._db.query.views import Cut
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
        return self._view or Cut.whole(
            reading, node.uid if hasattr(node, "children") else node.parent
        )

    @property
    def path(self) -> str:
        """The path from the root of the database."""
        return self._scope.read(lambda r: r.snapshot.path(r.node(self._uid, self._label).uid))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def attrs(self) -> Attrs:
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
