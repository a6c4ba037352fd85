"""What a loader remembers of its batches: totals, the time of each stage, and skipped rows."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Any

from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.map import Map
from tensorwell._dataset.recipes.pad import Pad
from tensorwell._loader.job import Job
from tensorwell._order.plans import Cursor
from tensorwell._util.stages import DECODE


@dataclass
class Totals:
    batches: int = 0
    rows: int = 0
    bytes: int = 0
    wait_seconds: float = 0.0


def stage_names(node: Node) -> dict[Hashable, str]:
    """Maps that share a name are numbered, in the order that they run."""
    names: dict[Hashable, str] = {DECODE: DECODE}
    seen = Counter[str]()
    for step in node.walk():
        if isinstance(step, Map | Pad) and step.stage not in names:
            seen[name := step.stage[0]] += 1
            names[step.stage] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return names


class Records:
    """Only the consumer's thread writes here."""

    def __init__(self) -> None:
        self.totals, self.seconds = Totals(), {"read": 0.0}
        self._names: dict[Hashable, str] = {}
        self._skipped: list[tuple[Cursor, tuple[Any, BaseException]]] = []
        self._allowed = 0

    def adopt(self, job: Job) -> None:
        self._names = stage_names(job.node)
        self.seconds = dict.fromkeys(["read", *self._names.values()], 0.0) | self.seconds
        rows = -(-job.plan.total // job.batching.sharers)
        self._allowed = ceil(Fraction(str(job.batching.skip_errors)) * rows)

    def spent(self, total: float, stages: Iterable[tuple[Hashable, float]]) -> None:
        for stage, seconds in stages:
            if stage in self._names:  # A source may read a dataset that has maps of its own.
                self.seconds[self._names[stage]] += seconds
                total -= seconds
        self.seconds["read"] += total

    @property
    def skipped(self) -> list[tuple[Any, BaseException]]:
        return [entry for _, entry in self._skipped]

    def reach(self, at: Cursor) -> None:
        """Forgets other epochs' rows, and those that are about to come again."""
        while self._skipped:
            epoch, position, _ = self._skipped[-1][0]
            if epoch == at.epoch and position < at.position:
                break
            self._skipped.pop()

    def skip(self, at: Cursor, rows: Sequence[tuple[Any, BaseException]]) -> None:
        if len(rows) > (room := self._allowed - len(self._skipped)):
            error = rows[max(room, 0)][1]
            error.add_note(
                f"skip_errors lets {self._allowed:,} of this rank's rows fail in an epoch, and "
                "this is one more; loader.skipped lists those of earlier batches."
            )
            raise error
        self._skipped += [(at, entry) for entry in rows]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_skipped": []}  # Not every error pickles.
