"""What a worker in another process does, whether it is this machine's or Ray's."""

import pickle
import random
import sys
import traceback

import numpy as np

from tensorwell._loader.job import Job, Outcome
from tensorwell._loader.schedule import Task
from tensorwell._util.pickling import dumps
from tensorwell.errors import WorkerError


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


def portable(error: BaseException) -> BaseException:
    """The error, with its traceback as a note; or a `WorkerError` if it would not survive."""
    told = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(dumps(error))
        copy.__notes__ = [*getattr(error, "__notes__", [])]
    except Exception:
        copy = WorkerError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the worker process:\n{told}")
    return copy
