"""How the cells of one column become an array."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from tensorwell._model.casting import cast
from tensorwell._model.cells import with_nulls
from tensorwell._model.field import STRING
from tensorwell._sources.formats.text.content import shown
from tensorwell._sources.formats.text.dates import FIRST_SHORT_YEAR, parse_dates
from tensorwell._sources.formats.text.numbers import parse_numbers, plain_numbers
from tensorwell._sources.formats.text.options import ORDERS
from tensorwell._util.arrays import Array, DType
from tensorwell.errors import FormatError, SchemaError

_TRUTHS = {
    **dict.fromkeys([b"true", b"t", b"yes", b"y", b"1"], True),
    **dict.fromkeys([b"false", b"f", b"no", b"n", b"0"], False),
}


@dataclass(frozen=True)
class Conversion:
    name: str
    dtype: DType
    #: The cells that mean null. Empty if the column has none.
    nulls: frozenset[bytes] = frozenset()
    #: The dtype that holds the values as they are written, before any cast to `dtype`.
    written: DType = STRING
    #: The decimal mark, or "" if every number is spelled as in Python.
    decimal: str = ""
    unit: str = ""
    order: str = ORDERS[0]
    first_year: int = FIRST_SHORT_YEAR
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_plain_number(self) -> bool:
        """Whether every cell is a number in Python's spelling."""
        return self.written.kind in "iuf" and not self.decimal and not self.nulls

    def convert(self, cells: list[bytes]) -> Array:
        """An array, masked or with None where `nulls` says so."""
        if not self.nulls or self.nulls.isdisjoint(cells):
            return self._values(cells)
        missing = np.fromiter(map(self.nulls.__contains__, cells), bool, len(cells))
        return with_nulls(self._values(list(compress(cells, (~missing).tolist()))), missing)

    def cast(self, values: Array) -> Array:
        try:
            return cast(values, self.dtype)
        except SchemaError as error:
            raise FormatError(
                f"In the column {self.name!r}, {error._problem}; "
                f"give types={{{self.name!r}: {str(values.dtype)!r}}}."
            ) from None

    def _values(self, cells: list[bytes]) -> Array:
        if not cells:
            return np.empty(0, self.dtype)
        if self.dtype.kind == "O":
            return np.array(list(map(bytes.decode, cells)), STRING)
        if self.dtype.kind == "b":
            truths = {cell: self._truth(cell) for cell in set(cells)}
            return np.fromiter(map(truths.__getitem__, cells), bool, len(cells))
        if self.dtype.kind == "M":
            unit = np.datetime_data(self.written)[0]
            return self.cast(parse_dates(cells, self.order, unit, self.first_year)[0])
        if self.decimal:
            cells = plain_numbers(cells, self.decimal, self.unit)
        return self.cast(parse_numbers(cells, self.written))

    def _truth(self, cell: bytes) -> bool:
        if (word := cell.strip().lower()) not in _TRUTHS:
            raise FormatError(
                f"The column {self.name!r} holds {shown(cell)}, which is neither true nor false; "
                f"if it stands for no value, give missing=[{shown(cell)}]."
            )
        return _TRUTHS[word]
