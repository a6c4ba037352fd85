"""Where a source's fields land: their tensors, their dimensions, and the places along those."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorwell._api.editor import Editor
from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._db.query.keys import rearranged
from tensorwell._db.query.source import annotations_of
from tensorwell._db.state.snapshot import FORBIDDEN
from tensorwell._media.image_kind import IMAGE_CODECS
from tensorwell._model.columns import build, column_of, same_values
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.labels import MismatchError, check_scalars, coordinates_in
from tensorwell._model.source import RowSource
from tensorwell._sources.base import FileSource, in_large_batches
from tensorwell._sources.tables.decoded import image_decoder
from tensorwell._util.arrays import DType, Ints, is_sparse, scipy_sparse
from tensorwell.errors import SchemaError


def tensor_name(name: str) -> str:
    """A column may be called "km/h", or nothing at all. A tensor may not."""
    allowed = FORBIDDEN.sub("_", name)
    return f"_{allowed}" if allowed in ("", ".", "..") else allowed


@contextmanager
def refusing_mismatch() -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise SchemaError(
            f"The workspace and the source differ in {error.what}; {error.remedy}."
        ) from None


def add_attrs(owner: Any, attrs: Mapping[str, Any]) -> None:
    """What the owner has already stays, except that categories accumulate."""
    for key, value in attrs.items():
        if key not in owner.attrs:
            owner.attrs[key] = value
        elif (
            key == "categories"
            and isinstance(known := owner.attrs[key], list)
            and isinstance(value, list)
        ):
            seen = set(map(repr, known))
            if new := [label for label in value if repr(label) not in seen]:
                owner.attrs[key] = known + new


class IngestTarget:
    """One table of a source, matched to one workspace."""

    def __init__(
        self,
        workspace: Editor,
        source: FileSource,
        dim: str | None,
        chunks: Mapping[str, Any] | None = None,
    ) -> None:
        self.workspace, self.source, self._chunks = workspace, source, chunks or {}
        self._tables = [source, *source.annotations.values(), *source.constants.values()]
        self._names: dict[str, str] = {}
        taken: dict[str, str] = {}
        for name in (name for table in self._tables for name in table.schema):
            self._names[name] = tensor_name(name)
            if taken.setdefault(self._names[name], name) != name:
                raise SchemaError(
                    f"The fields {taken[self._names[name]]!r} and {name!r} would both be the "
                    f"tensor {self._names[name]!r}; leave one out with fields=."
                )
        self.look_again()
        self.dim = dim or self._row_dim()
        # The workspace's name for each of the source's dimensions, where a tensor shows it.
        self.dims: dict[str, str] = {}
        for name in (name for name in source.axes if name in self._tensors):
            others = list(self._axes[name])
            if self.dim in others:
                others.remove(self.dim)
                pairs = zip(source.axes[name], others, strict=False)
                self.dims |= {
                    own: own if own in others else there
                    for own, there in pairs
                    if own and isinstance(there, str)
                }
        if source.row_dim:
            self.dims[source.row_dim] = self.dim
        if (
            any(self.dims.get(own, own) == self.dim for own in self.further_sizes())
            and source.schema
        ):
            raise SchemaError(
                f"The source has a further dimension {self.dim!r}; give along={self.dim!r} to take "
                "its rows along that, or give another dim."
            )
        # For a dimension, where each of the source's positions lies, unless that is the same.
        self.places: dict[str, Ints] = {}

    def look_again(self) -> None:
        """After tensors have been replaced."""
        tensors = self.workspace.tensors
        self._tensors = {name: tensors[own] for name, own in self._names.items() if own in tensors}
        self._axes: dict[str, tuple[Any, ...]] = {n: t.dims for n, t in self._tensors.items()}

    def annotations(self, dim: str) -> RowSource | None:
        """The stored tensors that run along a further dimension."""
        workspace, rows = self.workspace, self.dim if self.has(self.dim) else None

        def look(reading: SnapshotReader) -> RowSource | None:
            along = rows and reading.dimension(workspace._uid, rows).uid
            further = reading.dimension(workspace._uid, dim).uid
            return annotations_of(workspace._cut(reading), further, along)

        return workspace._scope.read(look)

    def is_inside_rows(self, dim: str) -> bool:
        """Whether it is an axis of rows that are stored whole, and so cannot grow."""
        return any(
            dim in table.axes.get(name, ()) and (field.ragged or name in table.images)
            for table in self._tables
            for name, field in table.schema.items()
        )

    def _row_dim(self) -> str:
        own = self.source.row_dim or "rows"
        known = [self._axes[name] for name in self.source.schema if name in self._tensors]
        shared = [dim for dims in known[:1] for dim in dims if all(dim in other for other in known)]
        named = [dim for dim in shared if isinstance(dim, str)]
        return own if own in named or not named else named[0]

    def further_sizes(self) -> dict[str, int]:
        """The length of each of the source's dimensions but the rows'."""
        sizes = {dim: len(labels) for dim, labels in self.source.annotations.items()}
        for table in self._tables:
            for name, field in table.schema.items():
                for dim, size in zip(table.axes.get(name, ()), field.shape, strict=False):
                    if (
                        dim
                        and dim != self.source.row_dim
                        and sizes.setdefault(dim, size or 0) != size
                    ):
                        raise SchemaError(
                            f"{name!r} has {size} {dim}, but the source has {sizes[dim]}; leave it "
                            "out with fields=."
                        )
        return sizes

    def has(self, dim: str) -> bool:
        """Whether the dimension is the workspace's own, or one from above that its tensors use.

        `dimensions` would read the lengths, and so conflict with every other append.
        """
        workspace = self.workspace
        own = workspace._scope.read(lambda reading: reading.node(workspace._uid).dimensions)
        return dim in own or any(dim in tensor.dims for tensor in workspace.tensors.values())

    def length(self, dim: str) -> int:
        uid = self.workspace._uid
        return int(self.workspace._scope.read(lambda r: r.length(r.dimension(uid, dim).uid)))

    def is_new(self, name: str) -> bool:
        return name not in self._tensors

    def tensor(self, name: str) -> Any:
        return self._tensors[name]

    def _further(self, table: FileSource, name: str) -> list[str | int | None]:
        shape = table.schema[name].shape
        pairs = zip(table.axes.get(name, [None] * len(shape)), shape, strict=True)
        return [size if dim is None else self.dims.get(dim, dim) for dim, size in pairs]

    def ensure(
        self,
        table: FileSource,
        name: str,
        first: str | int,
        *,
        nullable: bool = False,
        outer: bool = False,
    ) -> None:
        """Create the field's tensor if need be. `nullable` is for one that some positions lack.

        A measurement in an `outer` join gets the fill NaN, so that its gaps need not be stored.
        """
        field, attrs = table.schema[name], table.field_attrs.get(name, {})
        if self.is_new(name):
            dims = self._further(table, name)
            is_grid = any(table.axes.get(name, ())) and field.row_bytes and not field.nullable
            has_gaps = outer and is_grid and not nullable and _is_measured(field.dtype, attrs)
            dims.insert(table.row_axes.get(name, 0), first)
            self._axes[name] = () if table.scalar else tuple(dims)
            self._tensors[name] = self.workspace.create_tensor(
                self._names[name],
                field.type_name,
                self._axes[name],
                chunks=self._chunks.get(name),
                codec=table.images.get(name, "auto"),
                sparse=field.sparse,
                fill=np.nan if has_gaps else None,
                nullable=field.nullable or (nullable and not field.sparse and dims[0] == first),
            )
            attrs = attrs if self._names[name] == name else {**attrs, "source_name": name}
        elif isinstance(first, str) and first not in self._axes[name]:
            raise SchemaError(
                f"The tensor {self._tensors[name].path!r} lies on {self._axes[name]}, not on "
                f"{first!r}; give its dimension as dim, or ingest into another workspace."
            )
        elif name in table.images and self._tensors[name].dtype != field.dtype:
            bits = 8 * self._tensors[name].dtype.itemsize
            if self._tensors[name].codec in IMAGE_CODECS:
                raise SchemaError(
                    f"The images of {name!r} are {field.dtype}, but the stored ones have {bits} "
                    f"bits; give bits={bits} to rescale them, or ingest into another workspace."
                )
        add_attrs(self._tensors[name], attrs)

    def values(self, table: FileSource, batch: Batch, dim: str) -> Batch:
        """A batch as `append` takes it: by tensor, in the tensors' order of axes and positions."""
        values = {}
        for name, column in batch.items():
            tensor = self._tensors[name]
            if name in table.images and tensor.codec not in IMAGE_CODECS:
                column = _decoded(table, name, column)
            for axis, further in enumerate(self._further(table, name), start=1):
                if further in self.places:
                    column = self._spread(name, column, axis, str(further))
            values[self._names[name]] = _turned(column, self._axes[name].index(dim))
        return values

    def _spread(self, name: str, column: Rows, axis: int, dim: str) -> Rows:
        places, size = self.places[dim], self.length(dim)
        if is_sparse(column):
            parts = column.data.copy(), places[column.indices], column.indptr
            return scipy_sparse().csr_array(parts, shape=(column.shape[0], size)).sorted_indices()
        origins = np.zeros(size, np.int64)
        origins[places] = np.arange(len(places))
        spread = column.take(origins, axis=axis)
        if size > len(places):
            absent = np.setdiff1d(np.arange(size), places, assume_unique=True)
            np.moveaxis(np.asarray(spread), axis, 0)[absent] = _blank(self._tensors[name])
        return spread

    def append_labels(self, labels: FileSource, batch: Batch, dim: str) -> None:
        """Grow a further dimension. The other tensors on it get blank cells there."""
        values, count = self.values(labels, batch, dim), len(column_of(next(iter(batch.values()))))
        for name, tensor in self.workspace.tensors.items():
            optional = tensor.nullable or tensor.fill is not None or tensor.dims.count(dim) != 1
            if not optional and name not in values:
                pairs = zip(tensor.shape, tensor.dims, strict=True)
                values[name] = _blank_block(
                    tensor, [count if d == dim else n or 0 for n, d in pairs]
                )
        self.workspace.append(dim, values)

    def blank_rows(self, name: str, count: int) -> Rows:
        """For a matrix that the source lacks, or a graph whose edges are yet to come."""
        tensor = self.workspace[name]
        shape = [
            count + self.length(dim) if dim == self.dim and tensor.dims.count(dim) > 1 else 0
            for dim in tensor.dims
        ]
        for axis, dim in enumerate(tensor.dims):
            if dim != self.dim:
                shape[axis] = self.length(dim) if isinstance(dim, str) else dim or 0
        shape[tensor.dims.index(self.dim)] = count
        return _blank_block(tensor, shape)

    def write(self, table: FileSource, name: str, first: str | int) -> None:
        """Store a field at positions that exist already."""
        tensor, axis, done = self._tensors[name], table.row_axes.get(name, 0), 0
        further = [self.places.get(str(dim), slice(None)) for dim in self._further(table, name)]
        places = self.places.get(first) if isinstance(first, str) else None
        for batch in in_large_batches(table.stream([name])):
            count = len(column_of(batch[name]))
            rows = slice(done, done + count) if places is None else places[done : done + count]
            whole_rows = table.schema[name].ragged or name in table.images
            key = (rows,) if whole_rows else (*further[:axis], rows, *further[axis:])
            tensor.oindex[key] = _turned(batch[name], axis)
            done += count

    def add_constant(self, table: FileSource, name: str) -> None:
        if self.is_new(name):
            self.ensure(table, name, len(table))
            if table.scalar:
                self._tensors[name][()] = table.whole(name)[0]
            else:
                self.write(table, name, len(table))
        elif (scalar := self.source.scalar_of(name)) is not None:
            if name in coordinates_in(self.source.field_attrs.values()):
                tensor = self._tensors[name]
                stored = scalar._replace(rows=build([tensor[()]]), attrs=dict(tensor.attrs))
                with refusing_mismatch():
                    check_scalars(name, stored, scalar)
        else:
            tensor, given = self._tensors[name], table.whole(name)
            if not same_values(tensor[...], _turned(given, table.row_axes.get(name, 0))):
                raise SchemaError(
                    f"The source's {name!r} differs from the tensor {tensor.path!r}, which has a "
                    "fixed size; leave it out with fields=, or ingest into another workspace."
                )


