"""A workspace or view as a `Source` of rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorwell._core.columns import Batch
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.field import Field, Schema
from tensorwell._core.filters import Filter
from tensorwell._core.kinds.base import VALUES
from tensorwell._core.kinds.image import IMAGE_CODECS
from tensorwell._core.lazy import cached_property
from tensorwell._core.ranges import expand_ranges
from tensorwell._core.rowset import RowSet
from tensorwell._core.source import Source
from tensorwell._db.commit.reading import Reading
from tensorwell._db.query.access import take_within_rows
from tensorwell._db.query.lookahead import Lookahead
from tensorwell._db.query.positions import compose
from tensorwell._db.query.read import (
    by_position,
    in_stored_order,
    read_block,
    reader_of,
    reporting_damage,
)
from tensorwell._db.query.rows import Picker, grid_axes, row_axis, tensors_along
from tensorwell._db.query.selection import among, matching
from tensorwell._db.query.views import Cut
from tensorwell._db.state.snapshot import Axis, TensorNode
from tensorwell._layout.cold import DiskWatch, Sweep, blocks_read
from tensorwell._layout.fixed import FixedReader
from tensorwell._layout.ids import IdSet, Selection
from tensorwell.errors import CorruptionError, SchemaError

__all__ = ["Picker", "TensorSource", "field_of", "tensor_source", "workspace_source"]

_SMALLEST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 256 << 10, 8 << 20
_FEWEST_BLOCKS = 64
_REQUEST_BYTES = 4_000_000
_GUESSED_ROW_BYTES, _GUESSED_IMAGE_BYTES = 2 << 10, 32 << 10
_ROWS_WORTH_ADVICE = 16


def field_of(cut: Cut, tensor: TensorNode, along: int) -> Field:
    shape = [None if axis is None else cut.length(axis) for axis in _without(tensor.axes, along)]
    spec = tensor.spec
    return Field(tensor.kind.dtype, shape, sparse=bool(spec.sparse), nullable=spec.nullable)


def _guessed_bytes(tensor: TensorNode) -> int:
    return _GUESSED_IMAGE_BYTES if tensor.spec.codec in IMAGE_CODECS else _GUESSED_ROW_BYTES


def _without(items: Sequence[Any], index: int) -> list[Any]:
    return [*items[:index], *items[index + 1 :]]


def workspace_source(cut: Cut, along: str | None, fields: Picker | None) -> "TensorSource":
    if along is not None and not isinstance(along, str):
        raise SchemaError(f"along is {along!r}; name one of the workspace's dimensions instead.")
    rows = None if along is None else cut.reading.dimension(cut.workspace, along).uid
    return TensorSource(cut, *tensors_along(cut, rows, fields))


def tensor_source(cut: Cut, tensor: TensorNode, along: str | None) -> "TensorSource":
    rows = (
        cut.reading.dimension(tensor.parent, along).uid if along else next(iter(tensor.axes), None)
    )
    if row_axis(tensor, rows) is None:
        raise SchemaError(
            f"{cut.reading.describe(tensor.uid)} has no rows along {along or 'any axis'}; "
            "leave it out of the dataset."
        )
    return TensorSource(cut, rows, {tensor.name: tensor.uid})


class _Plan(NamedTuple):
    tensor: TensorNode
    along: int
    ids: list[Selection]
    narrows_rows: bool


class TensorSource(Source):
    divisible_blocks = True

    def __init__(
        self, cut: Cut, rows: Axis, tensors: dict[str, str], known: int | None = None
    ) -> None:
        self._cut, self._rows, self._tensors, self._known = cut, rows, tensors, known
        self._reading = cut.reading
        self._length = cut.length(rows)
        self._pick = cut.picks.get(rows) if isinstance(rows, str) else None
        self._live = cut.reading.snapshot.ids(rows)
        self._plans: dict[str, _Plan] = {}
        self._schema: dict[str, Field] = {}
        self._by_position: dict[str, TensorNode] = {}
        self._disk = DiskWatch()
        self._sweeps: dict[str, Sweep] = {}
        self._lookaheads: dict[frozenset[str], Lookahead] = {}
        for name, uid in tensors.items():
            tensor = cut.reading.node(uid, f"Tensor {name!r}")
            along = row_axis(tensor, rows) or 0
            ids = [
                self._live if i == along else cut.ids(a) for i, a in enumerate(grid_axes(tensor))
            ]
            narrows = bool(tensor.spec.inner) and any(a in cut.picks for a in tensor.axes[1:])
            self._plans[name] = _Plan(tensor, along, ids, narrows)
            self._schema[name] = field_of(cut, tensor, along)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSource, (self._cut, self._rows, self._tensors, self._known)

    def __len__(self) -> int:
        return self._length

    @property
    def schema(self) -> Schema:
        return self._schema

    @cached_property
    def identity(self) -> str:
        reading = self._reading
        draft = "" if reading.is_committed else f"/{getattr(reading.within, 'identity', '')}"
        place = f"{reading.connection.identity}/{self._cut.workspace}/{self._rows}"
        if self._known is None:  # A lone tensor, which a dict may give any name.
            place += "".join(f"/{uid}" for uid in self._tensors.values())
        return f"tensorwell {place}/{self._cut.fingerprint(self._rows)}{draft}"

    @property
    def version(self) -> int:
        return self._reading.snapshot.version

    @property
    def origin(self) -> str:
        return self._reading.connection.identity

    @property
    def costly(self) -> bool:
        return self._reading.connection.store.remote

    @property
    def stored_length(self) -> int:
        return len(self._live)

    def positions(self, rows: Ints) -> Ints:
        return np.asarray(compose(self._pick, rows))

    @property
    def disk_cache_bytes(self) -> int:
        """How much of a costly source this machine can keep on its disk."""
        cache = self._reading.connection.store.disk_cache
        return cache.limit if cache else 0

    def blocks(self) -> int:
        # From the schema alone, so that neither compaction nor the store changes a shuffle.
        sizes = [
            _guessed_bytes(self._plans[name].tensor) if field.row_bytes is None else field.row_bytes
            for name, field in self._schema.items()
        ]
        row, widest = max(sum(sizes), 1), max([1, *sizes])
        # Each field of a block is one request, so it is the widest that should fill one.
        rows = min(_REQUEST_BYTES // widest, _LARGEST_BLOCK_BYTES // row)
        return max(min(rows, self._length // _FEWEST_BLOCKS), _SMALLEST_BLOCK_BYTES // row, 1)

    def row_ids(self, rows: Ints) -> Ints:
        rows = np.ascontiguousarray(rows, dtype=np.int64)
        return self._live.take(rows if self._pick is None else self.positions(rows))

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        rows, batch = np.ascontiguousarray(rows, dtype=np.int64), {}
        started = self._before_reading(rows, fields)
        for name in fields:
            tensor, ids = self._locate(name, rows)
            plan = self._plans[name]
            block = read_block(self._reading, tensor, ids, plan.along)
            if plan.narrows_rows:
                block = take_within_rows(self._reading, tensor, self._cut.picks, block)
            batch[name] = block
        self._after_reading(started, rows, fields)
        return batch

    def read_into(self, rows: Ints, field: str, out: Array, places: Ints) -> None:
        tensor, ids = self._locate(field, np.ascontiguousarray(rows, dtype=np.int64))
        reader = reader_of(self._reading, tensor)
        if isinstance(reader, FixedReader) and self._plans[field].along == tensor.spec.major:
            started = self._before_reading(rows, [field])
            with reporting_damage(self._reading, tensor):
                copied = reader.scatter(in_stored_order(tensor, ids), out, places)
            self._after_reading(started, rows, [field])
            if copied:
                return
        super().read_into(rows, field, out, places)

    def _locate(self, name: str, rows: Ints) -> tuple[TensorNode, list[Selection]]:
        """The tensor to read, and what to ask of each of its axes."""
        tensor, along, ids, _ = self._plans[name]
        has_gaps = len(self._live) and self._live.edges[-1] != len(self._live)
        if has_gaps and along == tensor.spec.major and not self._reading.within:
            if name not in self._by_position:
                self._by_position[name] = by_position(self._reading, tensor)
            tensor, wanted = self._by_position[name], self.positions(rows)
        else:
            wanted = self.row_ids(rows)
        return tensor, [*ids[:along], wanted, *ids[along + 1 :]]

    def _before_reading(self, rows: Ints, fields: Sequence[str]) -> int:
        started = blocks_read()
        if self._disk.is_cold and len(rows) >= _ROWS_WORTH_ADVICE and not self.costly:
            self._advise(self.row_ids(rows), fields)
        return started

    def _after_reading(self, started: int, rows: Ints, fields: Sequence[str]) -> None:
        if not self._disk.observe(started) or self.costly:
            return
        key = "/".join(fields)
        if key not in self._sweeps:
            plans = [self._plans[name] for name in fields]
            tensors = [plan.tensor for plan in plans if plan.along == plan.tensor.spec.major]
            self._sweeps[key] = Sweep(
                self._reading.connection.files,
                lambda: [stream for tensor in tensors for stream in tensor.streams()],
                len(self._live),
            )
        self._sweeps[key].note_cold(len(rows))

    def read_ahead(self, rows: Ints, fields: Sequence[str]) -> None:
        if self.costly:
            self._fetch_ahead(rows, fields)
        elif self._disk.is_cold:
            started = blocks_read()
            self._advise(self.row_ids(rows), fields)
            self._disk.observe(started)

    def _fetch_ahead(self, rows: Ints, fields: Sequence[str]) -> None:
        lookahead = self._lookaheads.get(key := frozenset(fields))
        if lookahead is None:
            lookahead = Lookahead(self.blocks(), self._reading.connection.files.losses)
            lookahead = self._lookaheads.setdefault(key, lookahead)
        if not len(blocks := lookahead.blocks_for(rows)):
            return
        starts = blocks * lookahead.block_rows
        stops = np.minimum(starts + lookahead.block_rows, self._length)
        if isinstance(self._pick, np.ndarray):
            ids = IdSet.of(self.row_ids(expand_ranges(starts, stops - starts)))
        else:
            ids = IdSet.of_runs(self.row_ids(starts), self.row_ids(stops - 1) + 1) & self._live
        # Damage is for the read that needs those very bytes to report.
        with suppress(CorruptionError):
            self._advise(ids, fields)
        lookahead.note_asked(blocks)

    def _advise(self, wanted: Selection, fields: Sequence[str]) -> None:
        for name in fields:
            tensor, along, ids, _ = self._plans[name]
            if along == tensor.spec.major:
                stored = in_stored_order(tensor, [*ids[:along], wanted, *ids[along + 1 :]])
                with reporting_damage(self._reading, tensor):
                    for column in tensor.columns if self.costly else [VALUES]:
                        reader = reader_of(self._reading, tensor, column)
                        reader.read_ahead(stored if column == VALUES else stored[:1])

    def at(self, version: Any) -> "TensorSource":
        connection = self._reading.connection
        reading = Reading(connection, connection.snapshot(version))
        if reading.snapshot.version == self.version and self._reading.is_committed:
            return self
        for name, uid in self._tensors.items():
            if uid not in reading.snapshot.nodes:
                raise SchemaError(
                    f"Tensor {name!r} does not exist at version {reading.snapshot.version}, or was "
                    "replaced by another; make a new dataset there."
                )
        cut = self._cut.at(reading, self._rows)
        return TensorSource(cut, self._rows, self._tensors, self._known)

    @property
    def known_names(self) -> int | None:
        return self._known

    def reopened(self, version: Any, fields: Picker | None, known: int | None) -> "TensorSource":
        connection = self._reading.connection
        reading = Reading(connection, connection.snapshot(version))
        # `at` selects again on the dimension that it is given, so it is given each in turn.
        unselected = replace(self._cut, picks={})
        picks = {uid: unselected.at(reading, uid).picks[uid] for uid in self._cut.picks}
        cut = replace(self._cut, reading=reading, picks=picks)
        if isinstance(self._rows, str):
            reading.node(self._rows, "The dataset's dimension")
        if self._known is None:
            return TensorSource(cut, self._rows, self._tensors)
        return TensorSource(cut, *tensors_along(cut, self._rows, fields, known))

    def matching(self, condition: Filter) -> RowSet:
        found = matching(
            self._reading, self._rows, condition, "the dataset's rows", self._cut.origin
        )
        if self._pick is None:
            return RowSet(found, self._length)
        return RowSet.from_mask(among(self._pick, found))
