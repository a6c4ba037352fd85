"""Agreement among processes that should read the same rows, when some may never make a loader.

A collective would wait for ever for a pipeline's middle stages, or for tensor-parallel ranks that
are sent their batches. So they meet in the job's key-value store: those that come in time are the
round's outcome, which is written once, and a latecomer reads that same outcome.
"""

import json
import time
from typing import Any, Protocol

_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.01


class Board(Protocol):
    """A key-value store that all of a job's processes reach."""

    def add(self, key: str, amount: int) -> int:
        """Adds to a count that begins at 0, and returns the sum."""

    def claim(self, key: str, text: str) -> str:
        """Writes the key unless it has been written, and returns what it then holds."""

    def read(self, key: str) -> str | None: ...


class Meeting:
    """One loader's rounds with the loaders that up to `seats` processes make on the same `topic`.

    A process's nth loader on a topic meets the nth of each of the others.
    """

    def __init__(self, board: Board, topic: str, process: int, seats: int) -> None:
        self._name = f"{topic}/{board.add(f'{topic}/loaders of {process}', 1)}"
        self._process, self._seats = process, seats

    def round(self, board: Board, value: Any) -> list[Any]:
        """The JSON values of those that came in time, which are the same for every caller."""
        number = board.add(f"{self._name}/rounds of {self._process}", 1)
        here = f"{self._name}/{number}"
        board.claim(f"{here}/{board.add(f'{here}/came', 1)}", json.dumps(value))
        # After the first round, nobody waits for a process that has made no loader.
        awaited = self._seats if number == 1 else board.add(f"{self._name}/1/came", 0)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (outcome := board.read(f"{here}/outcome")) is None:
            came = board.add(f"{here}/came", 0)
            if came >= awaited or time.monotonic() > deadline:
                texts = [board.read(f"{here}/{seat}") for seat in range(1, came + 1)]
                if None not in texts or time.monotonic() > deadline:
                    outcome = board.claim(f"{here}/outcome", f"[{','.join(filter(None, texts))}]")
                    break
            time.sleep(_POLL_SECONDS)
        return list(json.loads(outcome))
