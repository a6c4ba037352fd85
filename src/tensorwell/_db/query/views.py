"""A workspace narrowed on some of its dimensions, at one version."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from numbers import Complex, Real
from typing import Any, NamedTuple

import numpy as np

from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._db.query.filtering import Evaluation
from tensorwell._db.query.operand import Operand
from tensorwell._db.query.read import ids_at
from tensorwell._db.query.selection import Picks, narrow
from tensorwell._db.state.snapshot import Axis
from tensorwell._layout.grid.ids import IdSet, Selection, as_array
from tensorwell._model.filters import Condition, Filter, Join, Not
from tensorwell._model.positions import BadIndexError, Positions, as_selector
from tensorwell._model.rowset import RowSet
from tensorwell.errors import SchemaError


class Step(NamedTuple):
    dimension: str
    selector: Any


@dataclass(frozen=True, eq=False)
class ViewSelection:
    """`steps` led to `picks`, starting at the version `origin`."""

    reading: SnapshotReader
    workspace: str
    origin: int
    picks: Picks = field(default_factory=dict)
    steps: tuple[Step, ...] = ()

    @classmethod
    def whole(cls, reading: SnapshotReader, workspace: str) -> "ViewSelection":
        reading.node(workspace, "The workspace")
        return cls(reading.pinned(), workspace, reading.snapshot.version)

    def select(self, filters: Iterable[Any], selectors: Mapping[str, Any]) -> "ViewSelection":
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

    def _then(self, step: Step, rerun_from: int | None = None) -> "ViewSelection":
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

    def at(self, reading: SnapshotReader, rows: Axis) -> "ViewSelection":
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
        cut = ViewSelection(reading, self.workspace, self.origin, picks)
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
    reading: SnapshotReader, workspace: str, origin: int, picks: dict[str, Any], steps: list[Step]
) -> ViewSelection:
    def unpacked(value: Any) -> Any:
        return value.positions() if isinstance(value, RowSet) else value

    picks = {uid: unpacked(pick) for uid, pick in picks.items()}
    return ViewSelection(
        reading, workspace, origin, picks, tuple(Step(u, unpacked(s)) for u, s in steps)
    )


def fingerprint_of(selectors: list[Any]) -> str:
    """Equal for equal selectors, in every process and with every NumPy."""
    return blake2b(_text(selectors).encode(), digest_size=8).hexdigest()


def _text(value: Any) -> str:
    match value:
        case list() | tuple():
            return f"({','.join(map(_text, value))})"
        case Filter():
            return _text(value._expression)
        case Condition():
            return _text([value.tensor, value.symbol, value.operand])
        case Join():
            return _text([value.symbol, value.terms])
        case Not():
            return _text(["~", value.term])
        case Operand():
            return value.uid
        case slice():
            return _text([value.start, value.stop, value.step])
        case np.ndarray() if value.dtype.kind == "O":
            return _text(value.tolist())
        case np.ndarray():
            return blake2b(value.tobytes()).hexdigest()
    return ascii(_plain(value))


def _plain(value: Any) -> object:
    """How NumPy's scalars print depends on its release and its print options."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(np.int64))  # It is in its tensor's unit by now.
    if isinstance(value, np.bool_):
        return int(value)
    if hasattr(value, "__index__"):
        return int(operator.index(value))
    if isinstance(value, Complex):
        return float(value) if isinstance(value, Real) else complex(value)
    return bytes(value) if isinstance(value, bytes) else str(value)
