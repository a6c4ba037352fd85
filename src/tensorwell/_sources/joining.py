"""Several files as one source: in turn, or side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from tensorwell._model.columns import gathered, same_values
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch
from tensorwell._model.labels import (
    LabelledAxis,
    Labels,
    MismatchError,
    classes_in,
    coordinates_in,
    in_place,
    joined_labels,
)
from tensorwell._model.merging import merged
from tensorwell._sources.adjusted import Adjusted
from tensorwell._sources.base import Contents, FileSource, OpenRequest, as_merged, sampling_step
from tensorwell._sources.files import reading
from tensorwell._sources.folders import files_by_split
from tensorwell._util.arrays import Ints
from tensorwell._util.ranges import by_block, offsets_of
from tensorwell.errors import FormatError


def open_each(request: OpenRequest, kind: str, open_one: Callable[[str], Contents]) -> Contents:
    """Open every file of the request, and join the workspaces that have one path."""
    found: dict[str, list[FileSource]] = {}
    for split, paths in files_by_split(request, kind).items():
        for path in paths:
            with reading(path, kind):
                for place, source in open_one(path).items():
                    found.setdefault("/".join(filter(None, [split, place])), []).append(source)
    return {place: parts[0] if len(parts) == 1 else Chain(parts) for place, parts in found.items()}


class Chain(FileSource):
    """Its attrs and scalars are those of the first file."""

    def __init__(self, parts: Sequence[FileSource]) -> None:
        first = parts[0]
        for part in parts[1:]:
            _check_constants(first, part)
        try:
            labels, needs = joined_labels(((p.labels, p.schema) for p in parts), in_place)
        except MismatchError as error:
            raise _differ(first, parts[error.part], error.what, error.remedy) from None
        parts = [Adjusted(p, own) if own else p for p, own in zip(parts, needs, strict=True)]
        common = _common_schema(parts)
        graphs = [name for name, axes in first.axes.items() if first.row_dim in set(axes) - {None}]
        schema = {name: field for name, field in common.items() if name not in graphs}
        self._parts = parts
        self._starts = offsets_of(np.array([len(part) for part in parts]))
        super().__init__([f for part in parts for f in part.files], schema, int(self._starts[-1]))
        self.row_dim, self.axes, self.row_axes = first.row_dim, first.axes, first.row_axes
        self.annotations, self.constants = first.annotations, first.constants
        self.attrs, self.field_attrs = first.attrs, first.field_attrs
        for name, own in labels.items():
            if name in schema and (classes := classes_in(own.attrs, schema[name])) is not None:
                self.set_classes(name, classes)
        for part in parts:
            self.unreadable |= part.unreadable
        for name in graphs:
            self.unreadable[name] = (
                f"The graph {name!r} cannot span files; leave it out with fields=, or ingest the "
                "files in turn."
            )

    @property
    def costly(self) -> bool:
        return self._parts[0].costly

    def blocks(self) -> Ints:
        edges = [self._starts]
        for start, part in zip(self._starts, self._parts, strict=False):
            blocks = part.blocks()
            if blocks is not None:
                edges.append(
                    start + (np.arange(0, len(part), blocks) if isinstance(blocks, int) else blocks)
                )
        return np.unique(np.concatenate(edges))

    def rows_by_file(self) -> tuple[Sequence[str], Ints]:
        return [part.files[0] for part in self._parts], self._starts

    def fingerprint(self) -> str:
        sampled = [*self._parts[: -1 : sampling_step(len(self._parts))], self._parts[-1]]
        marks = [*map(str, self._starts.tolist()), *(part.fingerprint() for part in sampled)]
        return xxhash.xxh3_64_hexdigest(" ".join(marks).encode())

    def stream(self, fields: Sequence[str]) -> Iterator[Batch]:
        for part in self._parts:
            yield from (self._fitted(part, batch) for batch in part.stream(fields))

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        visits = by_block(rows, self._starts)[1] if len(rows) else ()
        return sum(self._parts[index].weigh(inside, fields) for index, inside in visits)

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        def read_part(index: int, inside: Ints) -> Batch:
            return self._fitted(self._parts[index], self._parts[index].read(inside, fields))

        return gathered(self._starts, rows, read_part, {n: self.schema[n] for n in fields})

    def _fitted(self, part: FileSource, batch: Batch) -> Batch:
        return {n: as_merged(rows, self.schema[n], part.files[0]) for n, rows in batch.items()}


def _common_schema(parts: Sequence[FileSource]) -> dict[str, Field]:
    first, schema = parts[0], dict(parts[0].schema)
    for other in parts[1:]:
        for name in sorted({*schema, *other.schema}):
            ours, theirs = schema.get(name), other.schema.get(name)
            if not (both := ours and theirs and merged(ours, theirs, dtypes=True)):
                raise FormatError(
                    f"{first.files[0]!r} and {other.files[0]!r} differ in {name!r}: "
                    f"{ours or 'absent'} and {theirs or 'absent'}; choose what they share with "
                    "fields=."
                )
            schema[name] = both
    return schema


def _differ(first: FileSource, other: FileSource, what: str, remedy: str) -> FormatError:
    return FormatError(f"{first.files[0]!r} and {other.files[0]!r} differ in {what}; {remedy}.")


def _check_constants(first: FileSource, other: FileSource) -> None:
    """A scalar may differ, unless it is a coordinate of the rows, such as their height."""
    coordinates = coordinates_in(first.field_attrs.values())
    for name in sorted({*first.constants, *other.constants}):
        one, two = first.constants.get(name), other.constants.get(name)
        is_free = one is not None and one.scalar and name not in coordinates
        if (
            one is None
            or two is None
            or not (is_free or same_values(one.whole(name), two.whole(name)))
        ):
            raise _differ(first, other, repr(name), "leave it out with fields=")
    for dim, table in first.annotations.items():
        twin = other.annotations.get(dim)
        try:
            if twin is None:
                raise MismatchError(f"their {dim}, which only one labels", "open each on its own")
            in_place(LabelledAxis(dim, table, coordinates), LabelledAxis(dim, twin, coordinates))
        except MismatchError as error:
            raise _differ(first, other, error.what, error.remedy) from None


class SideBySide(FileSource):
    def __init__(self, sources: Mapping[str, FileSource]) -> None:
        self._sources = sources
        self._first = first = next(iter(sources.values()))
        self._homes = {_path(p, name): (p, name) for p, s in sources.items() for name in s.schema}
        schema = {path: sources[place].schema[name] for path, (place, name) in self._homes.items()}
        super().__init__(first.files, schema, len(first))
        self.row_dim = first.row_dim
        for place, source in sources.items():
            self.unreadable |= {_path(place, name): why for name, why in source.unreadable.items()}

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        homes = [self._homes[path] for path in fields]
        batches = {
            place: source.read(rows, [name for home, name in homes if home == place])
            for place, source in self._sources.items()
        }
        return {_path(place, name): batches[place][name] for place, name in homes}

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        homes = map(self._homes.__getitem__, fields)
        return sum(self._sources[place].weigh(rows, [name]) for place, name in homes)

    def fingerprint(self) -> str:
        return self._first.identity

    @property
    def labels(self) -> Labels:
        sources = self._sources.items()
        return {_path(p, name): own for p, source in sources for name, own in source.labels.items()}

    @property
    def costly(self) -> bool:
        return self._first.costly

    def blocks(self) -> int | Ints | None:
        return self._first.blocks()


def _path(place: str, name: str) -> str:
    return f"{place}/{name}" if place else name
