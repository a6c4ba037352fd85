"""Read access to the contents of a workspace, and the view that `select` gives."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwell._core.dtypes import Ints
from tensorwell._core.filters import Filter
from tensorwell._core.source import Source
from tensorwell._db.commit.reading import Reading
from tensorwell._db.handles.handle import Handle
from tensorwell._db.handles.scope import Scope
from tensorwell._db.handles.tensor import Tensor
from tensorwell._db.query.groupby import GroupBy
from tensorwell._db.query.positions import as_ints
from tensorwell._db.query.source import Picker, workspace_source
from tensorwell._db.query.views import Cut
from tensorwell._db.state.footprint import About
from tensorwell._db.state.paths import split_path
from tensorwell._db.state.snapshot import TensorNode, WorkspaceNode
from tensorwell.errors import NotFoundError


class Container(Handle):
    def _nested(self, uid: str, path: str) -> Any:
        raise NotImplementedError

    def _handle(self, reading: Reading, node: Any) -> Any:
        path = reading.snapshot.path(node.uid)
        if isinstance(node, TensorNode):
            return Tensor(self._scope, node.uid, path, self._view)
        return self._nested(node.uid, path)

    def _children(self, cls: type) -> dict[str, Any]:
        def look(reading: Reading) -> dict[str, Any]:
            children = reading.children(reading.node(self._uid, self._label), cls)
            return {name: self._handle(reading, node) for name, node in children.items()}

        return self._scope.read(look)

    def __getitem__(self, path: str) -> Any:
        """The tensor or workspace at a path such as "train/image"."""
        return self._scope.read(lambda r: self._handle(r, r.find(self._uid, split_path(path))))

    def __contains__(self, path: object) -> bool:
        try:
            return isinstance(path, str) and self[path] is not None
        except NotFoundError:
            return False

    def __iter__(self) -> Iterator[str]:
        """The names of the tensors and workspaces."""
        return iter(self._children(object))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._children(TensorNode)

    @property
    def workspaces(self) -> dict[str, Any]:
        return self._children(WorkspaceNode)

    @property
    def dimensions(self) -> dict[str, int]:
        """The length of each of this workspace's own dimensions."""

        def look(reading: Reading) -> dict[str, int]:
            cut = self._cut(reading)
            reading.note(About.NAMES, self._uid)
            return {
                name: cut.length(uid) for name, uid in reading.node(self._uid).dimensions.items()
            }

        return self._scope.read(look)

    @property
    def version(self) -> int:
        """The version that reads come from; in a transaction, the one that it began at."""
        return self._scope.read(lambda reading: reading.snapshot.version)

    def select(self, /, *filters: Filter, **selector_by_dimension: Any) -> "View":
        """A read-only view, pinned to the current version.

        A selector is anything that indexes one axis; a list keeps its order and its repeats.
        """

        def look(reading: Reading) -> View:
            cut = self._cut(reading).select(filters, selector_by_dimension)
            scope = Scope(self._scope.connection, cut.reading)
            return View(scope, self._uid, reading.snapshot.path(self._uid), cut)

        return self._scope.read(look)

    def groupby(self, by: str) -> GroupBy:
        """Group a dimension by the values of the rank-1 tensor `by`; then call `agg`."""
        return self._scope.read(lambda reading: GroupBy(self._cut(reading), by))

    def __tensorwell_source__(
        self, *, along: str | None = None, fields: Picker | None = None
    ) -> Source:
        return self._scope.read(lambda reading: workspace_source(self._cut(reading), along, fields))


class View(Container):
    """Part of a workspace at one version. Its tensors are read-only."""

    def _nested(self, uid: str, path: str) -> "View":
        cut = self._scope.read(self._cut)
        return View(self._scope, uid, path, Cut(cut.reading, uid, cut.origin, cut.picks, cut.steps))

    def positions(self, dim: str) -> Ints:
        """Where the view's rows lie in the dimension, at the view's version. Read-only."""

        def look(reading: Reading) -> Ints:
            uid = reading.dimension(self._uid, dim).uid
            pick = self._cut(reading).picks.get(uid)
            positions = np.arange(reading.length(uid)) if pick is None else as_ints(pick).view()
            positions.flags.writeable = False
            return positions

        return self._scope.read(look)
