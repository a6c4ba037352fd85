"""A source's rows, in batches that are worth a segment each."""

from collections.abc import Iterator, Sequence
from itertools import chain

from tensorwell._core.values.columns import Batch, Column, column_bytes, concat_rows, row_count
from tensorwell._sources.files.common.source import STREAM_BYTES, FileSource

_SAMPLED_ROWS = 64


def in_large_batches(table: FileSource, names: Sequence[str]) -> Iterator[tuple[Batch, int]]:
    """Batches with their row counts. Small ones, as of many small files, are joined."""
    held: list[Batch] = []
    size = 0
    for batch in chain(table.stream(names), [None]):
        if batch is not None:
            held.append(batch)
            size += sum(map(_weight, batch.values()))
        if held and (batch is None or size >= STREAM_BYTES // 4):
            joined = {name: _join([part[name] for part in held]) for name in names}
            held, size = [], 0
            yield joined, row_count(joined[names[0]])


def _weight(column: Column) -> int:
    if isinstance(column, list):  # encoded images
        return sum(map(len, filter(None, column)))
    count = row_count(column)
    if column.dtype.kind != "O" or count <= _SAMPLED_ROWS:
        return column_bytes(column)
    step = count // _SAMPLED_ROWS
    return column_bytes(column[::step]) * step


def _join(columns: list[Column]) -> Column:
    return list(chain(*columns)) if isinstance(columns[0], list) else concat_rows(columns)
