"""What every kind of tensor does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwell._model.columns import Rows, null_rows
from tensorwell._model.field import parse_dtype
from tensorwell._util.arrays import Array, DType, Ints
from tensorwell._util.locks import cached_property
from tensorwell.errors import SchemaError

VALUES = "values"
PRESENT = "present"
"""The column of a nullable tensor that has one flag per row."""


class PackedCells(NamedTuple):
    """A grid of varying cells in C order. Cell `i` is `offsets[i]:offsets[i + 1]` of each plane.

    In a sparse grid a cell is a whole row, and the planes are its columns and its values.
    """

    shape: tuple[int, ...]
    offsets: Ints
    planes: tuple[Array, ...]


Cells: TypeAlias = Array | PackedCells


class CellFormat(NamedTuple):
    """How one column of a tensor is stored. `fill` is the bytes of a cell never written."""

    planes: tuple[DType, ...]
    form: str = "fixed"  # or "variable" or "sparse"
    fill: bytes = b""
    codec: str = "none"
    chunks: tuple[int, ...] = ()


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

    def lower(self, block: Rows) -> dict[str, Cells]:
        """Check and convert a block that `accept` gave."""
        nulls = self._nulls(block)
        if not self.spec.nullable:
            if nulls is not None and nulls.any():
                raise SchemaError("a value is missing; fill it in, or create it with nullable=True")
            return self._lower(block, None)
        present = np.ones(self.grid_shape(block)[0], dtype=bool) if nulls is None else ~nulls
        return {**self._lower(block, None if present.all() else nulls), PRESENT: present}

    def assemble(self, cells: Mapping[str, Any]) -> Rows:
        return self._assemble(cells, ~cells[PRESENT] if self.spec.nullable else None)

    def grid_shape(self, values: Rows) -> tuple[int, ...]:
        """The lengths of the axes that cells lie on."""
        return (len(values),) if self.spec.inner else tuple(values.shape)

    @abstractmethod
    def accept(self, values: Any, row_shape: tuple[int, ...] = ()) -> Rows:
        """Users' values as something to index by rows, without converting their bulk yet."""

    @abstractmethod
    def row_sizes(self, values: Rows) -> int | Ints:
        """About how many bytes each row needs on its way to storage."""

    def _nulls(self, block: Rows) -> Array | None:
        return null_rows(block)

    @abstractmethod
    def _formats(self) -> dict[str, CellFormat]: ...

    @abstractmethod
    def _lower(self, block: Rows, nulls: Array | None) -> dict[str, Cells]: ...

    @abstractmethod
    def _assemble(self, cells: Mapping[str, Any], nulls: Array | None) -> Rows: ...


def mask_rows(array: Array, nulls: Array | None) -> Array:
    if nulls is None:
        return array
    mask = np.empty(array.shape, dtype=bool)
    mask.T[...] = nulls
    return np.ma.MaskedArray(array, mask=mask)


def require_whole_rows(missing: Array) -> None:
    if not missing.all():
        raise SchemaError("a row is partly missing; give all of a row or none of it")
