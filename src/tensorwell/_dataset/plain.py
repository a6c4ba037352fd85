"""Columns as plain numbers, or an error where a framework would lose something."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell._dataset.structure import FieldKey, label
from tensorwell._model.field import Field
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, is_masked
from tensorwell.errors import SchemaError


def check_dtypes(schema: Mapping[FieldKey, Field], framework: str) -> None:
    for key, field in schema.items():
        widest = {"f": np.dtype("float64"), "c": np.dtype("complex128")}.get(field.dtype.kind)
        if widest is not None and field.dtype.itemsize > widest.itemsize:
            raise SchemaError(
                f"The field {label(key)} is {field.type_name}, which {framework} lacks; cast it to "
                f"{widest} in a map, or leave it out with keep."
            )


def null_error(key: FieldKey, framework: str) -> SchemaError:
    return SchemaError(
        f"The field {label(key)} has a null, which {framework} cannot hold; give nulls a value "
        "with fill_nulls, drop their rows with filter, or leave the field out with keep."
    )


def plain_array(cells: Any, key: FieldKey, framework: str) -> Array:
    """Dense cells without a mask, and with times as int64 in their unit. Never a copy."""
    if cells is None or (is_masked(cells) and np.ma.is_masked(cells)):
        raise null_error(key, framework)
    array = np.asarray(cells)
    if array.dtype.kind not in "mM":
        return array
    if np.isnat(array).any():
        raise SchemaError(
            f"The field {label(key)} has a NaT, a null time, which {framework} cannot hold; "
            "replace it in a map, or drop its row with filter."
        )
    return array.view(np.int64)


def plain_ragged(column: Ragged, key: FieldKey, framework: str) -> Ragged:
    if column.nulls is not None and column.nulls.any():
        raise null_error(key, framework)
    values = plain_array(column.values, key, framework)
    return column if values is column.values else Ragged(values, column.shapes)


def canonical(matrix: Any) -> Any:
    """A sparse array whose entries are in order, each once, as every framework assumes."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def for_collating(column: Any, key: FieldKey) -> Any:
    """A column whose rows torch's own collation keeps as they are."""
    numbers = isinstance(column, np.ndarray) and column.dtype.kind != "O"
    return plain_array(column, key, "PyTorch") if numbers else column
