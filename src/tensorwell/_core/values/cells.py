"""The two forms that every kind of tensor lowers to: cells of one size, or of varying size."""

from typing import NamedTuple, TypeAlias

import numpy as np

from tensorwell._core.values.dtypes import Array, DType, Ints


class Packed(NamedTuple):
    """A grid of varying cells in C order. Cell `i` is `offsets[i]:offsets[i + 1]` of each plane.

    In a sparse grid a cell is a whole row, and the planes are its columns and its values.
    """

    shape: tuple[int, ...]
    offsets: Ints
    planes: tuple[Array, ...]


Cells: TypeAlias = Array | Packed


class CellFormat(NamedTuple):
    """How one column of a tensor is stored. `fill` is the bytes of a cell never written."""

    planes: tuple[DType, ...]
    form: str = "fixed"  # or "variable" or "sparse"
    fill: bytes = b""
    codec: str = "none"
    chunks: tuple[int, ...] = ()


def as_bytes(array: Array) -> Array:
    """The bytes in C order: a view where the array is contiguous, and otherwise a copy."""
    return array.ravel().view(np.uint8)
