"""Errors that travel from another process with their traceback."""

import pickle
import traceback

from tensorwell._core.support.pickling import dumps
from tensorwell.errors import WorkerError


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
