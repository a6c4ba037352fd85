"""Which dimension holds a dataset's rows, and which tensors lie along it."""

from collections.abc import Callable
from typing import NamedTuple

from tensorwell._db.commit.reading import Reading
from tensorwell._db.query.views import Cut
from tensorwell._db.state.snapshot import Axis, TensorNode
from tensorwell._layout.grid.ids import Selection
from tensorwell.errors import SchemaError

Picker = Callable[[list[str]], list[str]]


class FieldPlan(NamedTuple):
    """How to read a tensor by rows: the axis that holds them, and the ids wanted on each axis."""

    tensor: TensorNode
    along: int
    ids: list[Selection]
    narrows_rows: bool


def grid_axes(tensor: TensorNode) -> tuple[Axis, ...]:
    return tensor.axes[: len(tensor.stored_order)]


def row_axis(tensor: TensorNode, rows: Axis) -> int | None:
    """Which of the tensor's axes holds the rows. One without a name must be the first."""
    grid = grid_axes(tensor) if isinstance(rows, str) else grid_axes(tensor)[:1]
    return grid.index(rows) if rows in grid else None


def tensors_along(
    cut: Cut, rows: Axis, fields: Picker | None, known: int | None = None
) -> tuple[Axis, dict[str, str], int]:
    """Picks from the `known` oldest tensors, or from all. Without `rows`, it infers them.

    Returns the axis of the rows, each chosen name's uid, and how many tensors it chose from.
    """
    reading = cut.reading
    label = reading.describe(cut.workspace)
    workspace = reading.node(cut.workspace)
    tensors = dict(list(reading.children(workspace, TensorNode).items())[:known])
    known = len(tensors)
    if not tensors:
        inside = f", such as {next(iter(workspace.children))!r}" if workspace.children else ""
        raise SchemaError(
            f"There are no tensors in {label}; give a workspace that has some{inside}."
        )
    if fields:
        tensors = {name: tensors[name] for name in fields(list(tensors))}
    if rows is None:
        rows = _infer_rows(reading, tensors, bool(fields))
    kept = {name: tensor for name, tensor in tensors.items() if row_axis(tensor, rows) is not None}
    if not kept or (fields and len(kept) < len(tensors)):
        strays = ", ".join(repr(name) for name in tensors if name not in kept)
        where = reading.describe(rows) if isinstance(rows, str) else f"an axis of length {rows}"
        raise SchemaError(f"In {label}, {strays} do not lie along {where}; change fields or along.")
    return rows, {name: tensor.uid for name, tensor in kept.items()}, known


def _infer_rows(reading: Reading, tensors: dict[str, TensorNode], chosen: bool) -> Axis:
    def leading(tensor: TensorNode) -> Axis:
        """The first axis that grows, else the first that has a name, else the first."""
        named = [axis for axis in grid_axes(tensor) if isinstance(axis, str)]
        growing = [axis for axis in named if not reading.snapshot.nodes[axis].fixed]
        return (growing or named or tensor.axes)[0]

    options = list(dict.fromkeys(leading(tensor) for tensor in tensors.values() if tensor.axes))
    options = [axis for axis in options if isinstance(axis, str)] or options
    if chosen:
        shared = [a for a in options if all(row_axis(t, a) is not None for t in tensors.values())]
        options = shared or options
    if len(options) != 1:
        names = [reading.snapshot.nodes[a].name if isinstance(a, str) else a for a in options]
        raise SchemaError(
            f"The tensors {list(tensors)[:12]} have no one row dimension (they lie along {names}); "
            "name it with along=, or choose fields that share one."
        )
    return options[0]
