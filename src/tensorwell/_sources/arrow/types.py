"""The fields that an Arrow schema holds.

A struct gives one field for each member, under a dotted name. Lists give further axes.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorwell._model.field import BYTES, STRING
from tensorwell._util.arguments import suggest
from tensorwell._util.arrays import DType
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError, UnknownNameError

_ITEM_MASKS = b"tensorwell.item_masks"
# The periods that pandas counts from 1970 as NumPy does, under their old and new names.
_PERIOD_UNITS = {
    **dict.fromkeys(["Y-DEC", "A-DEC"], "Y"),
    **dict.fromkeys(["h", "H"], "h"),
    **dict.fromkeys(["min", "T"], "m"),
    **dict.fromkeys(["s", "S"], "s"),
    **{unit: unit for unit in ("M", "D", "ms", "us", "ns")},
}


class ArrowLeaf(NamedTuple):
    """One field of an Arrow schema. `path` is its column, then the struct members on the way."""

    path: tuple[str, ...]
    type: Any
    shape: tuple[int | None, ...]
    nullable: bool
    #: Which half this is of a list whose null items are marked in a second field.
    half: Literal["values", "mask"] | None = None
    #: The frequency, if the values count pandas periods.
    period: str | None = None

    @property
    def dtype(self) -> DType | None:
        if self.period is None:
            return dtype_of(self.type)
        return (
            np.dtype(f"M8[{_PERIOD_UNITS[self.period]}]") if self.period in _PERIOD_UNITS else None
        )


@cache
def pyarrow() -> Any:
    return require("pyarrow", "parquet", "Arrow or Parquet data")


def arrow_leaves(schema: Any) -> Iterator[ArrowLeaf]:
    for column in schema:
        metadata = column.metadata or {}
        masked = json.loads(metadata[_ITEM_MASKS]) if _ITEM_MASKS in metadata else ()
        period = _period(column.type, metadata)
        for leaf in _leaves(
            ArrowLeaf((column.name,), column.type, (), column.nullable, None, period)
        ):
            if leaf.shape and ".".join(leaf.path) in masked:
                yield leaf._replace(half="values")
                yield leaf._replace(
                    path=(*leaf.path, "is_null"), type=pyarrow().bool_(), half="mask"
                )
            else:
                yield leaf


def checked_item_masks(given: Any, schemas: Sequence[Any]) -> list[str]:
    """The option `item_masks`, as names of list fields."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise SchemaError(f"item_masks is {given!r:.80}; give the names of columns of lists.")
    if names:
        lists = {".".join(x.path): None for s in schemas for x in arrow_leaves(s) if x.shape}
        for name in (name for name in names if name not in lists):
            raise UnknownNameError(
                f"item_masks: no column of lists is named {name!r}; {suggest(name, lists)}"
            )
    return sorted(names)


def with_item_masks(schema: Any, names: Sequence[str]) -> Any:
    """`schema`, with a note on its columns that gives each of `names` a field for its nulls."""
    if not names:
        return schema
    note = {_ITEM_MASKS: json.dumps(names)}
    columns = [
        column.with_metadata(note)
        if any(f"{name}.".startswith(f"{column.name}.") for name in names)
        else column
        for column in schema
    ]
    return pyarrow().schema(columns, metadata=schema.metadata)


def time_zones(schema: Any) -> dict[str, str]:
    """The zone of each time field that has one. The values themselves are in UTC."""
    leaves = arrow_leaves(schema)
    return {".".join(leaf.path): leaf.type.tz for leaf in leaves if getattr(leaf.type, "tz", None)}


def _period(kind: Any, metadata: dict[bytes, bytes]) -> str | None:
    # Arrow knows the type only in a process in which pandas has registered it.
    if getattr(kind, "extension_name", None) == "pandas.period":
        return str(kind.freq)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def is_list(kind: Any) -> bool:
    pa = pyarrow()
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not pa.types.is_map(kind)


def _leaves(leaf: ArrowLeaf) -> Iterator[ArrowLeaf]:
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
            yield from _leaves(
                ArrowLeaf((*leaf.path, member.name), member.type, leaf.shape, nullable)
            )
    elif is_list(kind):
        shape = (*leaf.shape, getattr(kind, "list_size", None))
        yield from _leaves(leaf._replace(type=kind.value_type, shape=shape))
    else:
        yield leaf


def dtype_of(kind: Any) -> DType | None:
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


def is_coded_text(kind: Any) -> bool:
    """Whether it is a dictionary of strings or bytes."""
    pa = pyarrow()
    texts = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return bool(pa.types.is_dictionary(kind) and kind.value_type in texts)
