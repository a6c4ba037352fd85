"""Fetches the blocks under ranges of remote streams: into their mirrors, or else into memory."""

import os
import weakref
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from tensorwell._core.cache import active_cache, using_cache
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.ranges import expand_ranges, offsets_of, split_by_size
from tensorwell._kernel import Table
from tensorwell._layout.extents import Extent, Extents
from tensorwell._layout.files import BlockRun, DamagedFileError, DataFiles
from tensorwell._layout.ids import IdSet
from tensorwell._layout.mirror import Mirror
from tensorwell._layout.segments import BLOCK, BLOCK_SHIFT, Stream

# A read bridges wide gaps to save requests. A hint does not, as they are other ranks' rows.
_READ_GAP, _HINT_GAP = 32, 8
_FETCHED_WHOLE = 16
_HELD_BYTES = 64 << 20
_LONGEST_STREAM = 1 << 40


class _Fetcher:
    """Numbers all the streams' blocks in one sequence, with gaps too wide for a run to cross."""

    def __init__(self, files: DataFiles, records: Array) -> None:
        self.files, self._records = files, records
        self.counts = -(-records["stored"].clip(0, _LONGEST_STREAM) // BLOCK)
        self.bases = offsets_of(self.counts + _READ_GAP + 1)
        self.mirrors: dict[int, Mirror] = {}

    def stream(self, part: int) -> Stream:
        return Stream(*self._records[part].item())

    def _place(self, extent: Extent) -> tuple[int, int, int]:
        part = int(self.bases.searchsorted(extent.first, side="right")) - 1
        return part, extent.first - self.bases.item(part), extent.stop - self.bases.item(part)

    def to_mirror(self, extent: Extent) -> None:
        part, first, stop = self._place(extent)
        mirror = self.mirrors[part]
        with using_cache(extent.cache or active_cache()):
            mirror.fill(first, stop, partial(self.files.fetch_with_sums, mirror.stream))

    def to_memory(self, extent: Extent) -> None:
        part, first, stop = self._place(extent)
        cache = extent.cache or active_cache()
        with using_cache(cache):
            [data] = self.files.fetch([BlockRun(self.stream(part), first, stop)])
        weakref.finalize(extent, self.files.losses.note).atexit = False
        extent.data = data
        cache.put(extent, extent, len(data))


class RemoteBlocks:
    """Ranges count bytes, are not empty, and lie inside streams that are not compressed."""

    def __init__(self, files: DataFiles, records: Array) -> None:
        self._files, self._fetcher = files, _Fetcher(files, records)
        self.mirrors = self._fetcher.mirrors
        self._choices: dict[int, Mirror | None] = {}
        self._shelves = self._new_shelves()

    def open_mirror(self, part: int) -> Mirror | None:
        """Threads that race to open a stream all get the same answer."""
        mirror = self._choices.setdefault(part, self._files.mirror(self._fetcher.stream(part)))
        if mirror is not None:
            self.mirrors[part] = mirror
        return mirror

    def _new_shelves(self) -> tuple[Extents, Extents]:
        fetcher, note = self._fetcher, self._files.losses.note
        return Extents(fetcher.to_mirror, note), Extents(fetcher.to_memory, note)

    def _shelf(self, *, mirrored: bool) -> Extents:
        if self._shelves[0].process != os.getpid():
            self._shelves = self._new_shelves()  # What was on its way will never come here.
        return self._shelves[not mirrored]

    def fill_mirrors(self, parts: Ints, starts: Ints, lengths: Ints) -> None:
        self._obtain(parts, starts, lengths, mirrored=True)

    def ask(self, parts: Ints, starts: Ints, lengths: Ints, *, mirrored: bool) -> None:
        """Start fetching, and return at once."""
        blocks, cache = self._blocks(parts, starts, lengths, mirrored), active_cache()
        if len(blocks) and (mirrored or len(blocks) * BLOCK <= cache.budget):
            self._shelf(mirrored=mirrored).ask(blocks, _HINT_GAP, cache, self._files.hint_pool)

    def copy(self, parts: Ints, starts: Ints, lengths: Ints, targets: Ints, out: Array) -> None:
        """Through memory."""
        at = (self._fetcher.bases[parts] << BLOCK_SHIFT) + starts
        blocks = at >> BLOCK_SHIFT, (at + lengths + BLOCK - 1) >> BLOCK_SHIFT
        if extents := self._shelf(mirrored=False).holding(*blocks, active_cache()):
            _gather(extents, at, lengths, targets, out)
            return
        order = at.argsort()
        at, parts, starts, lengths, targets = (
            a[order] for a in (at, parts, starts, lengths, targets)
        )
        steps = np.diff(np.maximum.accumulate(at + lengths), prepend=0)
        costs = np.minimum(steps, lengths + _READ_GAP * BLOCK)
        for group in split_by_size(costs, _HELD_BYTES):
            extents = self._obtain(parts[group], starts[group], lengths[group], mirrored=False)
            _gather(extents, at[group], lengths[group], targets[group], out)

    def _obtain(self, parts: Ints, starts: Ints, lengths: Ints, *, mirrored: bool) -> list[Extent]:
        blocks = self._blocks(parts, starts, lengths, mirrored)
        if not len(blocks):
            return []
        cache, pool = active_cache(), self._files.read_pool
        with suppress(DamagedFileError):
            return self._shelf(mirrored=mirrored).obtain(blocks, _READ_GAP, cache, pool)
        # The damage may lie in a block that was fetched only because it was near.
        blocks = self._blocks(parts, starts, lengths, mirrored, whole_up_to=0)
        return self._new_shelves()[not mirrored].obtain(blocks, 0, cache, pool)

    def _blocks(
        self,
        parts: Ints,
        starts: Ints,
        lengths: Ints,
        mirrored: bool,
        whole_up_to: int = _FETCHED_WHOLE,
    ) -> IdSet:
        """The blocks under the ranges, less those that a mirror has."""
        bases, counts = self._fetcher.bases, self._fetcher.counts[parts]
        whole = counts <= whole_up_to
        first = bases[parts] + np.where(whole, 0, starts >> BLOCK_SHIFT)
        stop = bases[parts] + np.where(whole, counts, (starts + lengths - 1 >> BLOCK_SHIFT) + 1)
        order = first.argsort()
        blocks = IdSet.of_runs(first[order], stop[order])
        if not mirrored or not len(blocks):
            return blocks
        owners = np.unique(parts)
        numbers = blocks.to_array()
        edges = [*numbers.searchsorted(bases[owners]).tolist(), len(numbers)]
        lacking = np.concatenate(
            [
                self.mirrors[part].lacking(numbers[start:end] - bases[part]) + bases[part]
                for part, (start, end) in zip(owners.tolist(), pairwise(edges), strict=True)
            ]
        )
        return IdSet.of_runs(lacking, lacking + 1)


def _gather(extents: list[Extent], at: Ints, lengths: Ints, targets: Ints, out: Array) -> None:
    """Copy ranges of the sequence, each cut where it passes from one extent to the next."""
    table = Table(len(extents))
    for number, extent in enumerate(extents):
        table.attach(number, extent.data)
    edges = np.array([*(extent.first for extent in extents), extents[-1].stop]) << BLOCK_SHIFT
    first = edges.searchsorted(at, side="right") - 1
    counts = edges.searchsorted(at + lengths) - first
    if counts.max() == 1:
        table.copy(first, at - edges[first], lengths, 1, out, targets)
        return
    holders = expand_ranges(first, counts)
    at, stops = at.repeat(counts), (at + lengths).repeat(counts)
    starts = np.maximum(at, edges[holders])
    sizes = np.minimum(stops, edges[holders + 1]) - starts
    table.copy(
        holders, starts - edges[holders], sizes, 1, out, targets.repeat(counts) + starts - at
    )
