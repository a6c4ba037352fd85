"""The job that a PyTorch process belongs to: torch.distributed's, or else MPI's."""

import os
import sys
from functools import partial
from typing import Any

from tensorwell._frameworks.ranks import Parallel, Peers
from tensorwell._frameworks.torch import meshes
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

dist = require("torch.distributed", "torch", "tensorwell.torch")


def find_peers(group: Any, world_size: int | None) -> Peers | None:
    """`group` and `world_size` are the loader's arguments."""
    if group is None and world_size == 1:
        return None
    # Importing mpi4py.MPI starts MPI, so it counts only where the program has done that.
    mpi = sys.modules.get("mpi4py.MPI")
    distributed = _is_distributed()
    if group is None and not distributed:
        if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
            return None
        if mpi.COMM_WORLD.Get_size() == 1:
            return None
        group = mpi.COMM_WORLD
    if mpi is not None and isinstance(group, mpi.Comm):
        return Peers(group.Get_rank(), group.Get_size(), group.allgather)
    if group is None:
        return _in_whole_job(world_size)
    if distributed and isinstance(group, dist.ProcessGroup):
        return _along([group], parallel=_is_crossed(group))
    raise SchemaError(
        f"group is {group!r}; give a torch.distributed group that this process belongs to, or "
        "an mpi4py communicator."
    )


def job_shape() -> Any:
    """Quick to get, and changes when `find_peers` may have another answer."""
    if _is_distributed():
        return dist.get_pg_count(), dist.get_world_size(), meshes.lightning_place()
    return "mpi4py.MPI" in sys.modules


def _is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _in_whole_job(world_size: int | None) -> Peers | None:
    if dist.get_world_size() == 1:
        return None
    if world_size != dist.get_world_size():
        if place := meshes.lightning_place():
            return Peers(*place, partial(_gather, [None]))
        if (groups := meshes.data_groups()) is not None:
            return _along(groups, parallel=True)
    return _along([None], parallel=False)


def _along(groups: list[Any], parallel: bool) -> Peers:
    rank, size = 0, 1
    for group in groups:
        rank = rank * dist.get_world_size(group) + dist.get_rank(group)
        size *= dist.get_world_size(group)
    seats, others = dist.get_world_size() // size, None
    if parallel and seats > 1 and dist.get_backend() not in ("mpi", "fake"):  # They have no store.
        others = Parallel(_Board(), dist.get_rank(), seats)
    return Peers(rank, size, partial(_gather, groups), others)


def _is_crossed(group: Any) -> bool:
    """Whether another group joins this rank only to outsiders, as a tensor-parallel one does.

    Without one, the outsiders are at work of their own, with their own seeds and versions.
    """
    members = set(dist.get_process_group_ranks(group))
    every = dist.distributed_c10d._world.pg_group_ranks.values()
    return any(len(ranks) > 1 and members & set(ranks) == {dist.get_rank()} for ranks in every)


def _gather(groups: list[Any], value: Any) -> list[Any]:
    values = [value]
    for group in reversed(groups):
        if (size := dist.get_world_size(group)) > 1:
            parts: list[Any] = [None] * size
            dist.all_gather_object(parts, values, group=group)
            values = [each for part in parts for each in part]
    return values


class _Board:
    def __init__(self) -> None:
        # torchrun's store can outlive the workers that it restarts.
        prefix = f"tensorwell/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def claim(self, key: str, text: str) -> str:
        return str(self._store.compare_set(key, "", text).decode())

    def read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None
