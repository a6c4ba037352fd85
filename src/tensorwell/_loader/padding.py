"""`last="pad"`: zeros to fill a short batch, and the mask that marks the real rows."""

import numpy as np

from tensorwell._core.values.columns import Column, concat_rows, row_count, zero_rows
from tensorwell._core.values.field import Field
from tensorwell._dataset.node import Node
from tensorwell._dataset.structure import Flat, Key, added_keys, clashes
from tensorwell.errors import SchemaError

# Still out of range once the dimension has grown, and small enough for 32-bit frameworks.
_NO_POSITION = 2**31 - 1


class Padding:
    def __init__(self, node: Node, mask: str) -> None:
        self._masks = added_keys(node.schema, mask)
        if clashes(node.schema, self._masks):
            raise SchemaError(
                f'last="pad" adds a field named {mask!r}, which the dataset has already; '
                "choose another name with mask=."
            )
        self.schema = {**node.schema, **dict.fromkeys(self._masks, Field("bool"))}
        self._indexes = node.indexes
        self._no_position = max(node.stored_length, _NO_POSITION)

    def marked(self, chunk: Flat) -> Flat:
        """Whole batches, with their mask."""
        count = row_count(next(iter(chunk.values())))
        return chunk | {key: np.ones(count, dtype=bool) for key in self._masks}

    def padded(self, batch: Flat, real: int, size: int) -> Flat:
        """The first `real` rows of `batch`, and zeros up to `size`."""
        filled = {
            key: concat_rows([column[:real], self._filler(key, column, size - real)])
            for key, column in batch.items()
        }
        return filled | {key: np.arange(size) < real for key in self._masks}

    def _filler(self, key: Key, column: Column, count: int) -> Column:
        field = self.schema[key]
        if field.ragged and isinstance(column, np.ndarray):  # A map has made this batch dense.
            field = Field(field.dtype, column.shape[1:])
        filler = zero_rows(field, count)
        if key in self._indexes and isinstance(filler, np.ndarray):
            filler[...] = min(self._no_position, np.iinfo(field.dtype).max)
        return filler
