"""Packed frames in NumPy, byte for byte as in C. docs/format.md has their layout."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Words: TypeAlias = NDArray[np.uint64]

DIFFERENCES, FLOATS, RUNS, EXCEPTIONS, LEAD, RAW = 4, 8, 16, 32, 64, 128
UNSIGNED, SIGNED, FLOAT, OFFSETS = range(4)
"""What a plane holds. Offsets are read two at a time, so they are never coded as differences."""
CHUNK_SHIFTS = range(8, 13)
SLACK = 32
_MOST_LISTED, _WIDEST_CODE, _WHOLE_WORD, _SHORTEST_RUN = 255, 32, 64, 16
_ALL = 2**64 - 1
_POWERS = np.uint64(1) << np.arange(_WIDEST_CODE + 1, dtype=np.uint64)


class _Codes(NamedTuple):
    mode: int
    bits: int
    base: int
    size: int
    codes: Words
    places: NDArray[np.intp]
    values: Words

    def stored(self, width: int) -> bytes:
        listed = b""
        if len(self.places):
            listed = bytes([len(self.places)]) + self.places.astype("<u2").tobytes()
            listed += self.values[self.places].astype(f"<u{width}").tobytes()
        each = np.unpackbits(self.codes.view(np.uint8).reshape(-1, 8), 1, self.bits, "little")
        return listed + np.packbits(each, bitorder="little").tobytes()


def _fitted(values: Words, keys: Words, odd: Any, flip: int, mode: int, width: int) -> _Codes:
    """The fewest bytes for `keys`, which are in the order of their values, less the least.

    One that is `odd`, or too wide for the others' bits, is an exception.
    """
    least = int(keys[~odd].min(initial=_ALL))
    codes = np.where(odd, np.uint64(_ALL), keys - np.uint64(least))
    needing = np.bincount(_POWERS.searchsorted(codes, "right"), minlength=len(_POWERS))
    best, size = _WHOLE_WORD, 8 * len(keys) if width == 8 and not mode else 2**30
    for bits, fitting in enumerate(needing.cumsum()[: min(_WIDEST_CODE, 8 * width) + 1].tolist()):
        wider = len(keys) - fitting
        cost = (len(keys) * bits + 7) // 8 + (wider and 1 + wider * (2 + width))
        if wider <= _MOST_LISTED and cost < size:
            best, size = bits, cost
    places = np.flatnonzero(codes >> np.uint64(best) if best != _WHOLE_WORD else ())
    codes[places] = 0
    return _Codes(mode, best, least ^ flip, size, codes, places, values)


def _coded_values(values: Words, width: int, kind: int) -> _Codes:
    if width >= 4 and kind == FLOAT:
        with np.errstate(invalid="ignore"):
            reals = values.astype(f"u{width}").view(f"f{width}").astype(np.float64)
            numbers = np.where((reals >= -(2**31)) & (reals < 2**31), reals, 0).astype(np.int64)
        odd = (numbers != reals) | ((numbers == 0) & (values != 0))
        if odd.sum() <= min(len(values) // 8, _MOST_LISTED):
            return _fitted(values, (numbers + 2**31).view(np.uint64), odd, 2**31, FLOATS, width)
    flip = (kind == SIGNED) << 8 * width - 1
    return _fitted(values, values ^ np.uint64(flip), np.zeros(len(values), bool), flip, 0, width)


def _coded_differences(elements: Words, width: int) -> _Codes | None:
    steps = np.diff(elements, prepend=np.uint64(0)) & np.uint64(_ALL >> 64 - 8 * width)
    odd = steps >> np.uint64(8 * width - 1) > 0
    if len(steps) < 2 or odd[1:].sum() > len(steps) // 8:
        return None
    odd[0] = True
    return _fitted(steps, steps, odd, 0, DIFFERENCES, width)


def _runs(elements: Words) -> tuple[int, Any, Words]:
    """The value that has the longest run, its long runs, and the elements outside them."""
    starts = np.flatnonzero(np.append(True, elements[1:] != elements[:-1]))
    lengths = np.diff(starts, append=len(elements))
    value = elements[starts[lengths.argmax()]]
    is_run = (elements[starts] == value) & (lengths >= _SHORTEST_RUN)
    is_run &= is_run.cumsum() <= _MOST_LISTED
    table = np.stack([starts, lengths], axis=1)[is_run].astype("<u2")
    return int(value), table, elements[~is_run.repeat(lengths)]


def _frame(chunk: bytes, lead: int, width: int, kind: int) -> bytes:
    """A coding that is slower to read must save an eighth."""
    count, trail = divmod(len(chunk) - lead, width)
    elements = np.frombuffer(chunk, f"<u{width}", count, lead).astype(np.uint64)
    best, runs = _coded_values(elements, width, kind), b""
    if best.bits and count and len((found := _runs(elements))[1]):
        value, table, outside = found
        listed = bytes([len(table)]) + value.to_bytes(width, "little") + table.tobytes()
        if len(listed) + (between := _coded_values(outside, width, kind)).size < best.size:
            best, runs = between, listed
    size = len(runs) + best.size
    steps = _coded_differences(elements, width) if kind <= SIGNED else None
    if steps is not None and steps.size < size - size // 8:
        best, runs, size = steps, b"", steps.size
    leading = bytes([lead]) + chunk[:lead] if lead else b""
    if 2 + width + len(leading) + size + trail > len(chunk) - len(chunk) // 8:
        return bytes([RAW]) + chunk
    mode = width.bit_length() - 1 | best.mode | RUNS * bool(runs) | LEAD * bool(lead)
    head = bytes([mode | EXCEPTIONS * bool(len(best.places)), best.bits])
    base = best.base.to_bytes(8, "little")[:width]
    return head + base + leading + runs + best.stored(width) + chunk[len(chunk) - trail :]


def pack(
    data: Any, planes: NDArray[np.int64], shift: int, every: int, out: Any, /
) -> tuple[int, int]:
    """Write a packed stream of each `every`-th chunk of `2**shift` bytes. More than 1 samples.

    `planes` has three numbers for each stretch of `data`: its first byte, the width of its
    elements, and what they are. A chunk is coded as the plane that its middle lies in. Returns the
    stream's length, and the first bytes of all its frames, ORed.
    """
    content, sink = np.frombuffer(data, np.uint8), np.frombuffer(out, np.uint8)
    firsts, widths, kinds = (planes.reshape(-1)[n::3].tolist() for n in range(3))
    is_known = shift in CHUNK_SHIFTS and every > 0 and len(content) < 2**31
    is_known &= firsts[:1] == [0] and firsts == sorted(firsts) and len(firsts) == len(kinds)
    is_known &= set(widths) <= {1, 2, 4, 8} and set(kinds) <= set(range(4))
    starts = range(0, len(content), every << shift if is_known else 1)
    if not is_known or len(sink) < 4 + len(starts) * (5 + (1 << shift)) + SLACK:
        raise ValueError("expected planes, a known chunk size, and room enough")
    frames, modes = [], 0
    for start in starts:
        chunk = content[start : start + (1 << shift)].tobytes()
        plane = sum(first <= start + len(chunk) // 2 for first in firsts) - 1
        lead = min((firsts[plane] - start) % widths[plane], len(chunk))
        frames.append(_frame(chunk, lead, widths[plane], kinds[plane]))
        modes |= frames[-1][0]
    directory = np.cumsum([4 * len(frames) + 4, *map(len, frames)]).astype("<u4")
    stream = b"".join([directory.tobytes(), *frames, bytes(SLACK)])
    sink[: len(stream)] = np.frombuffer(stream, np.uint8)
    return len(stream), modes


class _Reader:
    def __init__(self, frame: Bytes) -> None:
        self.rest = frame

    def take(self, count: int, width: int = 1) -> Any:
        if count * width > len(self.rest):
            raise IndexError("a frame is malformed")
        taken, self.rest = self.rest[: count * width], self.rest[count * width :]
        return taken.view(f"<u{width}")

    def number(self, width: int = 1) -> int:
        return int(self.take(1, width)[0])


def _ensure(condition: Any) -> None:
    if not condition:
        raise IndexError("a frame is malformed")


def unpacked(frame: Bytes, size: int) -> Bytes:
    """The `size` bytes that a frame holds."""
    reader = _Reader(frame)
    if (mode := reader.number()) & RAW:
        _ensure(mode == RAW and len(reader.rest) == size)
        return reader.rest
    width = 1 << (mode & 3)
    bits, base = reader.number(), reader.number(width)
    leading = reader.take(reader.number() if mode & LEAD else 0)
    _ensure(len(leading) < width and len(leading) <= size and not (mode & FLOATS and width < 4))
    _ensure(not (mode & DIFFERENCES and mode & (FLOATS | RUNS)))
    is_word = bits == _WHOLE_WORD and width == 8 and not mode & (FLOATS | DIFFERENCES)
    _ensure(is_word or bits <= min(_WIDEST_CODE, 8 * width))
    count, trail = divmod(size - len(leading), width)
    elements, is_coded = np.empty(count, f"<u{width}"), np.ones(count, bool)
    if mode & RUNS:
        runs, reached = reader.number(), 0
        elements[:] = reader.number(width)
        for start, length in reader.take(2 * runs, 2).reshape(-1, 2).tolist():
            _ensure(reached <= start and (reached := start + length) <= count)
            is_coded[start:reached] = False
    coded = int(np.count_nonzero(is_coded))
    places = reader.take(reader.number() if mode & EXCEPTIONS else 0, 2).astype(np.int64)
    exceptions = reader.take(len(places), width)
    _ensure(not len(places) or ((np.diff(places) > 0).all() and places[-1] < coded))
    numbers = _codes(reader.take((coded * bits + 7) // 8), coded, bits) + np.uint64(base)
    _ensure(len(reader.rest) == trail)
    if mode & FLOATS:
        numbers = numbers.astype(np.int32).astype(f"<f{width}").view(elements.dtype)
    numbers[places] = exceptions
    elements[is_coded] = numbers.cumsum() if mode & DIFFERENCES else numbers
    return np.concatenate([leading, elements.view(np.uint8), reader.rest])


def _codes(stored: Bytes, count: int, bits: int) -> Words:
    padded = np.concatenate([stored, np.zeros(8, np.uint8)])
    words: Words = np.ndarray(len(stored) + 1, np.uint64, padded, strides=(1,))
    starts = np.arange(count) * bits
    codes: Words = words[starts >> 3] >> (starts & 7).view(np.uint64)
    return codes & np.uint64(_ALL >> 64 - bits)
