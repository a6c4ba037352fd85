"""A workspace narrowed on some of its dimensions, at one version."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tensorwell._core.filters import Filter
from tensorwell._core.values.rowset import RowSet
from tensorwell._db.commit.reading import Reading
from tensorwell._db.query.filtering import Evaluation
from tensorwell._db.query.fingerprint import fingerprint_of
from tensorwell._db.query.positions import BadIndexError, Positions, as_selector, ids_at
from tensorwell._db.query.selection import Picks, narrow
from tensorwell._db.state.snapshot import Axis
from tensorwell._layout.grid.ids import IdSet, Selection, as_array
from tensorwell.errors import SchemaError


class Step(NamedTuple):
    dimension: str
    selector: Any


@dataclass(frozen=True, eq=False)
class Cut:
    """`steps` led to `picks`, starting at the version `origin`."""

    reading: Reading
    workspace: str
    origin: int
    picks: Picks = field(default_factory=dict)
    steps: tuple[Step, ...] = ()

    @classmethod
    def whole(cls, reading: Reading, workspace: str) -> "Cut":
        reading.node(workspace, "The workspace")
        return cls(reading.pinned(), workspace, reading.snapshot.version)

    def select(self, filters: Iterable[Any], selectors: Mapping[str, Any]) -> "Cut":
        """Positions count within this cut, so they are applied before the filters."""
        steps = [
            Step(self.reading.dimension(self.workspace, name).uid, as_selector(selector))
            for name, selector in selectors.items()
        ]
        steps += [Step(self._dimension_of(condition), condition) for condition in filters]
        cut = self
        for step in steps:
            cut = cut._then(step)
        return cut

    def _dimension_of(self, condition: Any) -> str:
        if not isinstance(condition, Filter):
            raise SchemaError(
                f"select got a {type(condition).__name__} where it takes filters such as "
                "ws['label'] < 5; name the dimension for positions or a mask: select(rows=...)."
            )
        evaluation = Evaluation(self.reading, condition)
        if not isinstance(evaluation.axis, str):
            raise SchemaError(
                f"{evaluation.label} lies on no named dimension, so a filter on it cannot select "
                "from a workspace; create it on a dimension."
            )
        return evaluation.axis

    def _then(self, step: Step, rerun_from: int | None = None) -> "Cut":
        (uid, selector), reading = step, self.reading
        label = reading.describe(uid)
        if getattr(selector, "ndim", 1) > 1:
            raise BadIndexError(
                f"Positions for {label} have the shape {selector.shape}; flatten them."
            )
        pick = narrow(reading, uid, self.picks.get(uid), selector, label, rerun_from)
        if reading.within:
            reading.note_positions(uid, ids_at(reading.snapshot.ids(uid), pick), numbering=True)
        if isinstance(selector, np.ndarray):
            step = Step(
                uid, np.flatnonzero(selector) if selector.dtype == bool else selector.copy()
            )
        return replace(self, picks={**self.picks, uid: pick}, steps=(*self.steps, step))

    def length(self, axis: Axis) -> int:
        pick = self.picks.get(axis) if isinstance(axis, str) else None
        return self.reading.length(axis) if pick is None else len(pick)

    def ids(self, axis: Axis) -> Selection:
        pick = self.picks.get(axis) if isinstance(axis, str) else None
        self.length(axis)
        return ids_at(self.reading.snapshot.ids(axis), pick)

    def at(self, reading: Reading, rows: Axis) -> "Cut":
        """At another version. Steps on `rows` run again; other dimensions keep what they chose."""
        reading.node(self.workspace, "The dataset's workspace")
        picks: dict[str, Positions] = {}
        for uid in self.picks.keys() - {rows}:
            ids, live = self.ids(uid), reading.node(uid, "A selected dimension").ids
            if len(IdSet.of(ids) - live):
                raise SchemaError(
                    f"Some of what was selected on {reading.describe(uid)} does not exist at "
                    f"version {reading.snapshot.version}; make a new dataset there."
                )
            picks[uid] = live.ranks(as_array(ids))
        cut = Cut(reading, self.workspace, self.origin, picks)
        for step in self.steps:
            if step.dimension != rows:
                continue
            try:
                cut = cut._then(step, self.origin)
            except IndexError as error:
                raise SchemaError(f"At version {reading.snapshot.version}: {error}") from None
        return replace(cut, steps=self.steps)

    def fingerprint(self, rows: Axis) -> str:
        """Names the selection, alike at every version."""
        parts: list[Any] = [step.selector for step in self.steps if step.dimension == rows]
        for uid in sorted(self.picks.keys() - {rows}):
            parts += [uid, as_array(self.ids(uid))]
        return fingerprint_of(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        picks = {uid: self._packed(uid, pick) for uid, pick in self.picks.items()}
        steps = [Step(uid, self._packed(uid, selector)) for uid, selector in self.steps]
        return _unpickle, (self.reading, self.workspace, self.origin, picks, steps)

    def _packed(self, uid: str, positions: Any) -> Any:
        total = len(self.reading.snapshot.ids(uid))
        if (
            isinstance(positions, np.ndarray)
            and (np.diff(positions, prepend=-1, append=total) > 0).all()
        ):
            return RowSet(positions, total)
        return positions


def _unpickle(
    reading: Reading, workspace: str, origin: int, picks: dict[str, Any], steps: list[Step]
) -> Cut:
    def unpacked(value: Any) -> Any:
        return value.positions() if isinstance(value, RowSet) else value

    picks = {uid: unpacked(pick) for uid, pick in picks.items()}
    return Cut(reading, workspace, origin, picks, tuple(Step(u, unpacked(s)) for u, s in steps))
