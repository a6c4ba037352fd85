"""The handle of a tensor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any, NoReturn, TypeVar

import numpy as np

from tensorwell._core.columns import is_sparse
from tensorwell._core.convert import repeatable
from tensorwell._core.dtypes import Array, DType
from tensorwell._core.field import Field
from tensorwell._core.filters import Condition, Filter
from tensorwell._core.kinds import IMAGE_CODECS, TensorSpec
from tensorwell._core.limits import MAX_LENGTH
from tensorwell._core.ragged import Ragged
from tensorwell._core.source import Source
from tensorwell._db.commit.connection import Ref
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.handles.handle import Handle
from tensorwell._db.handles.scope import Scope
from tensorwell._db.query import access
from tensorwell._db.query.keys import Key
from tensorwell._db.query.masks import get_masked, is_grid_mask
from tensorwell._db.query.operand import Operand, constant_for, family, in_own_unit, members_for
from tensorwell._db.query.selection import Picks, select_ids
from tensorwell._db.query.source import Picker, field_of, tensor_source
from tensorwell._db.state.footprint import About
from tensorwell._db.state.snapshot import TensorNode
from tensorwell._db.write import assign
from tensorwell.errors import SchemaError

T = TypeVar("T")
_ITERATION_BYTES = 4 << 20
_ITERATION_ROWS = 256


class _Indexer:
    def __init__(self, get: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> None:
        self._get, self._put = get, put

    def __getitem__(self, key: Any) -> Any:
        return self._get(key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._put(key, values)


class Tensor(Handle):
    """An array in a database. Index it as in NumPy; compare it to make a filter."""

    # Makes `np.float32(1) < tensor` a filter too, rather than a read of the whole tensor.
    __array_priority__ = 100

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
        """None stands for a ragged axis."""

        def look(reading: Reading, node: TensorNode) -> tuple[int | None, ...]:
            cut = self._cut(reading)
            return tuple(None if axis is None else cut.length(axis) for axis in node.axes)

        return self._look(look)

    @property
    def dims(self) -> tuple[str | int | None, ...]:
        """Each axis as `create_tensor` takes it."""
        return self._look(
            lambda reading, node: tuple(
                reading.snapshot.nodes[axis].name if isinstance(axis, str) else axis
                for axis in node.axes
            )
        )

    @property
    def ndim(self) -> int:
        return self._look(lambda _, node: len(node.axes))

    @property
    def size(self) -> int | None:
        """The number of elements, or None for a ragged tensor."""
        shape = self.shape
        return None if None in shape else prod(length or 0 for length in shape)

    @property
    def dtype(self) -> DType:
        """Strings and bytes have the object dtype; `field.type_name` tells them apart."""
        return self._look(lambda _, node: node.kind.dtype)

    @property
    def field(self) -> Field:
        """The dtype and shape of one row along the first axis."""
        return self._look(lambda reading, node: field_of(self._cut(reading), node, 0))

    @property
    def codec(self) -> str:
        return self._spec.codec

    @property
    def chunks(self) -> tuple[int | None, ...] | None:
        """The tile given at creation, or None for the default."""
        spec = self._spec
        sizes = [None if size == MAX_LENGTH else size for size in spec.chunks]
        return (*sizes[1 : spec.major + 1], sizes[0], *sizes[spec.major + 1 :]) if sizes else None

    @property
    def fill(self) -> Any:
        return self._look(lambda _, node: node.kind.fill)

    @property
    def sparse(self) -> bool:
        return bool(self._spec.sparse)

    @property
    def nullable(self) -> bool:
        return self._spec.nullable

    @property
    def indexed(self) -> bool:
        return self._look(lambda _, node: node.indexed)

    @property
    def stored_bytes(self) -> int:
        """The room that this version of the whole tensor takes in data files."""
        return self._look(lambda _, node: sum(s.end - s.offset for s in node.streams()))

    def __len__(self) -> int:
        def look(reading: Reading, node: TensorNode) -> int:
            if not node.axes:
                raise TypeError(f"{self._label} is a scalar and has no length; read it with [()].")
            return self._cut(reading).length(node.axes[0])

        return self._look(look)

    def __bool__(self) -> NoReturn:
        raise SchemaError(f"{self._label} has no truth value; read it with [...], or use len().")

    def _key(self, node: TensorNode, key: Any, orthogonal: bool) -> Key:
        if isinstance(key, Tensor) and key.dtype == bool:
            key = key == True  # noqa: E712
        return Key(key, len(node.axes), orthogonal=orthogonal, label=self._label)

    def _get(self, key: Any, orthogonal: bool = False) -> Any:
        if is_grid_mask(key):
            return self._look(lambda r, node: get_masked(r, node, self._picks, key, self._label))
        return self._look(
            lambda r, node: access.get(r, node, self._picks, self._key(node, key, orthogonal))
        )

    def _put(self, key: Any, values: Any, orthogonal: bool = False) -> None:
        values = repeatable(values)

        def change(transaction: Transaction) -> None:
            node = transaction.node(self._uid, self._label)
            if is_grid_mask(key):
                assign.put_masked(transaction, node, key, values, self._label)
            else:
                assign.put(transaction, node, self._key(node, key, orthogonal), values)

        self._scope.write(change)

    def __getitem__(self, key: Any) -> Any:
        return self._get(key)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._put(key, values)

    @property
    def oindex(self) -> _Indexer:
        """Like `[]`, but takes several lists, masks or filters, each for its own axis."""
        return _Indexer(lambda key: self._get(key, True), lambda k, v: self._put(k, v, True))

    @property
    def encoded(self) -> _Indexer:
        """An image tensor's rows as the bytes of their files; empty for one never written."""

        def look(reading: Reading, node: TensorNode, key: Any) -> Any:
            if node.spec.codec not in IMAGE_CODECS:
                raise SchemaError(f"{self._label} is not kept as images; read it with [].")
            spec = TensorSpec("bytes", nullable=node.spec.nullable, fill=node.spec.fill and "")
            files = replace(node, spec=spec, axes=node.axes[:1])
            files.readers.update(node.readers)
            found = access.get(reading, files, self._picks, self._key(files, key, False))
            node.readers.update(files.readers)
            return found

        return _Indexer(lambda key: self._look(lambda r, node: look(r, node, key)), self._put)

    def write(self, positions: Any, values: Any, *, as_of: Ref) -> None:
        """Write to the rows that had those positions at the version `as_of`, a tag or a time.

        `positions` is a key as `oindex` takes it. Rows deleted since then are skipped.
        """
        values = repeatable(values)

        def change(transaction: Transaction) -> None:
            node = transaction.node(self._uid, self._label)
            connection = transaction.connection
            if isinstance(as_of, str):
                transaction.note(About.TAGS, as_of)
            then = Reading(connection, connection.snapshot(as_of, transaction.base))
            key, ids = self._key(node, positions, True), []
            for index, axis in enumerate(node.axes[: len(node.stored_order)]):
                label = f"axis {index} of {self._label} at version {then.snapshot.version}"
                if isinstance(axis, str):
                    then.node(axis, f"The dimension on {label}")
                ids.append(select_ids(then, axis, {}, key.selectors[index], label, to_read=False))
            assign.put_at(transaction, node, key, ids, values)

        self._scope.write(change)

    def _pinned(self) -> "Tensor":
        cut = self._scope.read(self._cut)
        return Tensor(Scope(self._scope.connection, cut.reading), self._uid, self.path, cut)

    def __iter__(self) -> Iterator[Any]:
        """The rows of one version."""
        tensor = self._pinned()
        size = tensor.field.row_bytes
        step = _ITERATION_ROWS if size is None else max(_ITERATION_BYTES // max(size, 1), 1)
        return (
            row for start in range(0, len(tensor), step) for row in tensor[start : start + step]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise SchemaError(f"{self._label} is in a database, so reading it makes a copy.")
        values = self[...]
        if isinstance(values, Ragged):
            raise SchemaError(f"{self._label} is ragged; read it with [:], and pad() the result.")
        if np.ma.is_masked(values):
            raise SchemaError(f"{self._label} has nulls; read it with [...] to get a masked array.")
        return np.asarray(values.toarray() if is_sparse(values) else values, dtype=dtype)

    def _operand(self, node: TensorNode, *, any_rank: bool = False) -> Operand:
        if len(node.axes) != 1 and not (any_rank and node.axes):
            raise SchemaError(
                f"{self._label} has {len(node.axes)} axes, and a filter needs a tensor with one; "
                "read the values with [...] to compare them in NumPy."
            )
        identity = self._scope.connection.identity
        return Operand(identity, self._uid, self._label, self._scope.pinned, self._picks)

    def _compare(self, symbol: str, other: Any) -> Filter:
        node = self._look(lambda _, node: node)
        operand = self._operand(node)
        if not isinstance(other, Tensor):
            constant = constant_for(node.kind, other, self._label)
            if node.kind.dtype.kind in "mM":
                symbol, constant = in_own_unit(node.kind, symbol, constant, self._label)
            return Condition(operand, symbol, constant)
        theirs = other._look(lambda _, node: node)
        if family(node.kind) != family(theirs.kind) or node.axes != theirs.axes:
            raise SchemaError(
                f"{self._label} ({node.spec.dtype}) cannot be compared with {other._label} "
                f"({theirs.spec.dtype}); they need one dimension and one kind of value."
            )
        return Condition(operand, symbol, other._operand(theirs))

    def __eq__(self, other: Any) -> Filter:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Any) -> Filter:  # type: ignore[override]
        return self._compare("!=", other)

    def __lt__(self, other: Any) -> Filter:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Filter:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Filter:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Filter:
        return self._compare(">=", other)

    __hash__ = object.__hash__

    def isin(self, values: Any) -> Filter:
        """A filter for the rows that equal one of `values`."""
        node = self._look(lambda _, node: node)
        return Condition(self._operand(node), "isin", members_for(node.kind, values, self._label))

    def is_null(self) -> Filter:
        """A filter for the missing rows, of a tensor of any rank."""
        return Condition(self._look(lambda _, node: self._operand(node, any_rank=True)), "is_null")

    def __tensorwell_source__(
        self, *, along: str | None = None, fields: Picker | None = None
    ) -> Source:
        return self._look(lambda reading, node: tensor_source(self._cut(reading), node, along))
