"""Turns what users' code gives (lists, tensors, arrays of any kind) into columns."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorwell._model.columns import Rows, null_rows
from tensorwell._model.field import BYTES, STRING, Field, is_float, parse_dtype
from tensorwell._model.ragged import Ragged
from tensorwell._util.arrays import Array, DType, is_instance, is_masked, is_sparse, scipy_sparse
from tensorwell.errors import SchemaError


def as_array(value: Any) -> Array:
    """`value` as NumPy sees it, without a copy where it is in memory."""
    if is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.dtype == torch.bfloat16:
            value = value.detach().view(torch.int16).numpy(force=True).view(parse_dtype("bfloat16"))
        else:
            value = value.numpy(force=True)
    return np.asarray(value)


def to_column(value: Any) -> Rows:
    """`value` in one of the forms of `columns`. A scalar gives an array with no axis."""
    if isinstance(value, Ragged):
        return value
    if is_sparse(value):
        return value if type(value).__name__ == "csr_array" else scipy_sparse().csr_array(value)
    if isinstance(value, list | tuple):
        return stack_rows(value)
    return plain_cells(value if is_masked(value) else as_array(value))


def plain_cells(array: Array) -> Rows:
    """The array in native byte order, with text as objects."""
    if array.dtype.kind in "SUT":
        array = array.astype(BYTES if array.dtype.kind == "S" else STRING)
    if array.dtype.kind == "O" and is_masked(array):
        return np.where(np.ma.getmaskarray(array), np.array(None), np.ma.getdata(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def stack_rows(rows: Sequence[Any], field: Field | None = None) -> Rows:
    """One column from separate rows, where None is a null. `field` settles what they leave open."""
    masked = getattr(sys.modules.get("numpy.ma"), "masked", None)
    present = [row for row in rows if row is not None and row is not masked]
    if not present and field is not None and field.ragged:
        return Ragged.from_rows([None] * len(rows), field.dtype, rank=len(field.shape))
    if present and is_sparse(present[0]):
        flat = [row.reshape((1, -1)) for row in present]
        return scipy_sparse().csr_array(scipy_sparse().vstack(flat, format="csr"))
    if len(present) == len(rows):
        return _stack_present(present, field)
    missing = np.array([row is None or row is masked for row in rows])
    if present or field is None:
        kept = _stack_present(present, field) if present else np.empty(0, object)
    else:
        kept = np.empty((0, *(size or 0 for size in field.shape)), field.dtype)
    if isinstance(kept, Ragged):
        shapes = np.zeros((len(rows), kept.shapes.shape[1]), dtype=np.int64)
        shapes[~missing] = kept.shapes
        return Ragged(kept.values, shapes, nulls=missing)
    shape = (len(rows), *kept.shape[1:])
    if kept.dtype.kind == "O":
        column = np.full(shape, None)
    else:
        column = np.ma.MaskedArray(np.zeros(shape, kept.dtype), mask=True)
    column[~missing] = kept
    return column


def _stack_present(rows: Sequence[Any], field: Field | None) -> Rows:
    kinds = set(map(type, rows))
    # NumPy's own strings would drop trailing NULs, and turn numbers among them into text.
    if any(issubclass(kind, str | bytes) for kind in kinds):
        return np.fromiter(rows, dtype=object, count=len(rows))
    column: Rows
    if all(issubclass(kind, int | float | complex | np.generic) for kind in kinds):
        column = np.array(rows)
        if kinds == {int} and column.dtype.kind == "f":
            # NumPy makes floats of integers above 2**63 that stand beside smaller ones.
            column = np.array(rows, dtype=np.uint64 if min(rows) >= 0 else object)
    else:
        arrays = [to_column(row) for row in rows]
        if any(isinstance(array, Ragged) for array in arrays):
            raise SchemaError("A row holds lists of differing lengths; make each row one array.")
        if (field is not None and field.ragged) or len({a.shape for a in arrays}) > 1:
            column = Ragged.from_rows(arrays)
        else:
            column = np.ma.stack(arrays) if any(map(is_masked, arrays)) else np.array(arrays)
    if field is not None and kinds <= {bool, int, float, complex, list, tuple}:
        return _with_dtype(column, field.dtype)
    return column


def _with_dtype(column: Rows, dtype: DType) -> Rows:
    """Python's numbers have no dtype of their own, so they take the field's, if they fit."""
    if isinstance(column, Ragged):
        return Ragged(_with_dtype(column.values, dtype), column.shapes, nulls=column.nulls)
    if column.size and (column.dtype.kind not in "biuf" or dtype.kind in "OmM"):
        return column
    with np.errstate(all="ignore"):
        cast = column.astype(dtype)
    return cast if is_float(dtype) or np.array_equal(cast, column) else column


def field_of(column: Rows) -> Field:
    """The field that describes this column's rows."""
    if is_sparse(column):
        return Field(column.dtype, column.shape[1:], sparse=True)
    ragged = isinstance(column, Ragged)
    cells = column.values if ragged else column
    dtype = _object_dtype(cells.flat, cells.dtype) if cells.dtype.kind == "O" else cells.dtype
    shape = (None,) * column.shapes.shape[1] if ragged else column.shape[1:]
    nullable = is_masked(column) or (ragged and column.nulls is not None)
    if dtype.kind == "O":
        nullable = nullable or bool(null_rows(column).any())
    return Field(dtype, shape, nullable=nullable)


