"""Arrow types and data as fields and columns.

A struct gives one field for each member, under a dotted name. Lists give further axes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tensorwell._core.columns import Batch, Column, concat_rows
from tensorwell._core.dtypes import BYTES, STRING, Array, DType, Ints
from tensorwell._core.extras import require
from tensorwell._core.field import Field
from tensorwell._core.ragged import Ragged
from tensorwell._core.ranges import offsets_of
from tensorwell.errors import FormatError


class Leaf(NamedTuple):
    """One field of an Arrow schema. `path` is its column, then the struct members on the way."""

    path: tuple[str, ...]
    type: Any
    shape: tuple[int | None, ...]
    nullable: bool


class NoArrayFormError(FormatError):
    """A column's values do not fit any kind of tensor."""


@cache
def pyarrow() -> Any:
    return require("pyarrow", "parquet", "Reading Arrow or Parquet data")


def arrow_fields(
    data: Any, nullable: Collection[str] | None = None
) -> tuple[dict[str, Field], dict[str, str]]:
    """The fields of an Arrow table, record batch or schema, and why the others have no array form.

    Arrow declares nearly everything nullable, so given data, only the fields that hold a null are.
    Given a schema, those named in `nullable` are, or else those declared so.
    """
    has_data = not isinstance(data, pyarrow().Schema)
    fields: dict[str, Field] = {}
    unreadable: dict[str, str] = {}
    for leaf in arrow_leaves(data.schema if has_data else data):
        name = ".".join(leaf.path)
        dtype = _dtype(leaf.type)
        if name in fields or name in unreadable:
            fields.pop(name, None)
            unreadable[name] = f"Two columns are named {name!r}; rename one, or leave both out."
        elif dtype is None:
            unreadable[name] = str(_no_form(name, f"its type is {leaf.type}"))
        elif has_data:
            try:
                nulls = [_inspect(chunk, leaf, dtype) for chunk in _chunks(data, leaf)]
                fields[name] = Field(dtype, leaf.shape, nullable=any(nulls))
            except NoArrayFormError as error:
                unreadable[name] = str(error)
        else:
            nulls = [leaf.nullable if nullable is None else name in nullable]
            fields[name] = Field(dtype, leaf.shape, nullable=any(nulls))
    return fields, unreadable


def arrow_columns(data: Any, fields: Mapping[str, Field]) -> Batch:
    """The given fields of a table or record batch. A column may be a read-only view of `data`."""
    leaves = {".".join(leaf.path): leaf for leaf in arrow_leaves(data.schema)}
    return {
        name: concat_rows([_column(c, leaves[name], field) for c in _chunks(data, leaves[name])])
        for name, field in fields.items()
    }


def arrow_leaves(schema: Any) -> Iterator[Leaf]:
    for column in schema:
        yield from _leaves(Leaf((column.name,), column.type, (), column.nullable))


def time_zones(schema: Any) -> dict[str, str]:
    """The zone of each time field that has one. The values themselves are in UTC."""
    leaves = arrow_leaves(schema)
    return {".".join(leaf.path): leaf.type.tz for leaf in leaves if getattr(leaf.type, "tz", None)}


def _no_form(name: str, why: str) -> NoArrayFormError:
    return NoArrayFormError(
        f"The column {name!r} has no array form: {why}; leave it out with fields=, or convert it."
    )


def _is_list(kind: Any) -> bool:
    pa = pyarrow()
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not pa.types.is_map(kind)


def _leaves(leaf: Leaf) -> Iterator[Leaf]:
    pa, kind = pyarrow(), leaf.type
    if isinstance(kind, pa.FixedShapeTensorType):
        if list(kind.permutation or ()) != sorted(kind.permutation or ()):
            yield leaf
        else:
            yield from _leaves(
                leaf._replace(type=kind.value_type, shape=(*leaf.shape, *kind.shape))
            )
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(leaf._replace(type=kind.storage_type))
    elif isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        yield from _leaves(leaf._replace(type=kind.value_type))
    elif isinstance(kind, pa.StructType) and kind.num_fields:
        for member in kind:
            nullable = leaf.nullable or member.nullable
            yield from _leaves(Leaf((*leaf.path, member.name), member.type, leaf.shape, nullable))
    elif _is_list(kind):
        shape = (*leaf.shape, getattr(kind, "list_size", None))
        yield from _leaves(leaf._replace(type=kind.value_type, shape=shape))
    else:
        yield leaf


def _dtype(kind: Any) -> DType | None:
    pa = pyarrow()
    types = pa.types
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return STRING
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return BYTES
    if types.is_decimal(kind):
        # Whole decimals are usually keys, which a float would change.
        return np.dtype(np.int64 if kind.scale == 0 else np.float64)
    if types.is_fixed_size_binary(kind):
        return BYTES
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_time(kind) or types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    return None


def _chunks(data: Any, leaf: Leaf) -> Sequence[Any]:
    column = data.column(leaf.path[0])
    return getattr(column, "chunks", [column]) or [column.combine_chunks()]


@cache
def _compute() -> Any:
    return require("pyarrow.compute", "parquet", "Reading Arrow or Parquet data")


