"""pandas and Arrow tables."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tensorwell._core.source import Source
from tensorwell._core.values.coerce import is_instance
from tensorwell._sources.arrow.columns import arrow_fields
from tensorwell._sources.arrow.types import pyarrow
from tensorwell._sources.memory.array_dict import ArrayDict
from tensorwell._sources.memory.table_columns import open_arrow_field, open_table_column
from tensorwell._sources.picking import Picker, picked
from tensorwell.errors import SchemaError


def is_table(obj: Any) -> bool:
    return is_instance(obj, "pandas", "DataFrame") or hasattr(obj, "__arrow_c_stream__")


def table_source(table: Any, fields: Picker | None) -> Source:
    """Columns with no array form are left out, unless they are asked for or are all there is."""
    if is_instance(table, "pandas", "DataFrame"):
        return _pandas_source(table, fields)
    try:
        table = pyarrow().table(table)
    except (TypeError, ValueError) as error:
        raise SchemaError(
            f"A {type(table).__name__} is not a table ({error}); put it in a dict, under a name."
        ) from None
    schema, unreadable = arrow_fields(table)
    names = picked([*schema, *unreadable], fields)
    arrays = {n: open_arrow_field(table, n, schema[n]) for n in names if n in schema}
    return _source(arrays, unreadable)


def _pandas_source(frame: Any, fields: Picker | None) -> Source:
    names = [str(label) for label in frame.columns]
    places = {name: place for place, name in enumerate(names)}
    counts = Counter(names)
    arrays, unreadable = {}, {}
    for name in picked(places, fields):
        if counts[name] > 1:
            raise SchemaError(f"Two columns are named {name!r}; rename one, or leave both out.")
        try:
            arrays[name] = open_table_column(name, frame.iloc[:, places[name]])
        except SchemaError as error:
            unreadable[name] = str(error)
    return _source(arrays, unreadable)


def _source(arrays: Mapping[str, Any], unreadable: Mapping[str, str]) -> Source:
    if not arrays:
        raise SchemaError(" ".join(unreadable.values()))
    return ArrayDict(arrays, unreadable)
