"""Brings a source into the terms of a workspace: its classes, its axes, and its genes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorwell._api.editor import Editor
from tensorwell._api.ingest import widening
from tensorwell._api.ingest.target import IngestTarget, refusing_mismatch
from tensorwell._model.field import Field
from tensorwell._model.labels import (
    CLASSES,
    LABEL,
    Adjustment,
    FieldLabels,
    LabelledAxis,
    MismatchError,
    check_units,
    classes_in,
    coordinates_in,
    difference,
    matched,
    remedy_for,
)
from tensorwell._sources.adjusted import Adjusted, narrowed
from tensorwell._sources.base import FileSource
from tensorwell._util.arguments import suggest
from tensorwell._util.arrays import Ints
from tensorwell.errors import SchemaError, UnknownNameError


@dataclass(frozen=True)
class Alignment:
    """The label tensors to match by, and whether labels that one side lacks are allowed."""

    names: tuple[str, ...]
    join: str

    @classmethod
    def of(cls, align: Any, join: Any) -> "Alignment":
        if join not in ("exact", "inner", "outer") or (join != "exact" and align is None):
            raise SchemaError(
                f"join is {join!r}; give 'exact', or 'outer' or 'inner' together with align=."
            )
        names = [align] if isinstance(align, str) else [] if align is None else align
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise SchemaError(f"align is {align!r:.80}; give the name of a tensor of labels.")
        return cls(tuple(names), join)

    def check_used(self, sources: Sequence[FileSource]) -> None:
        tables = [labels for source in sources for labels in source.annotations.values()]
        known = [
            name for table in tables for name, field in table.schema.items() if not field.shape
        ]
        for name in self.names:
            if name not in known:
                raise UnknownNameError(
                    f"align={name!r} names no labels on a further dimension of the source; "
                    f"{suggest(name, known)}"
                )


def in_terms_of(landing: IngestTarget) -> FileSource:
    """The source, with the axes and class numbers of the stored tensors, whose classes grow."""
    workspace, source, adjustments = landing.workspace, landing.source, {}
    for name, theirs in source.labels.items():
        if landing.is_new(name) or landing.dim not in (tensor := landing.tensor(name)).dims:
            continue
        attrs, dims = dict(tensor.attrs), list(tensor.dims)
        dims.remove(landing.dim)
        owner = workspace if name == LABEL and CLASSES not in attrs else tensor
        if owner is workspace and (known := workspace.attrs.get(CLASSES)) is not None:
            attrs[CLASSES] = known
        axes = (LabelledAxis(d, None) if isinstance(d, str) else None for d in dims)
        ours = FieldLabels(attrs, tuple(axes), landing.dim)
        theirs = replace(
            theirs, axes=tuple(_as_stored(a, theirs, landing.dim) for a in theirs.axes)
        )
        kind = source.schema[name]
        if kind.dtype.kind in "iu":
            kind = replace(
                kind, dtype=np.dtype("i8")
            )  # The append refuses a number that does not fit.
        with refusing_mismatch():
            both, adjustment = _matched(landing, name, ours, theirs, kind)
        if CLASSES in attrs and (classes := classes_in(both.attrs, kind)) != classes_in(
            attrs, kind
        ):
            owner.attrs[CLASSES] = classes
        if adjustment.is_needed:
            adjustments[name] = adjustment
    return Adjusted(source, adjustments) if adjustments else source


def _as_stored(axis: LabelledAxis | None, labels: FieldLabels, dim: str) -> LabelledAxis | None:
    """A graph's columns lie on the dimension of the rows, whatever the source calls that."""
    return LabelledAxis(dim, None) if axis and axis.name == labels.row_dim else axis


def _matched(
    landing: IngestTarget, name: str, ours: FieldLabels, theirs: FieldLabels, kind: Field
) -> tuple[FieldLabels, Adjustment]:
    """Positions are matched afterwards. A tensor without rows has no meaning yet to contradict."""
    try:
        return matched(repr(name), ours, theirs, kind, lambda *_: None)
    except MismatchError:
        if landing.length(landing.dim):
            raise
    ours = replace(ours, attrs={**theirs.attrs, **ours.attrs})
    return matched(repr(name), ours, theirs, kind, lambda *_: None)


