"""What every kind of tensor does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell._core.support.lazy import cached_property
from tensorwell._core.values.cells import CellFormat, Cells
from tensorwell._core.values.columns import Column, null_rows
from tensorwell._core.values.dtypes import Array, Ints, parse_dtype
from tensorwell.errors import SchemaError

VALUES = "values"
PRESENT = "present"
"""The column of a nullable tensor that has one flag per row."""


@dataclass(frozen=True)
class TensorSpec:
    """All that was settled when a tensor was created, apart from its dimensions."""

    dtype: str
    codec: str = "auto"
    chunks: tuple[int, ...] = ()
    nullable: bool = False
    fill: str | None = None
    """The bytes of the fill, in hexadecimal."""
    major: int = 0
    """The axis that is stored first."""
    inner: tuple[int | None, ...] = ()
    """The shape of a row, for kinds that store a row as one cell."""
    sparse: str | None = None
    """The dtype of a sparse tensor's column numbers."""


class Kind(ABC):
    """Values here have their axes in stored order, with a scalar as one row."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.dtype = parse_dtype(spec.dtype)
        self.fill_bytes = bytes.fromhex(spec.fill or "")

    @cached_property
    def formats(self) -> Mapping[str, CellFormat]:
        formats = self._formats()
        if self.spec.nullable:
            formats[PRESENT] = CellFormat((np.dtype(bool),), fill=bytes([self.fill is not None]))
        return formats

    @cached_property
    def fill(self) -> Any:
        """The value of a cell never written, if one was given."""
        if self.spec.fill is None:
            return None
        if self.dtype.kind != "O":
            return np.frombuffer(self.fill_bytes, dtype=self.dtype)[0]
        text = self.spec.dtype == "string"
        return self.fill_bytes.decode(errors="surrogatepass") if text else self.fill_bytes

    def lower(self, block: Column) -> dict[str, Cells]:
        """Check and convert a block that `accept` gave."""
        nulls = self._nulls(block)
        if not self.spec.nullable:
            if nulls is not None and nulls.any():
                raise SchemaError("a value is missing; fill it in, or create it with nullable=True")
            return self._lower(block, None)
        present = np.ones(self.grid_shape(block)[0], dtype=bool) if nulls is None else ~nulls
        return {**self._lower(block, None if present.all() else nulls), PRESENT: present}

    def assemble(self, cells: Mapping[str, Any]) -> Column:
        return self._assemble(cells, ~cells[PRESENT] if self.spec.nullable else None)

    def grid_shape(self, values: Column) -> tuple[int, ...]:
        """The lengths of the axes that cells lie on."""
        return (len(values),) if self.spec.inner else tuple(values.shape)

    @abstractmethod
    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Column:
        """Users' values as something to index by rows, without converting their bulk yet."""

    @abstractmethod
    def row_sizes(self, values: Column) -> int | Ints:
        """About how many bytes each row needs on its way to storage."""

    def _nulls(self, block: Column) -> Array | None:
        return null_rows(block)

    @abstractmethod
    def _formats(self) -> dict[str, CellFormat]: ...

    @abstractmethod
    def _lower(self, block: Column, nulls: Array | None) -> dict[str, Cells]: ...

    @abstractmethod
    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Column: ...


def mask_rows(array: Array, nulls: Array | None) -> Array:
    if nulls is None:
        return array
    mask = np.empty(array.shape, dtype=bool)
    mask.T[...] = nulls
    return np.ma.MaskedArray(array, mask=mask)


def require_whole_rows(missing: Array) -> None:
    if not missing.all():
        raise SchemaError("a row is partly missing; give all of a row or none of it")
