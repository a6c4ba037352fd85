"""Whatever can be ingested or exported, in the form that files have: workspaces of sources."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensorwell._core.support.names import suggest
from tensorwell._core.values.coerce import is_instance
from tensorwell._core.values.columns import Batch
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Field, check_row_sizes
from tensorwell._db.handles.handle import Handle
from tensorwell._db.ingest.stored import stored_contents
from tensorwell._sources import as_source
from tensorwell._sources.arrow.types import time_zones
from tensorwell._sources.files import is_location, open_contents
from tensorwell._sources.files.common.source import Contents, FileSource
from tensorwell.errors import FormatError, SchemaError, UnknownNameError


class _Choice:
    """Names and patterns. Each matches a whole path, or that name in every workspace."""

    def __init__(self, fields: Any, option: str = "fields") -> None:
        self._option = option
        several = isinstance(fields, list | tuple | set | frozenset)
        self.wanted: list[Any] = list(fields) if several else [fields]
        if not self.wanted or not all(isinstance(name, str | re.Pattern) for name in self.wanted):
            raise SchemaError(f"{option} is {fields!r:.80}; give one or more names or re.Patterns.")
        self._names = {name for name in self.wanted if isinstance(name, str)}
        self._patterns = [name for name in self.wanted if not isinstance(name, str)]

    def has(self, path: str) -> bool:
        names = path, path.rpartition("/")[2]
        return any(n in self._names or any(p.fullmatch(n) for p in self._patterns) for n in names)

    def __call__(self, paths: list[str]) -> list[str]:
        """A picker for a source, which may show only some of the names that there are."""
        chosen = list(filter(self.has, paths))
        if not chosen:
            self.check(paths)
        return chosen

    def check(self, paths: list[str]) -> None:
        known = {*paths, *(path.rpartition("/")[2] for path in paths)}
        for name in self.wanted:
            if not (name in known if isinstance(name, str) else any(map(name.fullmatch, known))):
                text = getattr(name, "pattern", name)
                raise UnknownNameError(
                    f"{self._option}: nothing is named {text!r}; {suggest(text, paths)}"
                )


class _Exclusion(_Choice):
    """All but what is named."""

    def __init__(self, names: Any) -> None:
        super().__init__(names, "exclude")
        self._dropped: list[str] = []

    def has(self, path: str) -> bool:
        return not super().has(path)

    def __call__(self, paths: list[str]) -> list[str]:
        chosen = list(filter(self.has, paths))
        self._dropped += filter(super().has, paths)
        if len(chosen) == len(paths):
            self.check(paths)
        return chosen

    def check(self, paths: list[str]) -> None:
        # A source no longer shows what its picker left out.
        super().check([*self._dropped, *paths])


def contents_of(
    source: Any,
    *,
    fields: Any = None,
    exclude: Any = None,
    along: Any = None,
    with_labels: bool = True,
    **options: Any,
) -> Contents:
    """The chosen fields of `source`. `with_labels` keeps the annotations of their dimensions.

    Raises if one of them has no array form, so that nothing is dropped in silence.
    """
    if fields is not None and exclude is not None:
        raise SchemaError("Both fields= and exclude= are given; give one of them.")
    choice = None if fields is None else _Choice(fields)
    choice = choice if exclude is None else _Exclusion(exclude)
    options = {name: value for name, value in options.items() if name != "format" or value}
    if is_location(source):
        contents = open_contents(source, along=along, fields=choice, **options)
    elif options:
        raise SchemaError(
            f"{', '.join(options)} cannot apply to a {type(source).__name__}; it is no file."
        )
    elif isinstance(source, Handle):
        contents = stored_contents(source, along, choice)
    elif hasattr(source, "schema") and hasattr(source, "keep") and not hasattr(source, "read"):
        contents = {"": _DatasetRows(source, along)}
    else:
        source = _with_named_index(source)
        rows = _Rows(as_source(source, along=along, fields=choice))
        rows.field_attrs = {name: {"timezone": zone} for name, zone in _zones(source).items()}
        contents = {"": rows}
    if along is not None and (is_location(source) or isinstance(source, Handle)):
        known = [table.row_dim or "rows" for table in contents.values() if table.schema]
        if along not in known:
            raise UnknownNameError(
                f"along={along!r} is no row dimension here; {suggest(along, known)}"
            )
    if choice is not None:
        contents = _narrowed(contents, choice, with_labels)
    for table in contents.values():
        for part in table.constants.values():
            check_row_sizes(part.schema)
        for part in (table, *table.annotations.values()):
            check_row_sizes(part.schema)
            if part.unreadable:
                reasons, name = list(part.unreadable.values())[:3], next(iter(part.unreadable))
                rest = f"To take all the rest, give exclude=[{name!r}]."
                raise FormatError(" ".join(reasons if fields is not None else [*reasons, rest]))
    return contents


def _with_named_index(source: Any) -> Any:
    """A DataFrame's index is data once it has a name, as after `set_index` or `groupby`."""
    if not is_instance(source, "pandas", "DataFrame"):
        return source
    levels = [
        level
        for level, name in enumerate(source.index.names)
        if name is not None and name not in source.columns
    ]
    return source.reset_index(levels) if levels else source


