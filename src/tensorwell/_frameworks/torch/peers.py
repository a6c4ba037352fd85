"""The job that a PyTorch process belongs to: torch.distributed's, or else MPI's."""

import sys
from typing import Any

from tensorwell._core.support.extras import require
from tensorwell._frameworks.ranks import Peers
from tensorwell.errors import SchemaError

dist = require("torch.distributed", "torch", "tensorwell.torch")


def find_peers(group: Any) -> Peers | None:
    # Importing mpi4py.MPI starts MPI, so it counts only where the program has done that.
    mpi = sys.modules.get("mpi4py.MPI")
    distributed = dist.is_available() and dist.is_initialized()
    if group is None and not distributed:
        if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
            return None
        group = mpi.COMM_WORLD
    if mpi is not None and isinstance(group, mpi.Comm):
        peers = Peers(group.Get_rank(), group.Get_size(), group.allgather)
    elif distributed and (group is None or isinstance(group, dist.ProcessGroup)):
        peers = Peers(dist.get_rank(group), dist.get_world_size(group), lambda v: _gather(v, group))
    else:
        raise SchemaError(
            f"group is {group!r}; give a torch.distributed group that this process belongs to, or "
            "an mpi4py communicator."
        )
    return peers if peers.size > 1 else None


def _gather(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values
