"""The records that say where a segment's bytes are."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh64_intdigest

from tensorwell._util.arrays import Array

BLOCK_SHIFT = 12
BLOCK = 1 << BLOCK_SHIFT
"""The bytes under one checksum: a page, so that checking a row reads nothing more from disk."""

PACKED = 1 << 31
"""In a stream's `chunk`, beside the size: its frames are packed, and decode within a copy."""

STREAM_ALIGNMENT = 64
SEGMENT_BYTES = 64 << 20
SEGMENT_ROWS = 1 << 21
DATA = "data"

_STREAM = struct.Struct("<16sIIqqq")
STREAM = np.dtype(
    [
        ("transaction", "V16"),
        ("number", "<u4"),
        ("chunk", "<u4"),
        ("offset", "<i8"),
        ("stored", "<i8"),
        ("size", "<i8"),
    ]
)
SEGMENT = np.dtype(
    [
        ("start", "<i8"),
        ("rows", "<i8"),
        ("data", STREAM),
        ("index", STREAM),
        ("low", "<i8"),
        ("high", "<i8"),
    ]
)


def file_key(transaction: bytes, number: int) -> str:
    return f"{DATA}/{transaction.hex()}-{number}"


class Stream(NamedTuple):
    """`size` bytes, kept as `stored` bytes at `offset` of a data file, and then their checksums.

    With a `chunk`, each run of that many bytes is compressed, or packed, on its own.
    """

    transaction: bytes = bytes(16)
    number: int = 0
    chunk: int = 0
    offset: int = 0
    stored: int = 0
    size: int = 0

    @property
    def key(self) -> str:
        return file_key(self.transaction, self.number)

    @property
    def seed(self) -> int:
        """Ties the checksums to this place, so that bytes from another place fail them."""
        return xxh64_intdigest(struct.pack("<16sIq", self.transaction, self.number, self.offset))

    @property
    def packed_shift(self) -> int:
        """The logarithm of a packed chunk's size, or -1 if that is none. 0 for other streams."""
        size = self.chunk - PACKED
        return 0 if size < 0 else size.bit_length() - 1 if size > 1 and not size & size - 1 else -1

    @property
    def blocks(self) -> int:
        return -(-self.stored // BLOCK)

    @property
    def end(self) -> int:
        return self.offset + self.stored + 8 * self.blocks


def streams_of(records: Array) -> list[Stream]:
    found = records["data"].tolist() + records["index"].tolist()
    return [stream for stream in map(Stream._make, found) if stream.stored]


def spare_ranges(streams: Iterable[Stream], size: int) -> Iterator[tuple[int, int]]:
    """Where a file of that size has room for more streams than these."""
    streams = sorted(streams, key=lambda stream: stream.offset)
    ends = [0, *(stream.end + -stream.end % STREAM_ALIGNMENT for stream in streams)]
    starts = [*(stream.offset for stream in streams), size]
    return ((end, start) for end, start in zip(ends, starts, strict=True) if end < start)


def pack_segment(start: int, rows: int, data: Stream, index: Stream, bounds: bytes) -> bytes:
    return struct.pack("<qq", start, rows) + _STREAM.pack(*data) + _STREAM.pack(*index) + bounds
