"""Checked access to the stored bytes of streams, mapped or fetched."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tensorwell._core.cache import active_cache
from tensorwell._core.dtypes import Array
from tensorwell._kernel import checksums
from tensorwell._layout.segments import BLOCK, Stream
from tensorwell._storage.store import ByteRange, Store
from tensorwell.errors import CorruptionError

_REMEMBERED_STREAMS = 4096
_SUMS_PER_PAGE = 4096


class DamagedFileError(CorruptionError):
    """A data file is missing, cut short or changed. A layer above adds what it held."""


class Mapped(NamedTuple):
    data: Array
    sums: Array
    checked: Array


class BlockRun(NamedTuple):
    stream: Stream
    first: int
    stop: int


class DataFiles:
    """The data files of one open database."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.token = object()
        """Marks this opening's entries in the shared cache, so that a new one checks anew."""
        self.unwritten: dict[str, Callable[[Stream], bytes | None]] = {}
        """Files that open transactions are still filling, and how to get a stream from each."""
        self._maps: WeakValueDictionary[str, Array] = WeakValueDictionary()
        # Remembered across versions, so that a commit does not make us check blocks again.
        self._streams: dict[Stream, Mapped] = {}

    def damage(self, stream: Stream, what: str) -> DamagedFileError:
        return DamagedFileError(f"The file {stream.key} of {self.store.location!r} {what}")

    def forget(self) -> None:
        """Let go of the maps that no reader is using."""
        self._streams = {}

    def mapped(self, stream: Stream) -> Mapped | None:
        """The stream's stored bytes in memory, not yet checked; or None if they must be fetched."""
        if found := self._streams.get(stream):
            return found
        key = stream.key
        if (source := self.unwritten.get(key)) and (pending := source(stream)) is not None:
            return _split(np.frombuffer(pending, np.uint8), stream)
        whole = self._maps.get(key)
        if whole is None:
            whole = self.store.map(key)
            if whole is None:
                return None
            self._maps[key] = whole
        if not 0 <= stream.offset <= stream.end <= len(whole):
            raise self.damage(stream, f"is cut short: it has {len(whole)} of {stream.end} bytes")
        streams = self._streams
        if len(streams) >= _REMEMBERED_STREAMS:
            with suppress(KeyError, RuntimeError, StopIteration):  # Another thread made room.
                del streams[next(iter(streams))]
        return streams.setdefault(stream, _split(whole[stream.offset : stream.end], stream))

    def fetch(self, runs: Sequence[BlockRun]) -> list[bytes]:
        """The checked bytes of runs of blocks, asked of the store all at once."""
        cache = active_cache()
        pages = {
            (run.stream, page): cache.get((self.token, run.stream, page))
            for run in runs
            for page in _pages_of(run)
        }
        unread = [page for page, sums in pages.items() if sums is None]
        ranges = [_data_range(run) for run in runs] + [_sums_range(*page) for page in unread]
        streams = [run.stream for run in runs] + [stream for stream, _ in unread]
        found: list[bytes] = []
        for data, wanted, stream in zip(
            self.store.read_ranges(ranges), ranges, streams, strict=True
        ):
            if data is None or len(data) != wanted.length:
                raise self.damage(stream, "is missing" if data is None else "is cut short")
            found.append(data)
        pages.update(zip(unread, found[len(runs) :], strict=True))
        for run, data in zip(runs, found, strict=False):
            sums = b"".join(pages[run.stream, page] for page in _pages_of(run))
            actual = checksums(data, BLOCK, (run.stream.seed + run.first) % 2**64)
            if not sums.startswith(actual, 8 * (run.first % _SUMS_PER_PAGE)):
                raise self.damage(run.stream, "fails its checksum")
        for page in unread:
            cache.put((self.token, *page), pages[page], len(pages[page]))
        return found[: len(runs)]


def _split(stored: Array, stream: Stream) -> Mapped:
    checked = np.zeros(stream.blocks, dtype=np.uint8)
    return Mapped(stored[: stream.stored], stored[stream.stored :], checked)


def _pages_of(run: BlockRun) -> range:
    return range(run.first // _SUMS_PER_PAGE, (run.stop - 1) // _SUMS_PER_PAGE + 1)


def _data_range(run: BlockRun) -> ByteRange:
    start, stop = run.first * BLOCK, min(run.stop * BLOCK, run.stream.stored)
    return ByteRange(run.stream.key, run.stream.offset + start, stop - start)


def _sums_range(stream: Stream, page: int) -> ByteRange:
    start = stream.offset + stream.stored + 8 * page * _SUMS_PER_PAGE
    return ByteRange(stream.key, start, min(8 * _SUMS_PER_PAGE, stream.end - start))
