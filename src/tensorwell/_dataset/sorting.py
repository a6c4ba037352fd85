"""Fields as keys to sort or group by."""

from collections.abc import Sequence

import numpy as np

from tensorwell._core.values.columns import Column, null_rows
from tensorwell._core.values.dtypes import Array, Ints, is_float
from tensorwell._dataset.node import Node
from tensorwell._dataset.structure import Key, label
from tensorwell.errors import SchemaError


def check_scalars(node: Node, keys: Sequence[Key], what: str) -> None:
    for key in keys:
        if (field := node.schema[key]).shape:
            raise SchemaError(
                f"{what} needs one value in each row, but {label(key)} has the row shape "
                f"{field.shape}; make a field of single values with map."
            )


def known_values(column: Column) -> tuple[Array, Array]:
    """The plain values, and the mask of those that are null, NaN or NaT."""
    unknown = null_rows(column)
    values = np.asarray(column)
    if is_float(values.dtype) and values.itemsize < 4:
        values = values.astype(np.float32)
    if values.dtype.kind in "fcmM":
        unknown = unknown | np.isnan(values)
    return values, unknown


def ranks(column: Column, *, descending: bool = False) -> Ints:
    """Numbers that order the rows as their values do, with the unknown ones equal and last."""
    values, unknown = known_values(column)
    try:
        distinct, codes = np.unique(values[~unknown], return_inverse=True)
    except TypeError as error:
        raise SchemaError(f"The values cannot be ordered ({error}); give them one type.") from None
    ranked = np.full(len(values), len(distinct), dtype=np.int64)
    ranked[~unknown] = len(distinct) - 1 - codes if descending else codes
    return ranked
