"""A file's arrays of one length, as a source."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from tensorwell._core.memory.spans import weighed_spans
from tensorwell._core.values.columns import Batch
from tensorwell._core.values.digest import digest
from tensorwell._core.values.dtypes import Ints
from tensorwell._sources.files.arrays.stored import Stored
from tensorwell._sources.files.common.source import STREAM_BYTES, FileSource
from tensorwell.errors import FormatError

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 4, 8


class ArraySource(FileSource):
    """Stored arrays of one length."""

    def __init__(
        self, files: Sequence[str], columns: Mapping[str, Stored], row_dim: str | None = None
    ) -> None:
        length = next((column.length for column in columns.values()), 0)
        super().__init__(files, {name: column.field for name, column in columns.items()}, length)
        self.columns, self.row_dim = columns, row_dim
        for name, column in columns.items():
            if column.length != length:
                raise FormatError(
                    f"In {column.path!r}, {name!r} has {column.length} {row_dim or 'rows'}, but "
                    f"{next(iter(columns))!r} has {length}; the file is damaged."
                )
            self.field_attrs[name] = column.attrs
            if column.codec:
                self.images[name] = column.codec
            if column.dims:
                others = [dim for axis, dim in enumerate(column.dims) if axis != column.axis]
                self.axes[name] = (*others, *[None] * (len(column.field.shape) - len(others)))
                self.row_axes[name] = column.axis

    def _heaviest(self, fields: Sequence[str]) -> Stored:
        return max((self.columns[name] for name in fields), key=lambda column: column.row_bytes)

    @property
    def costly(self) -> bool:
        return bool(self.columns) and self._heaviest(list(self.columns)).costly

    def blocks(self) -> int | None:
        return self._heaviest(list(self.columns)).block_rows if self.costly else None

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        return {name: self.columns[name].take(rows) for name in fields}

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        return sum(self.columns[name].weigh(rows) for name in fields)

    def stream(self, fields: Sequence[str]) -> Iterator[Batch]:
        columns = [self.columns[name] for name in fields]

        def weigh(rows: Ints) -> int:
            return sum(column.weigh_slab(rows) for column in columns)

        most = max(1, STREAM_BYTES // sum(column.field.row_bytes or 8 for column in columns))
        chunk = max(columns, key=lambda column: column.row_bytes).chunk_rows
        heaviest = weigh(np.linspace(0, len(self) - 1, 64).astype(np.int64)) if len(self) else 0
        unit = chunk if chunk * heaviest // 64 <= STREAM_BYTES else 1
        spans = list(
            weighed_spans(len(self), unit, max(unit, most - most % unit), STREAM_BYTES, weigh)
        )
        for slabs in zip(*(column.slabs(spans) for column in columns), strict=True):
            yield dict(zip(fields, slabs, strict=True))

    def fingerprint(self) -> str:
        if not any(map(os.path.isdir, self.files)):
            return super().fingerprint()
        # A folder of chunks may hold millions of files, so sample its rows instead.
        starts = sorted({0, len(self) // 2, max(0, len(self) - _SAMPLED_ROWS)})
        columns = list(self.columns.values())[:_SAMPLED_COLUMNS]
        samples = [digest(c.slab(at, at + _SAMPLED_ROWS)) for c in columns for at in starts]
        return xxhash.xxh3_64_hexdigest(" ".join(samples).encode())
