"""A workspace, view or tensor, laid out as the arrays of a file would be."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorwell._core.kinds import IMAGE_CODECS
from tensorwell._core.values import images
from tensorwell._core.values.columns import Column, zero_rows
from tensorwell._core.values.dtypes import Ints
from tensorwell._db.handles.tensor import Tensor
from tensorwell._sources.files.arrays.source import ArraySource
from tensorwell._sources.files.arrays.stored import Stored
from tensorwell._sources.files.arrays.workspaces import arrange
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.picking import Picker


def stored_contents(handle: Any, along: str | None, fields: Picker | None) -> Contents:
    """At the version that the handle shows now, with the workspaces inside it."""
    label = handle.path or "the database"
    columns: dict[str, TensorColumn] = {}
    attrs: dict[str, dict[str, Any]] = {}

    def add(workspace: Any, place: str) -> None:
        attrs[place] = dict(workspace.attrs)
        own = {name: TensorColumn(tensor, label) for name, tensor in workspace.tensors.items()}
        _find_rows(list(own.values()))
        columns.update({f"{place}/{name}".lstrip("/"): column for name, column in own.items()})
        for name, child in workspace.workspaces.items():
            add(child, f"{place}/{name}".lstrip("/"))

    if isinstance(handle, Tensor):
        columns[handle.name] = TensorColumn(handle._pinned(), label)
        _find_rows(list(columns.values()))
    else:
        add(handle.select(), "")
    if not columns and not any(attrs.values()) and len(attrs) == 1:
        return {"": ArraySource([label], {})}
    return arrange(Request((label,), along, fields), [label], columns, attrs)


def _find_rows(columns: list["TensorColumn"]) -> None:
    """Tensors of one length that are on no dimension at all are rows too, as for a dataset."""
    arrays = [column for column in columns if not column.scalar]
    if len({array.length for array in arrays}) == 1 and not any(any(a.dims or ()) for a in arrays):
        for array in arrays:
            array.dims = None


class TensorColumn(Stored):
    costly = False

    def __init__(self, tensor: Tensor, label: str, axis: int = 0) -> None:
        self._tensor, self.axis, self.scalar = tensor, axis, not tensor.ndim
        self.dims = tuple(dim if isinstance(dim, str) else None for dim in tensor.dims)
        self._source: Any = None
        if not self.scalar:
            self._source = tensor.__tensorwell_source__(along=self.dims[axis] if axis else None)
        field = tensor.field if self._source is None else self._source.schema[tensor.name]
        super().__init__(label, field, 1 if self._source is None else len(self._source))
        self.attrs = dict(tensor.attrs)
        self.codec = tensor.codec if tensor.codec in IMAGE_CODECS else None
        named = [dim for dim in self.dims if dim]
        growing = [dim for dim in named if not _is_fixed(tensor, dim)]
        # A matrix of genes by cells is common, and its rows are still the cells.
        self.leads = "cells" if "cells" in named else next(iter(growing), None)

    def along(self, axis: int) -> Stored:
        return TensorColumn(self._tensor, self.path, axis)

    def take(self, rows: Ints) -> Column:
        if self._source is not None:
            return self._source.read(rows, list(self._source.schema)).popitem()[1]
        column = zero_rows(self.field, len(rows))
        column[:] = self._tensor[()]
        return column

    def slab(self, start: int = 0, stop: int | None = None) -> Column:
        return self._slab(start, self.length if stop is None else min(stop, self.length))

    def _slab(self, start: int, stop: int) -> Column:
        return self.take(np.arange(start, stop, dtype=np.int64))

    def weigh(self, rows: Ints) -> int:
        return self._source.weigh(rows, list(self._source.schema)) if self._source else 0

    def weigh_slab(self, rows: Ints) -> int:
        if self.codec and self._source:
            return int(self._source.stored_bytes(rows, self._tensor.name))
        return self.weigh(rows)

    def slabs(self, spans: Sequence[slice]) -> Iterator[Column]:
        if self.codec is None:
            yield from super().slabs(spans)
            return
        for span in spans:
            files = self._tensor.encoded[span]
            for row in [row for row, file in enumerate(files) if file == b""]:  # never written
                files[row] = images.encode(self._tensor[span.start + row], self.codec)
            yield files


def _is_fixed(tensor: Tensor, dim: str) -> bool:
    return tensor._look(lambda reading, node: reading.dimension(node.parent, dim).fixed)
