"""The global generators of a worker's process, which transforms may draw from."""

import random
import sys

import numpy as np

from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task


def run_seeded(job: Job, task: Task) -> Outcome:
    """As `job.run`, with each batch under seeds of its own. Never for the user's own process."""
    had_torch = "torch" in sys.modules
    outcome = job.run(task, seed=_seed)
    if not had_torch and "torch" in sys.modules:
        # A transform has imported it, and drawn from it before it could be seeded.
        return job.run(task, seed=_seed)
    return outcome


def _seed(key: bytes) -> None:
    # All three are Mersenne Twisters, so each takes its own part of the key.
    random.seed(int.from_bytes(key[:8], "little"))
    np.random.seed(np.frombuffer(key[8:16], "<u4"))
    if (torch := sys.modules.get("torch")) is not None:
        # `torch.manual_seed` would queue a call for each kind of device, at every batch.
        torch.default_generator.manual_seed(int.from_bytes(key[16:], "little"))
