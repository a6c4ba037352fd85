"""Fields of single values as keys: to sort, group, split and balance by."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xxhash import xxh64_intdigest

from tensorwell._dataset.node import Measure, Node
from tensorwell._dataset.structure import FieldKey, label
from tensorwell._model.columns import cell_bytes, column_of
from tensorwell._model.field import Field, is_float
from tensorwell._model.kinds.base import Rows
from tensorwell._util.arrays import Array, Ints
from tensorwell.errors import SchemaError

UNKNOWN_KEY = np.iinfo(np.int64).min
_NANOSECONDS = {
    unit: int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))
    for unit in ("D", "h", "m", "s", "ms", "us", "ns")
}


def check_scalar(what: str, key: FieldKey, field: Field) -> None:
    if field.shape:
        raise SchemaError(
            f"{what} needs one value in each row, but {label(key)} has the row shape "
            f"{field.shape}; make a field of single values with map."
        )


def check_scalars(node: Node, keys: Sequence[FieldKey], what: str) -> None:
    for key in keys:
        check_scalar(what, key, node.schema[key])


def key_measure(name: str, what: str) -> Measure:
    return Measure(name, what, partial(check_scalar, what), key_bits)


def known_values(column: Rows) -> tuple[Array, Array]:
    """The plain values, and the mask of those that are null, NaN or NaT."""
    unknown = column_of(column).null_rows()
    values = np.asarray(column)
    if is_float(values.dtype) and values.itemsize < 4:
        values = values.astype(np.float32)
    if values.dtype.kind in "fcmM":
        unknown = unknown | np.isnan(values)
    return values, unknown


def ranks(column: Rows, *, descending: bool = False) -> Ints:
    """Numbers that order the rows as their values do, with the unknown ones equal and last."""
    values, unknown = known_values(column)
    try:
        distinct, codes = np.unique(values[~unknown], return_inverse=True)
    except TypeError as error:
        raise SchemaError(f"The values cannot be ordered ({error}); give them one type.") from None
    ranked = np.full(len(values), len(distinct), dtype=np.int64)
    ranked[~unknown] = len(distinct) - 1 - codes if descending else codes
    return ranked


def key_bits(column: Rows) -> Ints:
    """Equal values give equal bits, so a key keeps its side when its dtype is widened."""
    values, unknown = known_values(column)
    if values.dtype.kind in "Oc":
        hashes = [xxh64_intdigest(cell_bytes(cell)) for cell in values.tolist()]
        bits = np.array(hashes, dtype=np.uint64).view(np.int64)
    elif values.dtype.kind == "f":
        bits = _float_bits(values.astype(np.float64))
    elif values.dtype.kind in "mM":
        bits = _nanoseconds(values)
    else:
        bits = values.astype(np.int64)
    return np.where(unknown, UNKNOWN_KEY, bits)


def _float_bits(values: Array) -> Ints:
    """A whole number counts as the integer that it equals."""
    whole = (np.abs(values) < 2.0**63) & (np.floor(values) == values)
    return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))


def _nanoseconds(times: Array) -> Ints:
    """Modulo 2**64. Which unit a table's times come in depends on the release of pandas."""
    kind, unit = times.dtype.kind, np.datetime_data(times.dtype)[0]
    if unit not in _NANOSECONDS:
        unit = "D" if unit in ("Y", "M", "W") else "ns"
    return times.astype(f"{kind}8[{unit}]").astype(np.int64) * _NANOSECONDS[unit]
