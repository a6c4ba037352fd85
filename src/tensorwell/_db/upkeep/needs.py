"""Which stored data the versions that are kept need."""

from collections.abc import Iterable, Iterator

from tensorwell._db.commit.log import Log
from tensorwell._layout.segments import Stream


def streams_at(log: Log, version: int) -> Iterator[Stream]:
    for tensor in log.at(version).tensors():
        yield from tensor.streams()


def streams_added(log: Log, versions: Iterable[int]) -> Iterator[Stream]:
    """A version needs at most what the one before needs, and what its own commit brought in."""
    for record in log.records(versions):
        for op in record.ops:
            yield from op.streams()
