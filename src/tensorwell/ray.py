"""Parallel ingest on a Ray cluster, and the ways to and from Ray Data.

Nothing here starts Ray: call `ray.init` first. To preprocess on the cluster while training, give
a loader `executor="ray"`.
"""

from collections.abc import Mapping
from typing import Any

from tensorwell._core.extras import require
from tensorwell._dataset import Dataset
from tensorwell._db import Workspace
from tensorwell._loader.executors.ray.connection import connected_ray
from tensorwell._ray.ingest import ingest

__all__ = ["dataset", "ingest", "sink"]


def dataset(source: Dataset, *, batch_size: int = 256, **options: Any) -> Any:
    """The rows as a `ray.data.Dataset`, which the cluster's workers read at the dataset's version.

    Maps see batches of `batch_size`, and random ones draw as in an unshuffled loader's first epoch
    with seed 0. `options`, such as `concurrency`, go to `ray.data.read_datasource`.
    """
    purpose = "tensorwell.ray.dataset"
    connected_ray(purpose)
    data = require("ray.data", "ray", purpose)
    from tensorwell._ray.datasource import TensorwellDatasource

    return data.read_datasource(TensorwellDatasource(source, batch_size), **options)


def sink(
    workspace: Workspace,
    dim: str = "rows",
    *,
    schema: Mapping[str, Any] | None = None,
    widen: bool = False,
) -> Any:
    """What `ray.data.Dataset.write_datasink` takes to append rows to `dim`.

    Each write task is one commit, which a retry does not repeat. A tensor that is missing is
    created now from `schema`, a dict of `tw.Field`s, or else from the first rows to arrive. With
    `widen`, a tensor too narrow for later rows is rewritten, as in `Workspace.ingest`.
    """
    require("ray.data", "ray", "tensorwell.ray.sink")
    from tensorwell._ray.datasink import TensorwellDatasink

    return TensorwellDatasink(workspace, dim, schema, widen)