def _is_measured(dtype: DType, attrs: Mapping[str, Any]) -> bool:
    return dtype.kind == "f" and "units" in attrs


def _blank(tensor: Any) -> Any:
    """What stands where a source has no value. A count is 0, but a measurement is unknown."""
    if tensor.fill is not None:
        return tensor.fill
    if tensor.dtype.kind == "M" or _is_measured(tensor.dtype, tensor.attrs):
        return np.array("NaT" if tensor.dtype.kind == "M" else np.nan, tensor.dtype)
    return {"string": "", "bytes": b""}.get(tensor.field.type_name, np.zeros((), tensor.dtype))


def _blank_block(tensor: Any, shape: list[int]) -> Rows:
    if tensor.sparse:
        return scipy_sparse().csr_array(tuple(shape), dtype=tensor.dtype)
    return np.broadcast_to(np.array(_blank(tensor), tensor.dtype), shape)


def _turned(column: Rows, axis: int) -> Rows:
    """The column with its rows along `axis`."""
    if not axis:
        return column
    if is_sparse(column):
        return column.T.tocsr()
    return rearranged(column, lambda array: np.moveaxis(array, 0, axis))


def _decoded(table: FileSource, name: str, encoded: Rows) -> Rows:
    return image_decoder(name, table.schema[name], table.images[name]).function(encoded)