def shared_only(
    workspace: Editor, sources: Sequence[FileSource], alignment: Alignment
) -> Sequence[FileSource]:
    """For an inner join, the sources without the labels that any of them or the workspace lacks."""
    for by in alignment.names if alignment.join == "inner" else ():
        dims = [next((d for d, t in s.annotations.items() if by in t.schema), "") for s in sources]
        if not all(dims):
            continue
        each = [s.annotations[d].whole(by).tolist() for s, d in zip(sources, dims, strict=True)]
        shared = set(each[0]).intersection(*each[1:])
        if by in workspace.tensors and (stored := workspace[by][:].tolist()):
            if lost := [label for label in stored if label not in shared]:
                raise SchemaError(
                    f"join='inner' would delete {len(lost):,} stored {dims[0]} that the source "
                    f"lacks, such as {lost[0]!r}. Give join='outer', or delete them first."
                )
            shared = set(stored)
        if not shared:
            raise SchemaError(f"No {by!r} is in every file; check that they name {dims[0]} alike.")
        sources = [
            narrowed(source, dim, np.flatnonzero([label in shared for label in labels]))
            for source, dim, labels in zip(sources, dims, each, strict=True)
        ]
    return sources


def match_labels(landing: IngestTarget, own: str, size: int, alignment: Alignment) -> None:
    """Refuse other labels, or note in `landing.places` where each of the source's lies."""
    source, dim = landing.source, landing.dims.get(own, own)
    labels, length = source.annotations.get(own), landing.length(dim)
    by = next((n for n in alignment.names if labels is not None and n in labels.schema), None)
    coordinates = {*coordinates_in(source.field_attrs.values()), *alignment.names}
    theirs = LabelledAxis(own, labels, coordinates)
    ours = LabelledAxis(dim, None if labels is None else landing.annotations(dim), coordinates)
    with refusing_mismatch():
        check_units(ours, theirs)
    if labels is not None and by is not None:
        places = _align(landing, dim, labels, by, alignment.join == "outer")
        if len(places) != landing.length(dim) or (places != np.arange(size)).any():
            landing.places[dim] = places
        return
    remedy = remedy_for(theirs)
    if size != length:
        raise SchemaError(f"The source has {size} {dim}, but the workspace has {length}; {remedy}.")
    if found := difference(ours, theirs):
        raise SchemaError(f"The workspace's {dim} are not the source's: {found}; {remedy}.")


def _align(landing: IngestTarget, dim: str, labels: FileSource, by: str, outer: bool) -> Ints:
    if landing.is_new(by) or landing.tensor(by).dims != (dim,):
        raise UnknownNameError(
            f"align={by!r}, but the workspace has no such tensor on {dim!r}; name labels that "
            "both have."
        )
    ours, theirs = landing.tensor(by)[:].tolist(), labels.whole(by).tolist()
    if ours == theirs:
        return np.arange(len(ours))
    known = _positions(ours, f"The tensor {by!r}")
    given = _positions(theirs, f"The source's {by!r}")
    extra, absent = [x for x in given if x not in known], [x for x in known if x not in given]
    if (extra or absent) and not outer:
        side, lone = ("source", extra) if extra else ("workspace", absent)
        raise SchemaError(
            f"{len(lone)} {dim}, such as {lone[0]!r}, are only in the {side}; give join='outer' to "
            "keep them all, with zeros where there is no value, or join='inner'."
        )
    if extra:
        _grow(landing, dim, labels, np.array([given[label] for label in extra]))
        known |= {label: len(ours) + index for index, label in enumerate(extra)}
    return np.array([known[label] for label in theirs], np.int64)


def _positions(labels: Iterable[Any], owner: str) -> dict[Any, int]:
    positions: dict[Any, int] = {}
    for position, label in enumerate(labels):
        if label is None or positions.setdefault(label, position) != position:
            problem = "a null" if label is None else f"{label!r} twice"
            raise SchemaError(f"{owner} holds {problem}; align by labels that are all distinct.")
    return positions


def _grow(landing: IngestTarget, dim: str, labels: FileSource, rows: Ints) -> None:
    """Append the source's `rows` of `dim`. What it does not say of them is null."""
    workspace = landing.workspace
    for name, field in widening.wider_fields(workspace, labels, dim).items():
        if landing.dim not in workspace[name].dims:
            widening.widen(workspace, name, field)
    landing.look_again()
    names = [n for n in labels.schema if not landing.is_new(n) and not any(labels.axes.get(n, ()))]
    landing.append_labels(labels, labels.read(rows, names), dim)
