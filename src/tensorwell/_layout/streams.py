"""Copies ranges out of many streams at once, wherever and however they are stored."""

from itertools import pairwise

import numpy as np

from tensorwell._core.cache import active_cache
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.lazy import cached_property
from tensorwell._core.ranges import offsets_of, split_by_size
from tensorwell._kernel import Table
from tensorwell._layout.compression import decompress
from tensorwell._layout.files import BlockRun, DamagedFileError, DataFiles, Mapped
from tensorwell._layout.ids import IdSet
from tensorwell._layout.remote import RemoteBlocks
from tensorwell._layout.segments import BLOCK, BLOCK_SHIFT, Stream

_SCRATCH_BYTES = 16 << 20
_UNOPENED, _MAPPED, _INDIRECT = range(3)


class Streams:
    """Numbered streams, opened when first read. Stream number `len(records)` holds `constant`."""

    def __init__(self, files: DataFiles, records: Array, constant: bytes = b"") -> None:
        self._files = files
        self._records = records
        self._table = Table(len(records) + 1)
        self._table.attach(len(records), constant)
        self._access = np.full(len(records) + 1, _UNOPENED, dtype=np.uint8)
        self._access[-1] = _MAPPED
        self._views: dict[int, Array] = {}
        self._remote = RemoteBlocks(files, len(records)) if files.store.remote else None
        # A mirror that cannot be filled stays in the table, but its failures mean nothing.
        self._mirrored, self._retired = np.zeros((2, len(records) + 1), dtype=bool)

    @cached_property
    def sizes(self) -> Ints:
        return np.ascontiguousarray(self._records["size"])

    def stream(self, part: int) -> Stream:
        return Stream(*self._records[part].item())

    def malformed(self, parts: Ints) -> DamagedFileError:
        """The error for offsets that pass their checksums but lead outside their stream."""
        stored = parts[(parts >= 0) & (parts < len(self._records))]
        stream = self.stream(stored.item(0) if len(stored) else 0)
        return self._files.damage(stream, "(or one read with it) does not match its description")

    def copy(
        self,
        parts: Ints,
        starts: Ints,
        lengths: Ints | None,
        unit: int,
        out: Array,
        targets: Ints | None = None,
    ) -> None:
        """As `Table.copy`, into the bytes `out`. Every byte has passed its checksum."""
        if not self._copy_mapped(parts, starts, lengths, unit, out, targets):
            return
        self._open(parts)
        rest = (parts >= 0) & (self._access[parts] == _INDIRECT)
        if not self._copy_mapped(parts, starts, lengths, unit, out, targets):
            return
        lengths = np.ones(len(parts), dtype=np.int64) if lengths is None else lengths
        targets = offsets_of(lengths)[:-1] if targets is None else targets
        ranges = np.stack([parts, starts * unit, lengths * unit, targets * unit])
        rest = (rest | self._retired[parts]) & (ranges[2] > 0)
        compressed = self._records["chunk"].take(parts, mode="clip") > 0
        for group in (rest & compressed, rest & ~compressed):
            if group.any():
                self._copy_indirect(ranges[:, group], out)

    def view(self, part: int, start: int, length: int) -> Array:
        """Checked bytes, without a copy where they are mapped. Do not write to them."""
        one = np.array([[part], [start], [length]])
        if self._access[part] == _UNOPENED:
            self._open(one[0])
        mapped = self._access[part] == _MAPPED
        if mapped and not self._copy_mapped(one[0], one[1], one[2], 1, None, None):
            return self._views[part][start : start + length]
        if not 0 <= start <= start + length <= self.sizes[part]:
            raise self.malformed(one[0])
        out = np.empty(length, dtype=np.uint8)
        self.copy(one[0], one[1], one[2], 1, out)
        return out

    def advise(self, parts: Ints, starts: Ints, lengths: Ints | None, unit: int) -> None:
        """Start reading ranges from the disk or the store, without waiting for them."""
        self._open(parts)
        if self._remote is None:
            self._table.advise(parts, starts, lengths, unit)
            return
        ranges = _in_bytes(parts, starts, lengths, unit)
        ranges = self._inside(ranges[:, (parts >= 0) & (parts < len(self._records))])
        parts = ranges[0]
        compressed, retired = self._records["chunk"][parts] > 0, self._retired[parts]
        indirect = (self._access[parts] == _INDIRECT) | retired
        self._remote.ask(*ranges[:, self._mirrored[parts] & ~retired], mirrored=True)
        self._remote.ask(*ranges[:, indirect & ~compressed], mirrored=False)
        if compressed.any():
            self._advise_frames(*ranges[:, compressed])

    def _advise_frames(self, parts: Ints, starts: Ints, lengths: Ints) -> None:
        piece_sizes, first_piece = self._pieces
        first = first_piece[parts] + starts // piece_sizes[parts]
        stop: Ints = first_piece[parts] - -(starts + lengths) // piece_sizes[parts]
        order = first.argsort()
        runs = IdSet.of_runs(first[order], stop[order])
        parts, chunks = self._owners(runs.edges - np.tile([0, 1], len(runs.starts)))
        starts, lengths = self._stored.read_offsets(parts, chunks)
        sizes = starts[1::2] + lengths[1::2] - starts[::2]
        self._stored.advise(parts[::2].copy(), starts[::2], sizes, 1)

    def _inside(self, ranges: Ints) -> Ints:
        """Those of the ranges that hold something. None may lead outside its stream."""
        ranges = ranges[:, ranges[2] != 0]
        parts, starts, lengths = ranges[:3]
        outside = (starts < 0) | (lengths < 0) | (lengths > self.sizes[parts] - starts)
        if outside.any():
            raise self.malformed(parts[outside])
        return ranges

    def _copy_mapped(
        self,
        parts: Ints,
        starts: Ints,
        lengths: Ints | None,
        unit: int,
        out: Array | None,
        targets: Ints | None,
    ) -> int:
        """Returns how many ranges are left, because their streams are not mapped."""
        try:
            left = self._table.copy(parts, starts, lengths, unit, out, targets)
            if left < 0 and self._remote is not None:
                self._open(parts)
                ranges = _in_bytes(parts, starts, lengths, unit)
                sound = self._fill_mirrors(self._remote, ranges)
                left = self._table.copy(sound, starts, lengths, unit, out, targets)
                left += int(np.count_nonzero(sound != parts)) if left >= 0 else 0
        except IndexError:
            raise self.malformed(parts) from None
        if left < 0:
            raise self._files.damage(self.stream(parts.item(-1 - left)), "fails its checksum")
        return left

    def _fill_mirrors(self, remote: RemoteBlocks, ranges: Ints) -> Ints:
        """Fetch what the mirrors lack or have damaged. Returns the parts, -1 where retired."""
        parts = ranges[0]
        ranges = self._inside(ranges[:, self._mirrored[parts] & ~self._retired[parts]])
        for is_last_try in (False, True):
            remote.fill_mirrors(*ranges)
            failed = self._failing(*ranges.copy())
            for part in failed:
                remote.mirror(part).distrust()
                self._retired[part] |= is_last_try or not remote.mirror(part).is_writable
                self._files.losses.note()
            ranges = ranges[:, np.isin(ranges[0], failed) & ~self._retired[ranges[0]]]
            if not ranges.size:
                break
        return np.where(self._retired[parts], -1, parts)

    def _failing(self, parts: Ints, starts: Ints, lengths: Ints) -> list[int]:
        """The streams in which a range fails its checksum. Changes `parts`."""
        failed = []
        while (left := self._table.copy(parts, starts, lengths, 1, None)) < 0:
            failed.append(parts.item(-1 - left))
            parts, starts, lengths = (array[-1 - left :] for array in (parts, starts, lengths))
            parts[parts == failed[-1]] = -1
        return failed

    def _open(self, parts: Ints) -> None:
        for part in set(parts[self._access[parts] == _UNOPENED].tolist()):
            stream = self.stream(part)
            if not stream.chunk and (stream.stored != stream.size or stream.offset < 0):
                raise self.malformed(np.array([part]))
            mapped = None if stream.chunk else self._files.mapped(stream) or self._mirror(part)
            if mapped:
                self._table.attach(part, *mapped, BLOCK_SHIFT, stream.seed)
                self._views[part] = mapped.data
            self._access[part] = _MAPPED if mapped else _INDIRECT

    def _mirror(self, part: int) -> Mapped | None:
        if self._remote is None or (mirror := self._remote.open(part, self.stream(part))) is None:
            return None
        self._mirrored[part] = True
        return Mapped(mirror.data, mirror.sums, mirror.checked)

    @cached_property
    def _pieces(self) -> tuple[Ints, Ints]:
        """Each stream's unit of fetching or inflating, and the number of its first such piece.

        A number is left out between streams, so that no run of pieces spans two.
        """
        sizes = np.where(self._records["chunk"], self._records["chunk"], BLOCK).astype(np.int64)
        return sizes, offsets_of(-(-self.sizes // sizes) + 1)

    def _copy_indirect(self, ranges: Ints, out: Array) -> None:
        """Gather the pieces under the ranges into a scratch buffer, and copy from that."""
        ranges = self._inside(ranges)
        if self._remote is not None and not self._records["chunk"][ranges[0, 0]]:
            self._remote.copy(ranges, out)
            return
        parts, starts, lengths, targets = ranges[:, np.lexsort((ranges[1], ranges[0]))].copy()
        piece_sizes, first_piece = self._pieces
        size = piece_sizes[parts]
        first = first_piece[parts] + starts // size
        stop = first_piece[parts] + (starts + lengths - 1) // size + 1
        fresh = np.minimum(stop - first, np.diff(np.maximum.accumulate(stop), prepend=0))
        for group in split_by_size(fresh * size, _SCRATCH_BYTES):
            needed = IdSet.of_runs(first[group], stop[group])
            if self._records["chunk"][parts[0]]:
                numbers = needed.to_array()
                found = self._inflate(numbers)
            else:
                numbers = needed.starts
                found = self._fetch(needed)
            holder = numbers.searchsorted(first[group], side="right") - 1
            within = starts[group] - (numbers[holder] - first_piece[parts[group]]) * size[group]
            within += offsets_of(np.array([len(data) for data in found]))[holder]
            scratch = Table(1)
            scratch.attach(0, b"".join(found))
            scratch.copy(np.zeros_like(within), within, lengths[group], 1, out, targets[group])

    def _owners(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The stream of each piece, and the piece's number within it."""
        first_piece = self._pieces[1]
        parts = first_piece.searchsorted(numbers, side="right") - 1
        return parts, numbers - first_piece[parts]

    def _fetch(self, blocks: IdSet) -> list[bytes]:
        parts, firsts = self._owners(blocks.starts)
        runs = np.stack([parts, firsts, firsts + blocks.stops - blocks.starts], axis=1).tolist()
        streams = {part: self.stream(part) for part in set(parts.tolist())}
        return self._files.fetch([BlockRun(streams[part], *run) for part, *run in runs])

    @cached_property
    def _stored(self) -> "Streams":
        """The same streams, as they lie in their files."""
        records = self._records.copy()
        records["chunk"], records["size"] = 0, records["stored"]
        return Streams(self._files, records)

    def _inflate(self, numbers: Ints) -> list[bytes]:
        parts, chunks = self._owners(numbers)
        streams = {part: self.stream(part) for part in set(parts.tolist())}
        keys = [(streams[p], c) for p, c in zip(parts.tolist(), chunks.tolist(), strict=True)]
        cache = active_cache()
        found: list[bytes] = [cache.get((self._files.token, key)) for key in keys]
        unread = [index for index, data in enumerate(found) if data is None]
        if not unread:
            return found
        parts = parts[unread]
        starts, lengths = self._stored.read_offsets(parts, chunks[unread])
        edges = offsets_of(lengths)
        frames = np.empty(edges[-1], dtype=np.uint8)
        self._stored.copy(parts, starts, lengths, 1, frames)
        for index, (start, stop) in zip(unread, pairwise(edges.tolist()), strict=True):
            stream, chunk = keys[index]
            size = min(stream.chunk, stream.size - chunk * stream.chunk)
            data = decompress(frames.data[start:stop], size)
            if data is None:
                raise self._files.damage(stream, "holds a chunk that does not decompress")
            found[index] = data
            cache.put((self._files.token, keys[index]), data, size)
        return found

    def read_offsets(self, parts: Ints, entries: Ints) -> tuple[Ints, Ints]:
        """Starts and lengths from the table of offsets that opens each stream; 0 for no stream."""
        pairs = np.zeros((len(parts), 2), dtype=np.int64)
        self.copy(parts, entries, np.full(len(parts), 2), 8, pairs.reshape(-1).view(np.uint8))
        starts = pairs[:, 0].copy()
        lengths = pairs[:, 1] - starts
        # As unsigned, a negative length is too long as well. The caller allocates this much.
        if len(parts) and lengths.view(np.uint64).max() > self._largest:
            raise self.malformed(parts)
        return starts, lengths

    @cached_property
    def _largest(self) -> int:
        return int(self.sizes.max(initial=0))


def _in_bytes(parts: Ints, starts: Ints, lengths: Ints | None, unit: int) -> Ints:
    sizes = np.full_like(parts, unit) if lengths is None else lengths * unit
    return np.stack([parts, starts * unit, sizes])
