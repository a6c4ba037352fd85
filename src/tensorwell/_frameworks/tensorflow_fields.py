"""How each kind of field crosses into a TensorFlow graph: as dense arrays, joined there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._core.coerce import as_ragged
from tensorwell._core.columns import Column
from tensorwell._core.dtypes import Array
from tensorwell._core.extras import require
from tensorwell._core.field import Field
from tensorwell._core.ragged import Ragged
from tensorwell._dataset.structure import Key, label
from tensorwell._frameworks.values import canonical, null_error, plain_array, plain_ragged
from tensorwell.errors import SchemaError

tf = require("tensorflow", "tensorflow", "tensorwell.tensorflow")

NAME = "TensorFlow"


class Dense:
    """`split` gives arrays that fit `specs`, and `join` makes one value from their tensors."""

    def __init__(self, key: Key, field: Field, batch_shape: tuple[int | None, ...]) -> None:
        if field.type_name == "object":
            raise SchemaError(
                f"The field {label(key)} holds Python objects, which {NAME} cannot; turn them into "
                "numbers or strings in a map, or leave the field out with keep."
            )
        self.key, self.shape = key, (*batch_shape, *field.shape)
        self._text = field.dtype.kind == "O"
        times = field.dtype.kind in "mM"
        self.dtype = tf.string if self._text else tf.int64 if times else tf.as_dtype(field.dtype)

    def specs(self) -> tuple[Any, ...]:
        return (tf.TensorSpec(self.shape, self.dtype),)

    def split(self, column: Column) -> tuple[Array, ...]:
        if isinstance(column, Ragged):
            raise SchemaError(
                f"A map returned {label(self.key)} as ragged rows, but earlier as one array; "
                f"{NAME} needs one form, so always pad it, or never."
            )
        return (self._cells(column),)

    def join(self, parts: Sequence[Any]) -> Any:
        return parts[0]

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

    def split(self, column: Column) -> tuple[Array, ...]:
        rows = plain_ragged(as_ragged(column), self.key, NAME)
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

    def split(self, column: Column) -> tuple[Array, ...]:
        entries = canonical(column).tocoo()
        places = np.stack(entries.coords, axis=1, dtype=np.int64)
        return places, entries.data, np.array(column.shape[0], np.int64)

    def join(self, parts: Sequence[Any]) -> Any:
        places, values, count = parts
        sizes = [count if size is None else tf.constant(size, tf.int64) for size in self.shape]
        return tf.SparseTensor(places, values, tf.stack(sizes))
