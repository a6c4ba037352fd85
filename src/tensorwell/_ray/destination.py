"""The workspace that Ray's workers append to."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorwell._core.source import Source
from tensorwell._core.values.columns import Batch, zero_rows
from tensorwell._core.values.dtypes import Ints
from tensorwell._core.values.field import Field, Schema
from tensorwell._db import Workspace
from tensorwell._db.ingest.tensors import tensor_name
from tensorwell._db.state.paths import check_name
from tensorwell._loader.executors.ray.transport import Parcel, pack_for_workers
from tensorwell.errors import SchemaError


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


class _NoRows(Source):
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
