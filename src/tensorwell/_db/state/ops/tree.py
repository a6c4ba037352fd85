"""Operations on the tree of workspaces, dimensions and tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorwell._db.state.footprint import About, Fact, Footprint
from tensorwell._db.state.ops.base import Op
from tensorwell._db.state.overlay import with_entries
from tensorwell._db.state.snapshot import Dimension, Node, Snapshot, TensorNode
from tensorwell._layout.grid.ids import IdSet
from tensorwell._layout.grid.segments import Stream


def _listing(node: Node) -> str:
    return "dimensions" if isinstance(node, Dimension) else "children"


def _link(snapshot: Snapshot, node: Node) -> Snapshot:
    parent, listing = snapshot.nodes[node.parent], _listing(node)
    names = with_entries(getattr(parent, listing), {node.name: node.uid})
    return snapshot.with_nodes(node, replace(parent, **{listing: names}))


def _unlink(snapshot: Snapshot, node: Node) -> Snapshot:
    parent, listing = snapshot.nodes[node.parent], _listing(node)
    names = {name: uid for name, uid in getattr(parent, listing).items() if uid != node.uid}
    return snapshot.with_nodes(replace(parent, **{listing: names}))


def _naming(node: Node) -> list[Fact]:
    facts: list[Fact] = [(About.NAME, node.parent, node.name), (About.NAMES, node.parent)]
    if isinstance(node, TensorNode):
        facts += [(About.TENSORS, dimension) for dimension in node.dimensions]
    return facts


def _extents(snapshot: Snapshot) -> dict[str, int]:
    found = {uid: n.extent for uid, n in snapshot.nodes.items() if isinstance(n, Dimension)}
    return {**snapshot.retired, **found}


def _with_only(snapshot: Snapshot, nodes: Mapping[str, Any]) -> Snapshot:
    retired = {uid: extent for uid, extent in _extents(snapshot).items() if uid not in nodes}
    return replace(snapshot, nodes=nodes, retired=retired)


@dataclass(frozen=True)
class Create(Op):
    node: Node

    def apply(self, snapshot: Snapshot) -> Snapshot:
        node = self.node
        used = map(
            snapshot.nodes.__getitem__, node.dimensions if isinstance(node, TensorNode) else ()
        )
        grown = [replace(dim, tensors=(*dim.tensors, node.uid)) for dim in used]
        return _link(snapshot, node).with_nodes(*grown)

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([*_naming(self.node), (About.CREATED,)])

    def streams(self) -> Iterator[Stream]:
        return self.node.streams() if isinstance(self.node, TensorNode) else iter(())


@dataclass(frozen=True)
class Drop(Op):
    uid: str

    def apply(self, snapshot: Snapshot) -> Snapshot:
        gone = {node.uid for node in snapshot.subtree(self.uid)}
        snapshot = _unlink(snapshot, snapshot.nodes[self.uid])
        nodes = {uid: node for uid, node in snapshot.nodes.items() if uid not in gone}
        for uid, node in nodes.items():
            if isinstance(node, Dimension) and not gone.isdisjoint(node.tensors):
                nodes[uid] = replace(node, tensors=tuple(t for t in node.tensors if t not in gone))
        return _with_only(snapshot, nodes)

    def footprint(self, snapshot: Snapshot) -> Footprint:
        gone = snapshot.subtree(self.uid)
        return Footprint(fact for node in gone for fact in [(About.NODE, node.uid), *_naming(node)])


@dataclass(frozen=True)
class Move(Op):
    uid: str
    parent: str
    name: str

    def _moved(self, snapshot: Snapshot) -> Node:
        node: Node = replace(snapshot.nodes[self.uid], parent=self.parent, name=self.name)
        return node

    def apply(self, snapshot: Snapshot) -> Snapshot:
        return _link(_unlink(snapshot, snapshot.nodes[self.uid]), self._moved(snapshot))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        nodes = [*snapshot.subtree(self.uid), self._moved(snapshot)]
        return Footprint([(About.MOVED,), *(fact for node in nodes for fact in _naming(node))])


@dataclass(frozen=True)
class SetAttr(Op):
    """A `value` of None removes the attribute."""

    uid: str
    name: str
    value: str | None

    def apply(self, snapshot: Snapshot) -> Snapshot:
        node = snapshot.nodes[self.uid]
        attrs = {**node.attrs, self.name: self.value}
        if self.value is None:
            del attrs[self.name]
        return snapshot.with_nodes(replace(node, attrs=attrs))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.ATTR, self.uid, self.name), (About.ATTRS, self.uid)])


@dataclass(frozen=True)
class Restore(Op):
    """Brings back the nodes of an earlier version. Ids given out since then count as deleted."""

    nodes: Mapping[str, Any]

    def apply(self, snapshot: Snapshot) -> Snapshot:
        nodes = dict(self.nodes)
        for uid, extent in _extents(snapshot).items():
            if old := nodes.get(uid):
                live = old.live - IdSet.span(old.extent, extent)
                nodes[uid] = replace(old, extent=extent, live=live)
        return _with_only(snapshot, nodes)

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.EVERYTHING,)])

    def streams(self) -> Iterator[Stream]:
        for node in self.nodes.values():
            yield from Create(node).streams()