def _zones(source: Any) -> dict[str, str]:
    if is_instance(source, "pyarrow", "Table", "RecordBatch"):
        return time_zones(source.schema)
    if is_instance(source, "pandas", "DataFrame"):
        dtypes = source.dtypes.items()
        return {str(name): str(dtype.tz) for name, dtype in dtypes if getattr(dtype, "tz", None)}
    return {}


def _narrowed(contents: Contents, choice: _Choice, with_labels: bool) -> Contents:
    seen: list[str] = []

    def chosen(table: FileSource, place: str) -> set[str]:
        paths = {n: f"{place}/{n}" if place else n for n in (*table.schema, *table.unreadable)}
        seen.extend(paths.values())
        return {name for name, path in paths.items() if choice.has(path)}

    def keep(table: FileSource, names: set[str]) -> bool:
        for members in (table.schema, table.unreadable, table.axes, table.images):
            for name in set(members) - names:
                del members[name]
        return bool(names)

    narrowed = {}
    for place, table in contents.items():
        has_rows = keep(table, chosen(table, place))
        used = {dim for axes in table.axes.values() for dim in axes} if with_labels else set()
        table.constants = {n: c for n, c in table.constants.items() if chosen(c, place)}
        table.annotations = {
            dim: labels
            for dim, labels in table.annotations.items()
            if keep(labels, chosen(labels, place) or (set(labels.schema) if dim in used else set()))
        }
        if has_rows or table.constants or table.annotations:
            narrowed[place] = table
    choice.check(seen)
    if not narrowed:
        raise SchemaError("Every field is left out; keep at least one.")
    return narrowed


class _Rows(FileSource):
    def __init__(self, source: Any) -> None:
        super().__init__((), source.schema, len(source))
        self.unreadable = dict(getattr(source, "unreadable", {}))
        self._source = source

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        batch: Batch = self._source.read(rows, fields)
        return batch

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        return int(self._source.weigh(rows, fields))


class _DatasetRows(_Rows):
    def __init__(self, dataset: Any, along: Any) -> None:
        schema = dataset.schema
        if not isinstance(schema, Mapping) or not all(
            isinstance(f, Field) for f in schema.values()
        ):
            raise SchemaError(
                "The dataset's batches are tuples or are nested by offset, so its fields have no "
                "names of their own; map it to a dict of arrays first."
            )
        if along is not None:
            raise SchemaError(f"along is {along!r}, but a dataset has only its rows.")
        super().__init__(dataset)

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        batch: Batch = self._source.keep(*fields)[rows]
        return batch

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        return int(self._source._weigh(rows))
