"""The workspace that Ray's workers append to, and its tensors where files disagree on a field."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tensorwell._api.contents import contents_of
from tensorwell._api.database import Workspace
from tensorwell._api.ingest import DEFAULT_DIM
from tensorwell._api.ingest.target import tensor_name
from tensorwell._db.state.snapshot import check_name
from tensorwell._loader.executors.ray import pack_for_workers
from tensorwell._model.columns import column_of, zero_rows
from tensorwell._model.field import STRING, Field, Schema
from tensorwell._model.kinds.base import Batch
from tensorwell._model.merging import merged
from tensorwell._model.source import RowSource
from tensorwell._sources.base import FileSource
from tensorwell._util.arrays import Ints
from tensorwell._util.pickling import Parcel
from tensorwell.errors import SchemaError

_NOT_FOR_READING = ("align", "chunks", "join", "label", "widen")


def pack_destination(workspace: Any, dim: Any, purpose: str) -> Parcel:
    if not isinstance(workspace, Workspace):
        raise SchemaError(
            f"{purpose} writes to a workspace, not to a {type(workspace).__name__}; give "
            "tw.open(location, mode='a'), or one of its workspaces."
        )
    check_name(dim, "dimension's name")
    workspace._scope.check_writable()
    workspace._scope.check_outside_transaction(purpose)
    return pack_for_workers(workspace, "The workspace")


def dimensions_in_use(workspace: Workspace) -> set[str]:
    """Where an ingest here may have left its key: not on a dimension above that is only in sight.

    Unlike `Workspace.dimensions`, this reads no length, so it conflicts with no append.
    """
    tensors = workspace.tensors.values()
    return {dim for tensor in tensors for dim in tensor.dims if isinstance(dim, str)}


class _NoRows(RowSource):
    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields

    def __len__(self) -> int:
        return 0

    @property
    def schema(self) -> Schema:
        return dict(self._fields)

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return {name: zero_rows(self._fields[name], 0) for name in fields}


def create_missing(workspace: Workspace, dim: str, fields: Mapping[str, Field]) -> None:
    """Through `ingest`, so that the tensors lie where the rows will later go."""
    if not set(map(tensor_name, fields)) <= workspace.tensors.keys():
        workspace.ingest(_NoRows(fields), dim)


class SurveyedTable(NamedTuple):
    """One workspace of a file."""

    file: str
    row_dim: str | None
    names: list[str]
    fields: dict[str, Field]
    """Without images, fields on further dimensions, and those whose type no value shows."""


Survey: TypeAlias = dict[str, SurveyedTable]
"""By the path of the workspace."""


def survey(path: str, options: Mapping[str, Any]) -> Survey:
    reading = {name: value for name, value in options.items() if name not in _NOT_FOR_READING}
    return {
        place: SurveyedTable(path, table.row_dim, list(table.schema), _plain_fields(table))
        for place, table in contents_of(path, **reading).items()
        if len(table) and table.schema
    }


def _plain_fields(table: FileSource) -> dict[str, Field]:
    return {
        name: field
        for name, field in table.schema.items()
        if name not in table.images
        and not (any(table.axes.get(name, ())) or table.row_axes.get(name))
        and not (field == Field("string", nullable=True) and _only_nulls(table, name))
    }


def _only_nulls(table: FileSource, name: str) -> bool:
    return all(column_of(batch[name]).null_rows().all() for batch in table.stream([name]))


def _path(*names: str) -> str:
    return "/".join(tensor_name(name) for name in names)


def _steps(place: str) -> list[str]:
    return list(filter(None, place.split("/")))


def has_tensors_for(workspace: Workspace, found: Survey) -> bool:
    return bool(found) and all(
        _path(*_steps(place), name) in workspace
        for place, table in found.items()
        for name in table.names
    )


def create_disputed(workspace: Workspace, dim: str, surveys: Sequence[Survey]) -> None:
    """Create the tensors that must be wider than some file alone would make them."""
    by_place: defaultdict[str, list[SurveyedTable]] = defaultdict(list)
    for found in surveys:
        for place, table in found.items():
            by_place[_path(*_steps(place))].append(table)
    for first, *others in by_place.values():
        if odd := next((t for t in others if set(t.names).isdisjoint(first.names)), None):
            raise SchemaError(
                f"{first.file!r} has the field {first.names[0]!r} and {odd.file!r} has "
                f"{odd.names[0]!r}, with none in common. Each file must hold whole rows; give "
                "the folder of files that belong side by side, or ingest them apart."
            )

    def create() -> None:
        for place, tables in by_place.items():
            if not (disputed := _disputed(tables)):
                continue
            home = workspace
            if place:
                home = workspace[place] if place in workspace else workspace.create_workspace(place)
            create_missing(home, _row_dim(home, dim, tables[0]), disputed)

    workspace.database.transact(create)


def _row_dim(workspace: Workspace, asked: str, table: SurveyedTable) -> str:
    if asked != DEFAULT_DIM:
        return asked
    tensors = workspace.tensors
    used = [tensors[own].dims[0] for name in table.fields if (own := tensor_name(name)) in tensors]
    return next((dim for dim in used if isinstance(dim, str)), table.row_dim or DEFAULT_DIM)


def _disputed(tables: Sequence[SurveyedTable]) -> dict[str, Field]:
    disputed = {}
    for name in dict.fromkeys(name for table in tables for name in table.fields):
        forms = {table.fields.get(name) for table in tables}
        if len(forms) > 1 and (field := _holding(forms)):
            disputed[name] = field
    return disputed


def _holding(forms: set[Field | None]) -> Field | None:
    """A field that holds each of these, if there is one. None stands for a file without it."""
    fields = [form for form in forms if form is not None]
    if any(field.type_name == "string" for field in fields):
        # Text files then keep their numbers as text; other files are refused.
        fields = [replace(field, dtype=STRING) for field in fields]
    found: Field | None = replace(fields[0], nullable=fields[0].nullable or None in forms)
    for field in fields[1:]:
        found = found and merged(found, field, dtypes=True, shapes=True)
    return None if found is None or found.sparse else found
