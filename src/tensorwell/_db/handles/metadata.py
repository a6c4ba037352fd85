"""What a tensor tells of itself without reading a value."""

from collections.abc import Callable
from math import prod
from typing import Any, TypeVar

from tensorwell._core.kinds import TensorSpec
from tensorwell._core.support.limits import MAX_LENGTH
from tensorwell._core.values.dtypes import DType
from tensorwell._core.values.field import Field
from tensorwell._db.commit.reading import Reading
from tensorwell._db.handles.handle import Handle
from tensorwell._db.query.selection import Picks
from tensorwell._db.query.source import field_of
from tensorwell._db.state.snapshot import TensorNode

T = TypeVar("T")


class TensorMetadata(Handle):
    def _look(self, look: Callable[[Reading, TensorNode], T]) -> T:
        return self._scope.read(lambda reading: look(reading, reading.node(self._uid, self._label)))

    @property
    def _picks(self) -> Picks:
        return self._view.picks if self._view else {}

    @property
    def _spec(self) -> TensorSpec:
        return self._look(lambda _, node: node.spec)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The length of each axis, with `None` for a ragged one."""

        def look(reading: Reading, node: TensorNode) -> tuple[int | None, ...]:
            cut = self._cut(reading)
            return tuple(None if axis is None else cut.length(axis) for axis in node.axes)

        return self._look(look)

    @property
    def dims(self) -> tuple[str | int | None, ...]:
        """Each axis as `create_tensor` takes it: a dimension's name, a length or `None`."""
        return self._look(
            lambda reading, node: tuple(
                reading.snapshot.nodes[axis].name if isinstance(axis, str) else axis
                for axis in node.axes
            )
        )

    @property
    def ndim(self) -> int:
        """The number of axes, ragged ones included."""
        return self._look(lambda _, node: len(node.axes))

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` for a ragged tensor."""
        shape = self.shape
        return None if None in shape else prod(length or 0 for length in shape)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype. Strings and bytes are `object`; `field.type_name` tells them apart."""
        return self._look(lambda _, node: node.kind.dtype)

    @property
    def field(self) -> Field:
        """The `Field` that describes one row along the first axis."""
        return self._look(lambda reading, node: field_of(self._cut(reading), node, 0))

    @property
    def codec(self) -> str:
        """`"auto"`, `"none"`, `"zstd"`, `"png"` or `"jpeg"`, as given at creation."""
        return self._spec.codec

    @property
    def chunks(self) -> tuple[int | None, ...] | None:
        """The tile given at creation, or `None` for the default of whole rows."""
        spec = self._spec
        sizes = [None if size == MAX_LENGTH else size for size in spec.chunks]
        return (*sizes[1 : spec.major + 1], sizes[0], *sizes[spec.major + 1 :]) if sizes else None

    @property
    def fill(self) -> Any:
        """The value of cells that were never written, or `None` if none was given."""
        return self._look(lambda _, node: node.kind.fill)

    @property
    def sparse(self) -> bool:
        """Whether only nonzero cells are stored, and reads give a `scipy.sparse.csr_array`."""
        return bool(self._spec.sparse)

    @property
    def nullable(self) -> bool:
        """Whether a row may be missing."""
        return self._spec.nullable

    @property
    def indexed(self) -> bool:
        """Whether `create_index` has been called for it."""
        return self._look(lambda _, node: node.indexed)

    @property
    def stored_bytes(self) -> int:
        """The room that this version of the whole tensor takes in data files, even in a view."""
        return self._look(lambda _, node: sum(s.end - s.offset for s in node.streams()))

    def __len__(self) -> int:
        def look(reading: Reading, node: TensorNode) -> int:
            if not node.axes:
                raise TypeError(f"{self._label} is a scalar and has no length; read it with [()].")
            return self._cut(reading).length(node.axes[0])

        return self._look(look)
