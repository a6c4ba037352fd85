"""Element types and their names, and what one field of a row looks like."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tensorwell._model.limits import MAX_ROW_BYTES
from tensorwell._util.arrays import DType
from tensorwell.errors import SchemaError

# Both equal `object`. The metadata, which h5py also understands, tells them apart.
STRING: DType = np.dtype(object, metadata={"vlen": str})
BYTES: DType = np.dtype(object, metadata={"vlen": bytes})


def _element_type(dtype: DType) -> Any:
    return dtype.metadata.get("vlen") if dtype.metadata else None


def parse_dtype(spec: Any) -> DType:
    """The native-order dtype that `spec` names. Every form of text gives `STRING` or `BYTES`."""
    if isinstance(spec, str) and spec in ("string", "bytes"):
        return STRING if spec == "string" else BYTES
    if isinstance(spec, str) and spec == "bfloat16":
        import ml_dtypes

        bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    try:
        dtype: DType | None = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None:
        element = _element_type(dtype)
        if dtype.kind == "S" or element is bytes:
            return BYTES
        if dtype.kind in "UT" or element is str:
            return STRING
        if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
            raise SchemaError(f"The dtype {spec!r} has no unit; give one, as in '{dtype}[ns]'.")
        if dtype.name == "bfloat16":
            return dtype
        if dtype.kind in "biufcmM":
            return np.dtype(dtype.newbyteorder("=").str)
    raise SchemaError(
        f"The dtype {spec!r} is not supported; use bool, an int, uint, float or complex type, "
        "'bfloat16', datetime64 or timedelta64 with a unit, 'string' or 'bytes'."
    )


def dtype_name(dtype: DType) -> str:
    """The name that `parse_dtype` reads back. An object dtype of unknown contents is 'object'."""
    if dtype.kind != "O":
        return dtype.name
    return {str: "string", bytes: "bytes"}.get(_element_type(dtype), "object")


def check_portable(dtype: DType) -> None:
    """C's long double has 64, 80 or 128 bits by platform, and its bytes do not say which."""
    if dtype.itemsize > {"f": 8, "c": 16}.get(dtype.kind, dtype.itemsize):
        narrow = "float64" if dtype.kind == "f" else "complex128"
        raise SchemaError(
            f"{dtype} is a long double, which other kinds of machine would misread; use {narrow}"
        )


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field:
    """The dtype and the shape of one row of a field. Immutable, and equal to a like one.

    Args:
        dtype: A NumPy dtype, `"bfloat16"`, `"string"` or `"bytes"`. The last two are kept as
            `object`, and `type_name` tells them apart.
        shape: The shape of a row, with `None` for an axis whose length differs from row to row.
        sparse: Whether a batch is a `scipy.sparse.csr_array`.
        nullable: Whether a row may be missing.
    """

    dtype: DType
    shape: tuple[int | None, ...]
    sparse: bool
    nullable: bool

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int | None] = (),
        *,
        sparse: bool = False,
        nullable: bool = False,
    ) -> None:
        try:
            sizes = tuple(None if size is None else operator.index(size) for size in shape)
        except TypeError:
            sizes = None
        if sizes is None or any(size and size < 0 for size in sizes):
            raise SchemaError(
                f"A field's shape is {shape!r}; give a tuple of ints, with None for a ragged axis."
            )
        opaque = dtype is object or (isinstance(dtype, np.dtype) and dtype_name(dtype) == "object")
        object.__setattr__(self, "dtype", np.dtype(object) if opaque else parse_dtype(dtype))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "sparse", bool(sparse))
        object.__setattr__(self, "nullable", bool(nullable))

    @property
    def type_name(self) -> str:
        """The dtype's name: "uint8", "datetime64[ns]", "string", "bytes" and so on."""
        return dtype_name(self.dtype)

    @property
    def ragged(self) -> bool:
        """Whether the shape differs from row to row."""
        return None in self.shape

    @property
    def row_bytes(self) -> int | None:
        """The bytes in one row, or None where that differs from row to row."""
        if self.ragged or self.sparse or self.dtype.kind == "O":
            return None
        return self.dtype.itemsize * prod(size or 0 for size in self.shape)

    def _key(self) -> tuple[object, ...]:
        return self.type_name, self.shape, self.sparse, self.nullable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        flags = "".join(f", {flag}=True" for flag in ("sparse", "nullable") if getattr(self, flag))
        return f"Field({self.type_name!r}, {self.shape}{flags})"


Schema: TypeAlias = Mapping[str, Field]


def check_row_sizes(schema: Mapping[Any, Field]) -> None:
    """Rows are read whole. A small file can declare one that no machine could hold."""
    for name, field in schema.items():
        cells = prod(size or 1 for size in field.shape)
        if not field.sparse and (size := cells * field.dtype.itemsize) > MAX_ROW_BYTES:
            raise SchemaError(
                f"A row of {name!r}, {field}, takes {size / 2**30:,.1f} GiB, and the limit is "
                f"{MAX_ROW_BYTES >> 30} GiB; take the rows along another axis, with along=, or "
                "leave it out with fields=."
            )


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
