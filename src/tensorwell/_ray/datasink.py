"""A workspace as a sink of Ray Data."""

from collections.abc import Iterable, Mapping
from typing import Any

from ray.data import DataContext, Datasink
from ray.data.block import BlockAccessor

from tensorwell._core.values.coerce import as_field
from tensorwell._db import Workspace
from tensorwell._loader.executors.ray.transport import open_on_worker
from tensorwell._ray.blocks import from_block
from tensorwell._ray.destination import create_missing, dimensions_in_use, pack_destination
from tensorwell.errors import SchemaError, StateError


def _key_of(task: Any) -> str:
    """An append key that the attempts at one write task share, and no other task has."""
    # Ray's own file sinks name their files by this id, which is new for each write.
    write = getattr(task, "kwargs", {}).get("write_uuid")
    if write is None:
        raise StateError(
            "This release of Ray gives its write tasks no id, so a retry could add its rows "
            "twice; write files, and give them to tensorwell.ray.ingest."
        )
    context = DataContext.get_current()
    renumbers = getattr(context, "enable_ray_data_reconstruction", False)
    if renumbers and not context.execution_options.preserve_order:
        raise StateError(
            "Under disable_job_level_lineage_reconstruction, Ray Data runs a lost write task again "
            "as a new one, which would add its rows twice; turn that off, or set "
            "DataContext.get_current().execution_options.preserve_order = True."
        )
    return f"ray/{write}/{task.task_idx}"


class TensorwellDatasink(Datasink):  # type: ignore[misc]
    def __init__(
        self, workspace: Workspace, dim: str, schema: Mapping[str, Any] | None, widen: bool
    ) -> None:
        self._destination = pack_destination(workspace, dim, "tensorwell.ray.sink")
        self._dim, self._widen = dim, bool(widen)
        if schema is None:
            return
        if not isinstance(schema, Mapping) or not all(isinstance(name, str) for name in schema):
            raise SchemaError(f"schema is {schema!r:.80}; give a dict from names to tw.Fields.")
        create_missing(workspace, dim, {name: as_field(f, name) for name, f in schema.items()})

    def write(self, blocks: Iterable[Any], ctx: Any) -> None:
        workspace: Workspace = open_on_worker(self._destination)
        key = _key_of(ctx)
        # A conflict needs the blocks again; Ray holds on to them until the task ends anyway.
        filled = [block for block in blocks if BlockAccessor.for_block(block).num_rows()]

        def append() -> None:
            # The first block's key stands for all, as a retry may cut the rows into other blocks.
            # It need not lie on `dim`, whose default gives way to that of the existing tensors.
            dims = dimensions_in_use(workspace)
            if any(workspace.appended(dim, key) is not None for dim in dims):
                return
            for number, block in enumerate(filled):
                targets = {name: tensor.field for name, tensor in workspace.tensors.items()}
                batch = from_block(block, targets)
                workspace.ingest(batch, self._dim, key=None if number else key, widen=self._widen)

        try:
            workspace.database.transact(append)
        except SchemaError as error:
            error.add_note(
                "A tensor that the sink creates takes its form from the first rows to arrive. To "
                "allow nulls, other shapes or a wider dtype, give the sink schema={name: tw.Field}."
            )
            raise
