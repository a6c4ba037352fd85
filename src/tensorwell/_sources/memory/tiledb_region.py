"""An open TileDB array, as something that slices like the region that has been written."""

from typing import Any

import numpy as np

from tensorwell._core.values.dtypes import Array
from tensorwell.errors import SchemaError


class WrittenRegion:
    """The rest of the domain is room to grow, and reads as a fill value that is not data."""

    def __init__(self, array: Any) -> None:
        schema = array.schema
        if schema.sparse or schema.nattr != 1:
            raise SchemaError("Give a dense TileDB array with one attribute, or the array's path.")
        attribute = schema.attr(0)
        if attribute.isnullable or attribute.enum_label:
            raise SchemaError("Its attribute has nulls or categories; give the array's path.")
        self._array, self._name, self.dtype = array, attribute.name, attribute.dtype
        self._written = array.nonempty_domain()
        lengths = (_length(*ends) for ends in self._written or ())
        self.shape = tuple(lengths) or (0, *array.shape[1:])

    def __getitem__(self, key: Any) -> Array:
        """`key` has a slice or ascending positions for each of the first axes."""
        parts = key if isinstance(key, tuple) else (key,)
        # TileDB's ranges include their end, and count in the domain's own coordinates.
        ranges: list[Any] = [slice(low, high) for low, high in self._written]
        for axis, part in enumerate(parts):
            low = ranges[axis].start
            if isinstance(part, slice):
                start, stop, _ = part.indices(self.shape[axis])
                ranges[axis] = slice(low + start, low + stop - 1)
            else:
                ranges[axis] = [low + position for position in part.tolist()]
        cells: Array = self._array.multi_index[tuple(ranges)][self._name]
        return cells


def _length(low: Any, high: Any) -> int:
    return int(np.asarray(high - low).astype(np.int64)) + 1
