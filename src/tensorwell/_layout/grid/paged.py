"""A list of fixed-size records that is cheap to extend, to save and to open, however long."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

_SMALLEST_PAGE = 32
_PAGES_PER_LEVEL = 8
_LARGEST_PAGE = _SMALLEST_PAGE * _PAGES_PER_LEVEL**3

Fetch: TypeAlias = Callable[[Sequence["Page"]], list[bytes]]


@dataclass
class Page:
    name: str
    size: int
    fetch: Fetch | None = None
    data: bytes | None = field(default=None, repr=False)


class Paged:
    """Saved pages, read on first use, and then a tail in memory. The records never change."""

    def __init__(self, width: int, tail: bytes = b"", pages: tuple[Page, ...] = ()) -> None:
        self.width = width
        # One attribute, so that another thread never sees half of a `save`.
        self._parts = pages, tail

    def __len__(self) -> int:
        pages, tail = self._parts
        return (sum(page.size for page in pages) + len(tail)) // self.width

    @property
    def tail(self) -> bytes:
        return self._parts[1]

    def plus(self, records: bytes) -> "Paged":
        pages, tail = self._parts
        return Paged(self.width, tail + records, pages)

    def since(self, start: int = 0) -> bytes:
        """The records from number `start` on."""
        return b"".join(self.pieces(start))

    def pieces(self, start: int = 0) -> list[bytes]:
        """The same, without joining them."""
        pages, tail = self._parts
        skip = start * self.width
        while pages and pages[0].size <= skip:
            pages, skip = pages[1:], skip - pages[0].size
        unread = [page for page in pages if page.data is None]
        if unread and (fetch := unread[0].fetch):
            for page, data in zip(unread, fetch(unread), strict=True):
                page.data = data
        first, *rest = [*(page.data or b"" for page in pages), tail]
        return [first[skip:], *rest]

    def possible_pages(self) -> Iterator[memoryview]:
        """Every page that `save` makes of this list, or made of it when it was shorter."""
        records, count = memoryview(self.since()), _LARGEST_PAGE
        while count >= _SMALLEST_PAGE:
            size, count = count * self.width, count // _PAGES_PER_LEVEL
            yield from (records[at : at + size] for at in range(0, len(records) - size + 1, size))

    def save(self, write: Callable[[bytes], str]) -> tuple[tuple[Page, ...], bytes]:
        """Move records from the tail into pages, and return both.

        The cuts depend on the length alone, so every process makes the same pages. Eight pages of
        one size become one, which keeps their number small.
        """
        count, sizes, size = len(self), list[int](), _LARGEST_PAGE
        while size >= _SMALLEST_PAGE:
            sizes += [size * self.width] * (count // size)
            count, size = count % size, size // _PAGES_PER_LEVEL
        pages: list[Page] = []
        for page, size in zip(self._parts[0], sizes, strict=False):
            if page.size != size:
                break
            pages.append(page)
        rest = self.since(sum(page.size for page in pages) // self.width)
        for size in sizes[len(pages) :]:
            data, rest = rest[:size], rest[size:]
            pages.append(Page(write(data), size, data=data))
        self._parts = tuple(pages), rest
        return self._parts
