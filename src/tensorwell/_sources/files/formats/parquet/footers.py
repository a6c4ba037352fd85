"""What Parquet footers say of sizes and nulls."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorwell._sources.arrow.types import arrow_leaves, pyarrow
from tensorwell._sources.files.tables.row_groups import Group

# What a string costs beyond its letters, once it is a Python object.
_OBJECT_BYTES = 56


class Footer(NamedTuple):
    """`nulls` are the fields known to hold one. Statistics do not settle the `doubtful` columns."""

    schema: Any
    groups: list[Group]
    nulls: set[str]
    doubtful: dict[str, int]
    int96: set[str]
    texts: dict[str, int]
    """The plain columns of text, with their numbers."""


def read_footer(parquet: Any, file: int) -> Footer:
    metadata, schema = parquet.metadata, parquet.schema_arrow
    footer = Footer(schema, [], set(), defaultdict(int), set(), {})
    homes = list(_leaf_columns(schema, [path[0] for path in parquet.reader.column_paths]))
    columns = [metadata.schema.column(index) for index in range(len(homes))]
    footer.int96.update(
        h[0] for h, c in zip(homes, columns, strict=True) if c.physical_type == "INT96"
    )
    pa = pyarrow()
    plain = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    texts = {column.name for column in schema if column.type in plain}
    footer.texts.update((home[0], index) for index, home in enumerate(homes) if home[0] in texts)
    optional = [column.max_definition_level > 0 for column in columns]
    for number in range(metadata.num_row_groups):
        group, size = metadata.row_group(number), 0
        for index, (column, leaf, width) in enumerate(homes if group.num_rows else ()):
            chunk = group.column(index)
            size += chunk.num_values * width
            size += chunk.total_uncompressed_size if width == _OBJECT_BYTES else 0
            if leaf is None:
                continue
            statistics = chunk.statistics
            known = statistics is not None and statistics.has_null_count
            nulls = 0 if not optional[index] else statistics.null_count if known else None
            # In a list, an empty row and a null item count as nulls too.
            if nulls is None or (nulls and leaf.shape) or _needs_values(leaf):
                footer.doubtful[column] += chunk.total_uncompressed_size
            if nulls != 0:
                footer.nulls.add(".".join(leaf.path))
        footer.groups.append(Group(file, number, group.num_rows, size))
    return footer


def _needs_values(leaf: Any) -> bool:
    """Whether only its values tell if the leaf has an array form."""
    whole_decimal = getattr(leaf.type, "scale", None) == 0 and leaf.type.precision > 18
    return bool(whole_decimal or None in leaf.shape[1:])


def _leaf_columns(schema: Any, tops: list[str]) -> Iterator[tuple[str, Any, int]]:
    """For each of Parquet's columns: its top column, its leaf if it has one, and a value's size."""
    pa, position = pyarrow(), 0
    for column in schema:
        for leaf in arrow_leaves([column]):
            count = _column_count(leaf.type)
            text = pa.types.is_fixed_size_binary(leaf.type) or not pa.types.is_primitive(leaf.type)
            width = _OBJECT_BYTES if text else max(1, getattr(leaf.type, "bit_width", 8) // 8)
            for _ in range(count):
                yield tops[position], leaf if count == 1 else None, width
                position += 1


def _column_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_column_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
