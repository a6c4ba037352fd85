"""Operations on the rows of a dimension and the cells of a tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tensorwell._db.state.footprint import About, Fact, Footprint
from tensorwell._db.state.ops.base import Op
from tensorwell._db.state.snapshot import KEY_RECORD, Snapshot
from tensorwell._layout.grid.ids import IdSet
from tensorwell._layout.grid.layers import Layer
from tensorwell._layout.grid.segments import Stream


@dataclass(frozen=True)
class Append(Op):
    """`layers` is by tensor and column. Their ids on `dimension` count from the first new one."""

    dimension: str
    count: int
    layers: Mapping[str, Mapping[str, Layer]]

    def apply(self, snapshot: Snapshot) -> Snapshot:
        dimension = snapshot.nodes[self.dimension]
        first = dimension.extent
        changed = [replace(dimension, extent=first + self.count)]
        for uid, layers in self.layers.items():
            tensor = snapshot.nodes[uid]
            axis, columns = tensor.stored_axes.index(self.dimension), {}
            for name, layer in layers.items():
                column, axes = tensor.columns[name], layer.axes
                if axis:
                    axes = (*axes[:axis], axes[axis].shifted(first), *axes[axis + 1 :])
                    columns[name] = column.with_band(Layer(axes, layer.segments))
                else:
                    columns[name] = column.with_rows(axes[1:], layer.records, first)
            changed.append(tensor.with_columns(columns))
        return snapshot.with_nodes(*changed)

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.LENGTH, self.dimension)])

    def streams(self) -> Iterator[Stream]:
        for layers in self.layers.values():
            for layer in layers.values():
                yield from layer.streams()


@dataclass(frozen=True)
class Key(Op):
    """Notes that the last `count` ids were appended under a key."""

    dimension: str
    digest: str
    count: int

    def apply(self, snapshot: Snapshot) -> Snapshot:
        dimension = snapshot.nodes[self.dimension]
        first = dimension.extent - self.count
        record = KEY_RECORD.pack(bytes.fromhex(self.digest), first, self.count)
        return snapshot.with_nodes(replace(dimension, keys=dimension.keys.plus(record)))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.KEY, self.dimension, self.digest)])


@dataclass(frozen=True)
class Delete(Op):
    dimension: str
    ids: IdSet

    def apply(self, snapshot: Snapshot) -> Snapshot:
        dimension = snapshot.nodes[self.dimension]
        return snapshot.with_nodes(replace(dimension, live=dimension.live - self.ids))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        facts: list[Fact] = [(About.LENGTH, self.dimension)]
        footprint = Footprint(facts).with_cells(self.dimension, [self.ids])
        for uid in snapshot.nodes[self.dimension].tensors:
            axes = snapshot.nodes[uid].stored_axes
            for deleted in (index for index, axis in enumerate(axes) if axis == self.dimension):
                before = [snapshot.open_ids(axis) for axis in axes[:deleted]]
                footprint.with_cells(uid, [*before, self.ids])
        return footprint


@dataclass(frozen=True)
class Patch(Op):
    """A write; or, with `as_of`, older patches merged into one, which changes no value."""

    tensor: str
    column: str
    layer: Layer
    replaces: tuple[str, ...] = ()
    as_of: int | None = None

    def apply(self, snapshot: Snapshot) -> Snapshot:
        tensor = snapshot.nodes[self.tensor]
        column = tensor.columns[self.column].with_patch(self.layer, self.replaces, self.as_of)
        return snapshot.with_nodes(tensor.with_columns({self.column: column}))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        if self.as_of is not None:
            return Footprint()
        return Footprint().with_cells(self.tensor, self.layer.axes)

    def streams(self) -> Iterator[Stream]:
        return iter(self.layer.streams())


@dataclass(frozen=True)
class Rewrite(Op):
    """A compacted column. See `Column.rewritten`."""

    tensor: str
    column: str
    band: Layer
    lengths: tuple[int, ...]
    as_of: int

    def apply(self, snapshot: Snapshot) -> Snapshot:
        tensor = snapshot.nodes[self.tensor]
        column = tensor.columns[self.column].rewritten(self.band, self.lengths, self.as_of)
        return snapshot.with_nodes(tensor.with_columns({self.column: column}))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.LAYOUT, self.tensor)])

    def streams(self) -> Iterator[Stream]:
        return iter(self.band.streams())


@dataclass(frozen=True)
class Index(Op):
    tensor: str

    def apply(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.with_nodes(replace(snapshot.nodes[self.tensor], indexed=True))

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint()
