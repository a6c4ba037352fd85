"""The workspace that Ray's workers append to."""

from collections.abc import Mapping
from typing import Any

from tensorwell._core.field import Field
from tensorwell._db import Workspace
from tensorwell._db.ingest.tensors import tensor_name
from tensorwell._db.state.paths import check_name
from tensorwell._loader.executors.ray.transport import Parcel, pack_for_workers
from tensorwell.errors import NotFoundError, SchemaError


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


def has_dimension(workspace: Workspace, dim: str) -> bool:
    """Its own, or one of a workspace above it."""
    try:
        workspace._scope.read(lambda reading: reading.dimension(workspace._uid, dim))
    except NotFoundError:
        return False
    return True


def create_missing(workspace: Workspace, dim: str, fields: Mapping[str, Field]) -> None:
    """As `ingest` does, this makes a tensor nullable if there are rows already."""

    def create() -> None:
        known = workspace.tensors
        for name, field in fields.items():
            if (own := tensor_name(name)) in known:
                continue
            if not has_dimension(workspace, dim):
                workspace.create_dimension(dim)
            length = workspace._scope.read(lambda r: r.length(r.dimension(workspace._uid, dim).uid))
            tensor = workspace.create_tensor(
                own,
                field.type_name,
                (dim, *field.shape),
                sparse=field.sparse,
                nullable=field.nullable or (length > 0 and not field.sparse),
            )
            if own != name:
                tensor.attrs["source_name"] = name

    workspace.database.transact(create)
