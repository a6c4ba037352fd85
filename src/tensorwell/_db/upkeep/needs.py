"""Which stored data the versions that are kept need."""

from collections.abc import Iterator, Sequence

from tensorwell._db.commit.log import Log
from tensorwell._layout.segments import Stream


def needed_streams(log: Log, spared: Sequence[int], first: int, last: int) -> Iterator[Stream]:
    """For the `spared` versions, and every version from `first` to `last`. May repeat."""
    for version in (*spared, first):
        for tensor in log.at(version).tensors():
            yield from tensor.streams()
    for record in log.records(range(first + 1, last + 1)):
        for op in record.ops:
            yield from op.streams()