def _object_dtype(cells: Iterable[object], declared: DType) -> DType:
    kinds = set(map(type, cells)) - {type(None)}
    for text, dtype in ((str, STRING), (bytes, BYTES)):
        if kinds and all(issubclass(kind, text) for kind in kinds):
            return dtype
    return np.dtype(object) if kinds else declared


def as_field(entry: Any, name: object) -> Field:
    """A schema entry: a `Field`, a `(dtype, shape)` pair, or anything with those attributes."""
    if isinstance(entry, Field):
        return entry
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return Field(*entry)
    if hasattr(entry, "dtype") and hasattr(entry, "shape") and not isinstance(entry, type):
        flags = {flag: bool(getattr(entry, flag, False)) for flag in ("sparse", "nullable")}
        return Field(entry.dtype, entry.shape, **flags)
    raise SchemaError(
        f"The schema gives {entry!r} for {name!r}; give a tw.Field or a (dtype, shape) pair."
    )


def misfit(column: Rows, field: Field) -> str | None:
    """How the column's rows differ from `field`, if they do. A dense axis fits a ragged one."""
    if isinstance(column, Ragged):
        sizes = column.shapes if column.nulls is None else column.shapes[~column.nulls]
        fits = field.ragged and sizes.shape[1] == len(field.shape)
        for axis, size in enumerate(field.shape):
            fits = fits and (size is None or bool((sizes[:, axis] == size).all()))
        fits = fits and (column.dtype == field.dtype or not len(column.values))
    else:
        shape = column.shape[1:]
        fits = column.dtype == field.dtype and is_sparse(column) == field.sparse
        if shape != field.shape:
            pairs = zip(field.shape, shape, strict=False)
            fits = fits and len(shape) == len(field.shape) and all(a in (None, b) for a, b in pairs)
        fits = fits and (field.nullable or not is_masked(column) or not np.ma.is_masked(column))
    return None if fits else f"{field_of(column)}, not {field}"


def conformed(column: Rows, field: Field) -> Rows:
    """A column that fits `field`, masked exactly if the field is nullable."""
    if is_masked(column):
        return column if field.nullable else column.data
    if isinstance(column, Ragged):
        if column.dtype != field.dtype:
            return Ragged(column.values.astype(field.dtype), column.shapes, nulls=column.nulls)
    elif field.nullable and not field.sparse and field.dtype.kind != "O":
        return np.ma.MaskedArray(column, mask=False)
    return column


def as_ragged(column: Rows) -> Ragged:
    """A dense column as ragged rows."""
    if isinstance(column, Ragged):
        return column
    shapes = np.tile(column.shape[1:], (len(column), 1))
    if is_masked(column):
        missing = null_rows(column)
        return Ragged(column.data[~missing], shapes * ~missing[:, None], nulls=missing)
    return Ragged(column, shapes)
