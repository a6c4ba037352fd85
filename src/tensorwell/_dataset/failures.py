"""Finds the rows that fail to decode or transform, among others that do not."""

import traceback
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensorwell._util.arrays import Ints
from tensorwell._util.stages import DECODE, chain_of, stage_of
from tensorwell.errors import CorruptionError, ExpiredError, FormatError, StateError, StorageError

T = TypeVar("T")

_NO_FAULT_OF_A_ROW = (
    CorruptionError,
    ExpiredError,
    ImportError,
    MemoryError,
    StateError,
    StorageError,
)


def is_skippable(error: BaseException) -> bool:
    if (stage := stage_of(error)) == DECODE and isinstance(error, CorruptionError):
        # A database calls a photo damage too, if it passes its checksums and will not decode.
        return isinstance(error.__context__, FormatError)
    if stage is None or isinstance(error, _NO_FAULT_OF_A_ROW):
        return False
    # An image's file is read as it is decoded, and only the system's errors have a number.
    return stage != DECODE or not any(getattr(each, "errno", None) for each in chain_of(error))


def sifted(
    attempt: Callable[[Ints], T], count: int
) -> tuple[T | None, Ints, list[tuple[int, Exception]]]:
    """What `attempt` makes of those of `count` rows that work, their numbers, and the others'.

    An error that no single row causes is raised.
    """
    failed: list[tuple[int, Exception]] = []

    def tried(rows: Ints) -> T | None:
        try:
            return attempt(rows)
        except Exception as error:
            if not is_skippable(error):
                raise
            if len(rows) == 1:
                traceback.clear_frames(error.__traceback__)  # They hold the batch.
                failed.append((rows.item(), error))
        for half in np.array_split(rows, 2) if len(rows) > 1 else ():
            tried(half)
        return None

    rows = np.arange(count)
    if (whole := tried(rows)) is not None:
        return whole, rows, failed
    rows = np.delete(rows, [row for row, _ in failed])
    return attempt(rows) if len(rows) else None, rows, failed
