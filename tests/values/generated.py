"""Columns of every kind and dtype, as plain nested lists and in the forms that users give."""

from dataclasses import dataclass
from math import prod

import numpy as np
import scipy.sparse
from hypothesis import strategies as st

import tensorwell as tw

NUMBERS = "bool int8 int32 int64 uint8 uint16 uint64 float16 float32 float64 complex64 complex128"
TIMES = [f"datetime64[{unit}]" for unit in ("Y", "D", "s", "us", "ns")] + [
    f"timedelta64[{unit}]" for unit in ("M", "D", "ns")
]
DTYPES = [*NUMBERS.split(), "bfloat16", *TIMES, "string", "bytes"]
SHAPES = [(), (), (2,), (2, 2), (None,), (None,), (None, 2), (None, None)]
NAT = -(2**63)


@dataclass(repr=False)
class Sample:
    """`rows` are nested lists of NumPy scalars or text, with None for a null at any depth."""

    field: tw.Field
    rows: list
    shapes: list

    def __repr__(self):
        return f"Sample({self.field}, {self.rows})"

    @property
    def is_partly_null(self):
        flat = (list(_leaves(row)) for row in self.rows if row is not None)
        return any(cell is None for cells in flat for cell in cells)

    def as_lists(self):
        return self.rows

    def as_arrays(self):
        """One array for each row."""
        pairs = zip(self.rows, self.shapes, strict=True)
        return [None if row is None else self._array(row, shape)[()] for row, shape in pairs]

    def as_column(self):
        field = self.field
        if field.ragged:
            return self.as_arrays() if self.is_partly_null else self._ragged()
        blank = np.full(field.shape, None).tolist()
        whole = [blank if row is None else row for row in self.rows]
        column = self._array(whole, (len(whole), *field.shape))
        return scipy.sparse.csr_array(column) if field.sparse else column

    def _ragged(self):
        return tw.Ragged.from_rows(self.as_arrays(), self.field.dtype, rank=len(self.field.shape))

    def _array(self, nested, shape):
        cells = list(_leaves(nested))
        array = np.zeros(len(cells), self.field.dtype)
        for place, cell in enumerate(cells):
            if cell is not None or array.dtype.kind == "O":
                array[place] = cell
        if array.dtype.kind != "O" and any(cell is None for cell in cells):
            array = np.ma.MaskedArray(array, [cell is None for cell in cells])
        return array.reshape(shape)


def _leaves(nested):
    if isinstance(nested, list):
        for item in nested:
            yield from _leaves(item)
    else:
        yield nested


def cells_of(dtype):
    if dtype.kind == "O":
        texts = st.sampled_from(["", "a", "é\n", "null", "1", " x ", "a\0b", "z\0", "😀"])
        return texts if dtype.metadata["vlen"] is str else texts.map(str.encode)
    if dtype.kind in "mM":
        counts = st.sampled_from([0, 1, -1, 376_200, 10**11, 2**62, -(2**62), NAT])
        return counts.map(lambda count: np.array(count).view(dtype)[()])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [value for value in (0, 1, low, high, high - 1, 2**53 + 1) if value <= high]
    elif dtype.kind == "b":
        values = [False, True]
    else:
        values = [0, 0.5, -2, 65504 if dtype.name != "bfloat16" else 2.0**100, np.nan, -np.inf]
        values += [0.1] + [1 - 2j] * (dtype.kind == "c")
    return st.sampled_from(values).map(dtype.type)


@st.composite
def samples(draw):
    dtype = tw.Field(draw(st.sampled_from(DTYPES))).dtype
    shape = draw(st.sampled_from(SHAPES))
    may_be_sparse = shape == (2,) and dtype.kind in "biufc" and dtype.name != "float16"
    sparse = may_be_sparse and draw(st.booleans())
    nulls = "none" if sparse else draw(st.sampled_from(["none", "none", "rows", "cells"]))
    cells = cells_of(dtype)
    cells = st.one_of(cells, cells, st.none()) if nulls == "cells" and shape else cells
    rows, shapes = [], []
    for _ in range(draw(st.integers(1, 5))):
        sizes = [draw(st.integers(0 if axis == 0 else 1, 3)) for axis in range(len(shape))]
        shapes.append(tuple(sizes[axis] if n is None else n for axis, n in enumerate(shape)))
        flat = np.empty(prod(shapes[-1]), object)
        for place in range(len(flat)):
            flat[place] = draw(cells)
        is_null = nulls != "none" and draw(st.integers(0, 2)) == 0
        is_null |= None not in shape and len(flat) > 0 and all(cell is None for cell in flat)
        rows.append(None if is_null else flat.reshape(shapes[-1]).tolist())
    nullable = any(cell is None for cell in _leaves(rows))
    return Sample(tw.Field(dtype, shape, sparse=sparse, nullable=nullable), rows, shapes)


def meaning(value):
    """Nested lists that are equal just if the values are, whatever their dtypes and containers."""
    if scipy.sparse.issparse(value):
        value = value.toarray()
    if isinstance(value, list | tw.Ragged) or np.ndim(value):
        return [meaning(item) for item in value]
    if value is None or value is np.ma.masked:
        return None
    if isinstance(value, np.ndarray):
        return meaning(value[()])
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _instant(value)
    if isinstance(value, str | bytes):
        return value
    number = value.item() if isinstance(value, np.generic) else value
    return "nan" if number != number else number


def _instant(time):
    if np.isnat(time):
        return "NaT"
    unit, count = np.datetime_data(time.dtype)[0], int(time.astype(np.int64))
    if unit in "YM":
        return time.dtype.kind, unit, count
    return time.dtype.kind, count * int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))


def rows_meant(rows, ragged=False):
    """A row of one shape that holds only nulls is a null row. A ragged row is not."""
    found = meaning(rows)
    if ragged:
        return found
    cells = [list(_leaves(row)) for row in found]
    is_null = [bool(flat) and all(cell is None for cell in flat) for flat in cells]
    return [None if null else row for row, null in zip(found, is_null, strict=True)]