def _flatten(array: Any, leaf: Leaf) -> tuple[Any, list[Ints], Array | None]:
    """The leaf's values, without those of null lists; each list's size by row; the null rows."""
    pa, name, members = pyarrow(), ".".join(leaf.path), iter(leaf.path[1:])
    sizes: list[Ints] = []
    nulls: Array | None = None
    while True:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(kind, pa.DictionaryType):
            array = array.dictionary_decode()
        elif isinstance(kind, pa.RunEndEncodedType):
            array = _compute().run_end_decode(array)
        elif isinstance(kind, pa.StructType):
            array = _compute().struct_field(array, [kind.get_field_index(next(members))])
        elif not _is_list(kind):
            return array, sizes, nulls
        else:
            if array.null_count and sizes:
                raise _no_form(name, "its lists hold null lists")
            if array.null_count:
                nulls = array.is_null().to_numpy(zero_copy_only=False)
            sizes.append(_list_sizes(array, sizes, nulls, name))
            array = array.flatten()


def _list_sizes(lists: Any, outer: list[Ints], nulls: Array | None, name: str) -> Ints:
    fixed = getattr(lists.type, "list_size", None)
    if fixed is not None:
        sizes = np.full(len(outer[0] if outer else lists), fixed, np.int64)
        return sizes if nulls is None else sizes * ~nulls
    lengths: Ints = _compute().list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if not outer:
        return lengths
    counts = np.prod(outer, axis=0)
    sizes = np.zeros(len(counts), np.int64)
    sizes[counts > 0] = lengths[offsets_of(counts)[:-1][counts > 0]]
    if (np.repeat(sizes, counts) != lengths).any():
        raise _no_form(name, "the lists within one row differ in length")
    return sizes


def _check_items(values: Any, leaf: Leaf, dtype: DType) -> None:
    if values.null_count and None in leaf.shape and dtype.kind != "O":
        raise _no_form(".".join(leaf.path), "its lists hold null items")


def _inspect(chunk: Any, leaf: Leaf, dtype: DType) -> bool:
    """Whether the chunk has nulls. Raises if its values have no array form."""
    types = pyarrow().types
    if types.is_dictionary(chunk.type) and not leaf.shape and not chunk.dictionary.null_count:
        return bool(chunk.null_count)
    values, _, nulls = _flatten(chunk, leaf)
    _check_items(values, leaf, dtype)
    if types.is_decimal(values.type) and dtype.kind == "i":
        _values(values, dtype, ".".join(leaf.path))
    return nulls is not None or bool(values.null_count)


def _values(array: Any, dtype: DType, name: str) -> Array:
    """A flat Arrow array as `dtype`. A null is None among objects, and anything among numbers."""
    pa = pyarrow()
    if not len(array) or pa.types.is_null(array.type):
        return np.full(len(array), None if dtype.kind == "O" else 0).astype(dtype)
    if dtype.kind == "O":
        if array.type in (pa.string_view(), pa.binary_view()):
            array = array.cast(pa.large_string() if dtype.metadata == STRING.metadata else "binary")
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(array.type):
        return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False), dtype)
    if pa.types.is_decimal(array.type):
        try:
            # Arrow's direct cast can miss the nearest float; parsing the digits does not.
            array = array.cast(pa.string()).cast(pa.from_numpy_dtype(dtype))
        except pa.ArrowInvalid:
            raise _no_form(name, "its whole decimals exceed int64") from None
    stored = _dtype(array.type)
    assert stored is not None
    width = array.type.byte_width
    raw = stored if stored.itemsize == width else np.dtype(f"i{width}")
    values = np.frombuffer(array.buffers()[1], raw, len(array), array.offset * width)
    return values.astype(stored, copy=False).astype(dtype, copy=False)


def _column(chunk: Any, leaf: Leaf, field: Field) -> Column:
    name, count = ".".join(leaf.path), len(chunk)
    is_number = field.dtype.kind in "iuf" and not field.nullable and not chunk.null_count
    if is_number and chunk.type == pyarrow().from_numpy_dtype(field.dtype):
        return chunk.to_numpy()  # the usual column of a wide table, without the detours
    array, sizes, nulls = _flatten(chunk, leaf)
    if (nulls is not None or array.null_count) and not field.nullable:
        raise FormatError(
            f"The column {name!r} holds a null, though its metadata says it has none."
        )
    _check_items(array, leaf, field.dtype)
    values = _values(array, field.dtype, name)
    if field.ragged:
        if not sizes:  # a file in which the column has only nulls, and so no type
            absent = np.zeros((count, len(field.shape)))
            return Ragged(values[:0], absent, nulls=np.ones(count, bool))
        shapes = np.stack(sizes, axis=1)
        if len(sizes) < len(field.shape):  # a list of fixed-shape tensors
            tail = np.tile(np.array(field.shape[len(sizes) - 1 :]), (count, 1))
            shapes = np.hstack([shapes[:, :-1], tail])
        if field.nullable and nulls is None:
            nulls = np.zeros(count, bool)
        return Ragged(values, shapes, nulls=nulls)
    shape = (count, *(size or 0 for size in field.shape))
    if not field.nullable:
        return values.reshape(shape)
    missing = array.is_null().to_numpy(zero_copy_only=False)
    if len(values) < prod(shape):
        present = np.zeros(shape, bool)
        present[slice(0) if nulls is None else ~nulls] = True
        kept, kept_missing = values, missing
        values, missing = np.empty(shape, field.dtype), ~present
        if sizes:
            values[present], missing[present] = kept, kept_missing
    if field.dtype.kind == "O":
        return values.reshape(shape)
    if missing.any():
        values = np.where(missing, np.zeros((), field.dtype), values)
    return np.ma.MaskedArray(values.reshape(shape), mask=missing.reshape(shape))
