"""Parallel ingest on a Ray cluster, and the ways to and from Ray Data.

Nothing here starts Ray: call `ray.init` first. To preprocess on the cluster while training, give
a loader `executor="ray"`.
"""

from collections.abc import Mapping
from typing import Any

from tensorwell._api.database import Workspace
from tensorwell._dataset import Dataset
from tensorwell._loader.executors.ray import connected_ray
from tensorwell._ray.ingest import ingest
from tensorwell._util.extras import require

__all__ = ["dataset", "ingest", "sink"]


def dataset(source: Dataset, *, batch_size: int = 256, **options: Any) -> Any:
    """The rows as a `ray.data.Dataset`, which the cluster's workers read at the dataset's version.

    Ray keeps the order of rows only under its `preserve_order` option; `with_index` records it.

    Args:
        source: A dataset whose batches are flat dicts.
        batch_size: The rows that its maps see at once. Random ones draw as in the first epoch of
            an unshuffled loader with seed 0, however many tasks there are.
        **options: For `ray.data.read_datasource`, such as `concurrency`.

    Raises:
        StateError: Ray is not connected.
    """
    purpose = "tensorwell.ray.dataset"
    connected_ray(purpose)
    data = require("ray.data", "ray", purpose)
    from tensorwell._ray.data import TensorwellDatasource

    return data.read_datasource(TensorwellDatasource(source, batch_size), **options)


def sink(
    workspace: Workspace,
    dim: str = "rows",
    *,
    schema: Mapping[str, Any] | None = None,
    widen: bool = False,
) -> Any:
    """What `ray.data.Dataset.write_datasink` takes to append rows to `dim`.

    Each write task is one commit, which a retry does not repeat. The write as a whole is not
    atomic: after a failure the finished tasks' rows stay, and writing again appends them again.

    Args:
        workspace: Where the rows go. The workers must be able to open it.
        dim: The dimension to append to, as for `Workspace.ingest`.
        schema: A `tw.Field` by name, for tensors to create now. Any other that is missing takes
            its form from the first rows to arrive.
        widen: Rewrite a tensor that is too narrow for later rows, as `Workspace.ingest` does.
    """
    require("ray.data", "ray", "tensorwell.ray.sink")
    from tensorwell._ray.data import TensorwellDatasink

    return TensorwellDatasink(workspace, dim, schema, widen)
