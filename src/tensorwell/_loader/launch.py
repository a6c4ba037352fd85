"""Whether this process is one of several in a distributed job. It imports no framework."""

import json
import os
import sys
from contextlib import suppress
from traceback import walk_stack

from tensorwell._loader.job import Job
from tensorwell.errors import SchemaError

Sign = tuple[str, int]  # What shows the job, and how many processes it has.


def is_unranked(rank: int | None, world_size: int | None) -> bool:
    return world_size is None or (rank is None and world_size != 1)


def check_alone(remedy: str = "") -> None:
    """Refuses a loader that has not been told its rank, unless this process is on its own."""
    shown_by, processes = _started() or _launched() or ("", 1)
    if processes > 1 and not _in_transform():
        raise SchemaError(
            f"This process is one of {processes} in a distributed job, by {shown_by}, and this "
            f"loader would give each of them the same rows; {remedy}give rank and world_size. "
            "With rank=0, world_size=1 this process reads every row."
        )


def check_copy(job: Job, *, placed: bool) -> None:
    """Refuses a copy of a loader in the workers of torch's `DataLoader`, if they would repeat rows.

    Each worker gets a copy for each epoch. `placed` says that it has been told its epoch there.
    """
    data = sys.modules.get("torch.utils.data")
    if not (worker := data and data.get_worker_info()):
        return
    ordering, node = job.ordering, job.node
    varies = ordering.shuffle or ordering.samples_per_epoch or node.draw or node.random_maps
    if worker.num_workers > 1 or (varies and not placed):
        raise SchemaError(
            "A loader was copied into the workers of torch's DataLoader, each of which would give "
            "the same rows in every epoch. Use tensorwell.torch.Loader in place of the DataLoader, "
            "as it has workers of its own, or give the DataLoader num_workers=0."
        )


def _in_transform() -> bool:
    """A loader that another loader's transform makes feeds that transform, and no rank."""
    return any(frame.f_code is Job.run.__code__ for frame, _ in walk_stack(None))


def _started() -> Sign | None:
    """The largest job that the program has started. It outweighs what a launcher says."""
    signs = []
    for find in (_torch, _jax, _mpi):
        with suppress(KeyError, AttributeError):  # The program has not imported all of it.
            signs.append(find())
    return max(filter(None, signs), key=lambda sign: sign[1], default=None)


def _torch() -> Sign | None:
    dist = sys.modules["torch.distributed"]
    return ("torch.distributed", dist.get_world_size()) if dist.is_initialized() else None


def _jax() -> Sign | None:
    # Asking jax.process_count at once would start JAX's devices, and wait for the others.
    state = sys.modules["jax._src.distributed"].global_state
    if state.client is not None:
        return "jax.distributed", state.num_processes
    if sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        count = sys.modules["jax"].process_count()  # A TPU pod needs no jax.distributed.
        return ("JAX", count) if count > 1 else None
    return None


def _mpi() -> Sign | None:
    mpi = sys.modules["mpi4py.MPI"]
    running = mpi.Is_initialized() and not mpi.Is_finalized()
    # Some libraries import mpi4py whatever the launcher, so a size of 1 tells nothing.
    size = mpi.COMM_WORLD.Get_size() if running else 1
    return ("MPI", size) if size > 1 else None


def _launched() -> Sign | None:
    """The word of the innermost launcher: srun may start a torchrun for each of many jobs."""
    # Lightning's launcher sets only LOCAL_RANK.
    names = ["WORLD_SIZE"] if "RANK" in os.environ or "LOCAL_RANK" in os.environ else []
    for name in [*names, "TF_CONFIG", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", *_slurm_names()]:
        if count := _tensorflow_workers() if name == "TF_CONFIG" else _number(name):
            return f"the variable {name}", count
    return None


def _slurm_names() -> list[str]:
    """A batch script and an interactive shell are task 0, and alone however many are reserved."""
    if _number("SLURM_PROCID"):
        return ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]
    return [] if "SLURM_PTY_PORT" in os.environ else ["SLURM_STEP_NUM_TASKS"]


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _tensorflow_workers() -> int:
    if "TF_CONFIG" not in os.environ:
        return 0
    trainers = "chief", "master", "worker"
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        if config.get("task", {}).get("type", "worker") not in trainers:
            return 1  # An evaluator reads by itself.
        return sum(len(config["cluster"].get(kind, ())) for kind in trainers)
    except (ValueError, LookupError, TypeError, AttributeError):
        return 0  # TensorFlow would start no job from it either.
