"""`Editor.ingest`: create what is missing and append, as one transaction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorwell._api.contents import contents_of
from tensorwell._api.editor import Editor
from tensorwell._api.ingest import widening
from tensorwell._api.ingest.labels import Alignment, match_labels
from tensorwell._api.ingest.target import IngestTarget, add_attrs, tensor_name
from tensorwell._db.state.snapshot import check_name
from tensorwell._model.columns import column_of
from tensorwell._model.kinds.base import Batch
from tensorwell._sources.base import FileSource, in_large_batches
from tensorwell.errors import SchemaError

DEFAULT_DIM = "rows"


def ingest(
    workspace: Editor,
    source: Any,
    dim: str = DEFAULT_DIM,
    *,
    key: Any = None,
    align: Any = None,
    join: str = "exact",
    widen: bool = False,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Sequence[int] | dict[str, Sequence[int]]:
    """The new positions; a dict of them by workspace if the source has several sets of rows."""
    check_name(dim, "dimension's name")
    if join not in ("exact", "outer") or (join == "outer" and align is None):
        raise SchemaError(f"join is {join!r}; give 'exact', or 'outer' together with align=.")
    if progress is not None and not callable(progress):
        raise SchemaError(f"progress is {progress!r:.80}; give a function of rows done and total.")
    alignment = Alignment.of(align, outer=join == "outer")
    contents = contents_of(source, with_labels=True, **options)
    total = sum(map(len, contents.values()))

    def run() -> dict[str, Any]:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress is not None:
                progress(done, total)

        advance(0)
        positions = {}
        for place, table in contents.items():
            rows = _ingest_table(
                _workspace_at(workspace, place), table, dim, key, alignment, advance, widen
            )
            if rows is not None:
                positions[place] = rows
        return positions

    alignment.check_used(contents)
    positions: dict[str, Sequence[int]] = workspace._scope.transact(run)
    return positions if len(positions) > 1 else next(iter(positions.values()), range(0))


def _workspace_at(workspace: Editor, path: str) -> Editor:
    for name in map(tensor_name, filter(None, path.split("/"))):
        known = name in workspace.workspaces
        workspace = workspace[name] if known else workspace._create_workspace(name)
    return workspace


def _ingest_table(
    workspace: Editor,
    table: FileSource,
    asked: str,
    key: Any,
    alignment: Alignment,
    advance: Callable[[int], None],
    widen: bool,
) -> Any:
    landing = IngestTarget(workspace, table, None if asked == DEFAULT_DIM else asked)
    dim, known = landing.dim, landing.has(landing.dim)
    if (
        table.schema
        and key is not None
        and known
        and (earlier := workspace.appended(dim, key)) is not None
    ):
        advance(len(table))
        return earlier
    if widen and known and table.schema:
        for name, field in widening.wider_fields(workspace, table, dim).items():
            widening.widen(workspace, name, field)
        landing = IngestTarget(workspace, table, dim)
    # A code such as 90210 is text if those of earlier files were.
    table.keep_as_text(
        [
            n
            for n in table.schema
            if not landing.is_new(n) and landing.tensor(n).field.type_name == "string"
        ]
    )
    if table.schema and not known:
        workspace.create_dimension(dim)
    _settle_further_dimensions(landing, alignment)
    renumber = _merge_classes(workspace, table)
    add_attrs(workspace, table.attrs)
    if not table.schema:
        return None
    for name in table.schema:
        landing.ensure(
            table,
            name,
            dim,
            nullable=known and landing.is_new(name) and landing.length(dim) > 0,
        )
    # A graph's columns are rows too, so it is written once they are all there.
    graphs = [
        name for name in table.schema if table.row_dim in set(table.axes.get(name, ())) - {None}
    ]
    names = [name for name in table.schema if name not in graphs]

    latest: Batch = {}

    def batches() -> Iterator[Batch]:
        for batch in in_large_batches(table.stream(names or graphs[:1])):
            count = len(column_of(next(iter(batch.values()))))
            latest.update(batch)
            if renumber is not None:
                batch = {**batch, "label": renumber[batch["label"]]}
            yield (
                landing.values(table, batch, dim)
                if names
                else landing.empty_graph(graphs[0], count)
            )
            advance(count)

    try:
        positions = workspace._append_all(dim, batches(), key=key)
    except SchemaError as error:
        if advice := widening.remedy(workspace, table, dim, latest, error):
            raise SchemaError(f"{error}{advice}") from None
        raise
    if graphs and len(table):
        landing.places[dim] = np.arange(positions[0], positions[0] + len(table))
        for name in graphs:
            landing.write(table, name, dim)
    return positions


def _settle_further_dimensions(landing: IngestTarget, alignment: Alignment) -> None:
    """Create or check every dimension but the rows', and store the tensors that lie on them."""
    workspace, source = landing.workspace, landing.source
    for own, size in landing.further_sizes().items():
        dim, labels = landing.dims.get(own, own), source.annotations.get(own)
        flat = (
            [n for n in labels.schema if not any(labels.axes.get(n, ()))]
            if labels is not None
            else []
        )
        if not landing.has(dim):
            workspace.create_dimension(dim, size=None if flat else size)
        if labels is not None and flat and not landing.length(dim):
            for name in flat:
                landing.ensure(labels, name, dim)
            for batch in in_large_batches(labels.stream(flat)):
                landing.append_labels(labels, batch, dim)
        else:
            match_labels(landing, dim, labels, size, alignment)
    for own, labels in source.annotations.items():
        dim = landing.dims.get(own, own)
        for name in filter(landing.is_new, labels.schema):
            landing.ensure(labels, name, dim, nullable=len(labels) < landing.length(dim))
            landing.write(labels, name, dim)
    for name, constant in source.constants.items():
        landing.add_constant(constant, name)


def _merge_classes(workspace: Editor, table: FileSource) -> Any:
    """The workspace's number for each class of an image folder, if the two number differently."""
    theirs = table.attrs.get("classes")
    labelled = table.images and "label" in table.schema and table.schema["label"].dtype.kind in "iu"
    if not labelled or not isinstance(theirs, list):
        return None
    ours = list(workspace.attrs.get("classes", theirs))
    if ours == theirs:
        return None
    merged = list(dict.fromkeys([*ours, *theirs]))
    if merged != ours:
        workspace.attrs["classes"] = merged
    return np.array([merged.index(name) for name in theirs])
