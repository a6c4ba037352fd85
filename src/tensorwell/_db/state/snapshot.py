"""The whole state of a database at one version. Nothing here ever changes."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorwell._core.kinds import Kind, TensorSpec, kind_of
from tensorwell._core.support.lazy import cached_property
from tensorwell._db.state.overlay import with_entries
from tensorwell._layout.grid.ids import EVERY, IdSet
from tensorwell._layout.grid.layers import Column
from tensorwell._layout.grid.paged import Paged
from tensorwell._layout.grid.segments import Stream

ROOT = "root"
KEY_RECORD = struct.Struct("<16sqq")
"""An append key's digest, and the first id and the number of the rows that it added."""

Axis: TypeAlias = str | int | None
"""A dimension's uid, a fixed length, or None for a ragged axis."""


@dataclass(frozen=True, eq=False)
class Node:
    """`uid` stays with an object when it moves, and is never used for another."""

    uid: str
    parent: str
    name: str


@dataclass(frozen=True, eq=False)
class WorkspaceNode(Node):
    children: Mapping[str, str] = field(default_factory=dict)
    dimensions: Mapping[str, str] = field(default_factory=dict)
    attrs: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Dimension(Node):
    """Ids below `extent` have been given out. `live` is every id that is not deleted."""

    fixed: bool = False
    extent: int = 0
    live: IdSet = EVERY
    tensors: tuple[str, ...] = ()
    keys: Paged = field(default_factory=lambda: Paged(KEY_RECORD.size))

    @cached_property
    def ids(self) -> IdSet:
        """The id at each position."""
        return self.live.between(0, self.extent)


@dataclass(frozen=True, eq=False)
class TensorNode(Node):
    spec: TensorSpec
    axes: tuple[Axis, ...]
    columns: Mapping[str, Column]
    attrs: Mapping[str, str] = field(default_factory=dict)
    indexed: bool = False

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.spec)

    @cached_property
    def readers(self) -> dict[str, Any]:
        """A place for the columns' readers, which serve for as long as this node does."""
        return {}

    @cached_property
    def stored_order(self) -> tuple[int, ...]:
        """The axes that cells lie on, as they are stored."""
        major, rank = self.spec.major, 1 if self.spec.inner else len(self.axes)
        return (major, *(axis for axis in range(rank) if axis != major)) if rank else ()

    @cached_property
    def stored_axes(self) -> tuple[Axis, ...]:
        """A scalar is stored as one row."""
        return tuple(self.axes[axis] for axis in self.stored_order) or (1,)

    @property
    def dimensions(self) -> set[str]:
        return {axis for axis in self.axes if isinstance(axis, str)}

    def with_columns(self, changed: Mapping[str, Column]) -> "TensorNode":
        columns = {**self.columns, **changed}
        node = TensorNode(
            self.uid,
            self.parent,
            self.name,
            self.spec,
            self.axes,
            columns,
            self.attrs,
            self.indexed,
        )
        node.__dict__.update(
            kind=self.kind, stored_order=self.stored_order, stored_axes=self.stored_axes
        )
        return node

    def streams(self) -> Iterator[Stream]:
        for column in self.columns.values():
            for layer in column.layers:
                yield from layer.streams()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Versions below `horizon` have expired, except the `spared`. `time` is in microseconds.

    `retired` keeps the extents of dropped dimensions, so that a restore reuses none of their ids.
    """

    version: int = 0
    time: int = 0
    nodes: Mapping[str, Any] = field(default_factory=lambda: {ROOT: WorkspaceNode(ROOT, "", "")})
    tags: Mapping[str, int] = field(default_factory=dict)
    horizon: int = 0
    spared: tuple[int, ...] = ()
    retired: Mapping[str, int] = field(default_factory=dict)

    def with_nodes(self, *nodes: Node) -> "Snapshot":
        return replace(self, nodes=with_entries(self.nodes, {node.uid: node for node in nodes}))

    def has_expired(self, version: int) -> bool:
        return version < self.horizon and version not in self.spared

    def lineage(self, uid: str) -> list[Any]:
        """The node, its workspace, and so on up to the root."""
        nodes = [self.nodes[uid]]
        while nodes[-1].uid != ROOT and len(nodes) <= len(self.nodes):
            nodes.append(self.nodes[nodes[-1].parent])
        return nodes

    def path(self, uid: str, start: str = ROOT) -> str:
        """The path from the workspace `start`, or from the root if the node is not under it."""
        names = []
        for node in self.lineage(uid)[:-1]:
            if node.uid == start:
                break
            names.append(node.name)
        return "/".join(reversed(names))

    def subtree(self, uid: str) -> Iterator[Any]:
        node = self.nodes[uid]
        yield node
        if isinstance(node, WorkspaceNode):
            for child in (*node.dimensions.values(), *node.children.values()):
                yield from self.subtree(child)

    def tensors(self) -> list[TensorNode]:
        return [node for node in self.nodes.values() if isinstance(node, TensorNode)]

    def tables(self) -> Iterator[Paged]:
        for node in self.nodes.values():
            if isinstance(node, Dimension):
                yield node.keys
            elif isinstance(node, TensorNode):
                for column in node.columns.values():
                    yield from (layer.segments for layer in column.layers)

    def ids(self, axis: Axis) -> IdSet:
        """The id at each position of an axis."""
        ids: IdSet = self.nodes[axis].ids if isinstance(axis, str) else IdSet.span(0, axis or 0)
        return ids

    def open_ids(self, axis: Axis) -> IdSet:
        """The same, and the ids to come."""
        ids: IdSet = self.nodes[axis].live if isinstance(axis, str) else EVERY
        return ids
