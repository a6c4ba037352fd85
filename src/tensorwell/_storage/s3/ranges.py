"""Few requests of a good size for many ranges."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from tensorwell._storage.store import ByteRange

_WORTH_SKIPPING_BYTES = 128 << 10
_REQUEST_BYTES = 8 << 20


def plan_requests(ranges: Sequence[ByteRange], gap: int, most: int) -> list[ByteRange]:
    """Sorted requests of up to `most` bytes that cover the ranges, and gaps of up to `gap`."""
    spans: list[list[Any]] = []
    for key, start, length in sorted(ranges):
        # An empty range still has to find out whether the key exists.
        stop = start + max(length, 1)
        if spans and spans[-1][0] == key and start <= spans[-1][2] + gap:
            spans[-1][2] = max(spans[-1][2], stop)
        else:
            spans.append([key, start, stop])
    return [
        ByteRange(key, at, min(most, stop - at))
        for key, start, stop in spans
        for at in range(start, stop, most)
    ]


def read_merged(
    ranges: Sequence[ByteRange],
    read: Callable[[list[ByteRange]], list[Any]],
    gap: int = _WORTH_SKIPPING_BYTES,
    most: int = _REQUEST_BYTES,
) -> list[Any]:
    """As `Store.read_ranges`, given a way to `read` many requests at once."""
    requests = plan_requests(ranges, gap, most)
    replies, starts = read(requests), [request[:2] for request in requests]
    found: list[Any] = []
    for key, start, length in ranges:
        first = bisect_right(starts, (key, start)) - 1
        stop = bisect_right(starts, (key, start + max(length, 1) - 1))
        if any(reply is None for reply in replies[first:stop]):
            found.append(None)
            continue
        pieces = [
            replies[index][max(start - at, 0) : start + length - at]
            for index, (_, at) in enumerate(starts[first:stop], first)
        ]
        found.append(pieces[0] if len(pieces) == 1 else b"".join(pieces))
    return found
