"""How each kind of field crosses into a TensorFlow graph: as dense arrays, joined there."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._dataset.plain import canonical, null_error, plain_array, plain_ragged
from tensorwell._dataset.structure import FieldKey, Flat, label
from tensorwell._model.columns import column_of
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Rows
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

tf = require("tensorflow", "tensorflow", "tensorwell.tensorflow")

NAME = "TensorFlow"
_BUNDLED_FROM = 16


class Dense:
    """`split` gives arrays that fit `specs`, and `join` makes one value from their tensors."""

    def __init__(self, key: FieldKey, field: Field, batch_shape: tuple[int | None, ...]) -> None:
        if field.type_name == "object":
            raise SchemaError(
                f"The field {label(key)} holds Python objects, which {NAME} cannot; turn them into "
                "numbers or strings in a map, or leave the field out with keep."
            )
        self.key, self.row_shape, self.shape = key, field.shape, (*batch_shape, *field.shape)
        self._text = field.dtype.kind == "O"
        times = field.dtype.kind in "mM"
        self.dtype = tf.string if self._text else tf.int64 if times else tf.as_dtype(field.dtype)

    def specs(self) -> tuple[Any, ...]:
        return (tf.TensorSpec(self.shape, self.dtype),)

    def split(self, column: Rows) -> tuple[Array, ...]:
        if isinstance(column, Ragged):
            raise SchemaError(
                f"A map returned {label(self.key)} as ragged rows, but earlier as one array; "
                f"{NAME} needs one form, so always pad it, or never."
            )
        return (self._cells(column),)

    def join(self, parts: Sequence[Any]) -> Any:
        return parts[0]

    def take(self, batch: Flat) -> tuple[Array, ...]:
        return self.split(batch[self.key])

    def give(self, parts: Sequence[Any]) -> dict[FieldKey, Any]:
        return {self.key: self.join(parts)}

    def _cells(self, cells: Any) -> Array:
        if not self._text:
            return plain_array(cells, self.key, NAME)
        # As objects, since NumPy's own strings drop trailing NULs.
        text = np.asarray(cells, dtype=object)
        if None in text.flat:
            raise null_error(self.key, NAME)
        return text


class Nested(Dense):
    """Values, and the row lengths of each axis up to the last that varies."""

    @property
    def _depth(self) -> int:
        return max(axis for axis, size in enumerate(self.shape) if size is None)

    def specs(self) -> tuple[Any, ...]:
        counts = [self.shape[0], *[None] * (self._depth - 1)]
        values = tf.TensorSpec((None, *self.shape[self._depth + 1 :]), self.dtype)
        return (values, *(tf.TensorSpec([count], tf.int64) for count in counts))

    def split(self, column: Rows) -> tuple[Array, ...]:
        rows = plain_ragged(column_of(column).as_ragged(), self.key, NAME)
        lengths = [
            np.repeat(rows.shapes[:, axis], rows.shapes[:, :axis].prod(axis=1))
            for axis in range(self._depth)
        ]
        inner = [size or 0 for size in self.shape[self._depth + 1 :]]
        return (self._cells(rows.values).reshape(lengths[-1].sum(), *inner), *lengths)

    def join(self, parts: Sequence[Any]) -> Any:
        value = parts[0]
        for axis in range(self._depth, 0, -1):
            lengths, size = parts[axis], self.shape[axis]
            if size is None:
                value = tf.RaggedTensor.from_row_lengths(value, lengths, validate=False)
            else:
                count = tf.size(lengths, tf.int64)
                value = tf.RaggedTensor.from_uniform_row_length(
                    value, tf.constant(size, tf.int64), count, validate=False
                )
        return value


class Sparse(Dense):
    def specs(self) -> tuple[Any, ...]:
        places = tf.TensorSpec([None, len(self.shape)], tf.int64)
        return places, tf.TensorSpec([None], self.dtype), tf.TensorSpec([], tf.int64)

    def split(self, column: Rows) -> tuple[Array, ...]:
        entries = canonical(column).tocoo()
        places = np.stack(entries.coords, axis=1, dtype=np.int64)
        return places, entries.data, np.array(column.shape[0], np.int64)

    def join(self, parts: Sequence[Any]) -> Any:
        places, values, count = parts
        sizes = [count if size is None else tf.constant(size, tf.int64) for size in self.shape]
        return tf.SparseTensor(places, values, tf.stack(sizes))


class Bundle:
    """Dense fields of one dtype and shape, which cross as one array.

    Each stage of a pipeline is traced, optimized and run array by array, which is slow for a table
    with hundreds of columns.
    """

    def __init__(self, fields: Sequence[Dense]) -> None:
        self._fields = fields

    def specs(self) -> tuple[Any, ...]:
        first = self._fields[0]
        return (tf.TensorSpec((len(self._fields), *first.shape), first.dtype),)

    def take(self, batch: Flat) -> tuple[Array, ...]:
        return (np.stack([field.take(batch)[0] for field in self._fields]),)

    def give(self, parts: Sequence[Any]) -> dict[FieldKey, Any]:
        return dict(zip((field.key for field in self._fields), tf.unstack(parts[0]), strict=True))


def bundled(fields: Sequence[Dense]) -> list[Dense | Bundle]:
    alike: dict[Any, list[Dense]] = defaultdict(list)
    for field in fields:
        fixed = type(field) is Dense and None not in field.row_shape
        alike[(field.dtype, field.shape) if fixed else field].append(field)
    parts: list[Dense | Bundle] = []
    for group in alike.values():
        parts += [Bundle(group)] if len(group) >= _BUNDLED_FROM else group
    return parts
