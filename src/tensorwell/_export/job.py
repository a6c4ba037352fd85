"""What a writer is given."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tensorwell._core.values.columns import Batch, row_count
from tensorwell._sources.files.common.source import (
    Contents,
    FileSource,
    in_large_batches,
    stream_rows,
)
from tensorwell.errors import SchemaError


class Job:
    """`chosen` says that the caller has picked fields or a dimension, and expects no others."""

    def __init__(
        self,
        contents: Contents,
        target: Path,
        progress: Callable[[int, int], object] | None,
        *,
        chosen: bool,
    ) -> None:
        self.contents, self.target, self._chosen = contents, target, chosen
        self._progress, self._done = progress, 0
        self._total = sum(map(len, contents.values()))

    def batches(self, table: FileSource, *, encoded: bool = False) -> Iterator[Batch]:
        """Every row of every field. Images are pixels, unless `encoded`."""
        names = list(table.schema)
        counted = any(table is source for source in self.contents.values())
        if not names:
            return
        decoded = table.images and not encoded
        for batch in in_large_batches(
            stream_rows(table, names) if decoded else table.stream(names)
        ):
            yield batch
            if counted and self._progress:
                self._done += row_count(batch[names[0]])
                self._progress(self._done, self._total)

    def with_rows(self) -> Contents:
        found = {place: source for place, source in self.contents.items() if source.schema}
        if not found:
            raise SchemaError(
                f"There are no rows to write to {self.target.name!r}; export to HDF5 or Zarr."
            )
        return found

    def note_left_out(self, names: Sequence[str], why: str) -> None:
        if names and not self._chosen:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            warnings.warn(
                f"{self.target.name!r} leaves out {', '.join(map(repr, names[:8]))}{more}: {why}. "
                "Export them with fields= or along=, or export everything to HDF5 or Zarr.",
                stacklevel=4,
            )


def tables_of(source: FileSource) -> list[FileSource]:
    """A workspace's rows, then those of its further dimensions and of its fixed tensors."""
    return [source, *source.annotations.values(), *source.constants.values()]


def dims_of(table: FileSource, name: str, first: str | None) -> list[str | None]:
    """The dimension of each axis of a tensor, where `first` is that of the table's rows."""
    dims = list(table.axes.get(name, [None] * len(table.schema[name].shape)))
    dims.insert(table.row_axes.get(name, 0), first)
    return dims


def whole_shape(table: FileSource, name: str, axis: int) -> list[int]:
    """The shape of a tensor whose rows run along `axis`. A ragged axis counts as 0."""
    shape = [size or 0 for size in table.schema[name].shape]
    return [] if table.scalar else [*shape[:axis], len(table), *shape[axis:]]


def chosen_compression(given: str | None, choices: Sequence[str]) -> str | None:
    """One of `choices`, or None, which may also be spelled "none"."""
    if given not in (*choices, "none", None):
        raise SchemaError(f"compression is {given!r}; choose from {', '.join(choices)}, none.")
    return None if given == "none" else given


def cannot_hold(format: str, name: str, what: str, remedy: str = "") -> SchemaError:
    return SchemaError(
        f"{name!r} {what}, which {format} cannot hold; {remedy}leave it out with fields=, or "
        "export to Parquet or Zarr."
    )
