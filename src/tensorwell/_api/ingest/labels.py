"""Checks that a source's genes, or whatever its further dimension holds, are the workspace's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell._api.ingest.target import IngestTarget
from tensorwell._model.columns import same_values
from tensorwell._sources.base import Contents, FileSource
from tensorwell._sources.joining import label_names
from tensorwell._util.arguments import suggest
from tensorwell._util.arrays import Ints
from tensorwell.errors import SchemaError, UnknownNameError


@dataclass(frozen=True)
class Alignment:
    """The label tensors to match by, and whether labels that one side lacks are allowed."""

    names: tuple[str, ...]
    outer: bool

    @classmethod
    def of(cls, align: Any, *, outer: bool) -> "Alignment":
        names = [align] if isinstance(align, str) else [] if align is None else align
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise SchemaError(f"align is {align!r:.80}; give the name of a tensor of labels.")
        return cls(tuple(names), outer)

    def check_used(self, contents: Contents) -> None:
        tables = [labels for source in contents.values() for labels in source.annotations.values()]
        known = [
            name for table in tables for name, field in table.schema.items() if not field.shape
        ]
        for name in self.names:
            if name not in known:
                raise UnknownNameError(
                    f"align={name!r} names no labels on a further dimension of the source; "
                    f"{suggest(name, known)}"
                )


def match_labels(
    landing: IngestTarget, dim: str, labels: FileSource | None, size: int, alignment: Alignment
) -> None:
    """Refuse other labels, or note in `landing.places` where each of the source's lies."""
    length = landing.length(dim)
    by = next(
        (name for name in alignment.names if labels is not None and name in labels.schema), None
    )
    if labels is not None and by is not None:
        places = _align(landing, dim, labels, by, alignment.outer)
        if len(places) != landing.length(dim) or (places != np.arange(size)).any():
            landing.places[dim] = places
        return
    names = [] if labels is None else label_names(labels)
    remedy = (
        f"give align={names[0]!r} to match them by label"
        if names
        else "ingest it into another workspace"
    )
    if size != length:
        raise SchemaError(f"The source has {size} {dim}, but the workspace has {length}; {remedy}.")
    if labels is None:
        return
    shared = [name for name in names if not landing.is_new(name)]
    for name in shared:
        ours, theirs = landing.tensor(name)[:], labels.whole(name)
        if not same_values(ours, theirs):
            at = next(i for i in range(size) if not same_values(ours[i : i + 1], theirs[i : i + 1]))
            raise SchemaError(
                f"The source's {dim} are not the workspace's: at position {at}, {name!r} is "
                f"{theirs[at]!r} there and {ours[at]!r} here; give align={name!r} to match "
                "them by label."
            )
    texts = [
        t for t in landing.workspace.tensors.values() if t.dims == (dim,) and t.dtype.kind == "O"
    ]
    if (
        names
        and texts
        and not shared
        and not any(same_values(t[:], labels.whole(n)) for t in texts for n in names)
    ):
        raise SchemaError(
            f"The source labels its {dim} in {names[0]!r} and the workspace in {texts[0].name!r}, "
            f"and they differ; rename that tensor with move, and {remedy}."
        )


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
            "keep them all, with zeros where there is no value."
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
    """Append the source's `rows` of `dim`."""
    names = [n for n in labels.schema if not landing.is_new(n) and not any(labels.axes.get(n, ()))]
    landing.append_labels(labels, labels.read(rows, names), dim)
