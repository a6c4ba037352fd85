"""AnnData's .h5ad. An export is one workspace, with its rows as the observations."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorwell._model.field import STRING, is_float
from tensorwell._model.kinds.base import Rows
from tensorwell._sources.arrays.anndata import SLOT, annotated_contents
from tensorwell._sources.arrays.elements import (
    CategoricalElement,
    Element,
    NullableElement,
    PlainElement,
    SparseElement,
    TreeWriter,
    mark,
)
from tensorwell._sources.arrays.uns import write_uns
from tensorwell._sources.base import Contents, FileSource, OpenRequest
from tensorwell._sources.formats.hdf5 import Hdf5Tree, Hdf5Writer
from tensorwell._sources.joining import open_each
from tensorwell._sources.notes import NOTE, dump_note, load_note
from tensorwell._sources.writing import (
    IN_HDF5,
    Export,
    cannot_hold,
    spelled,
    whole_shape,
    writing_field,
)
from tensorwell._util.arguments import suggest
from tensorwell.errors import SchemaError, UnknownNameError

_NAMES_AT_ONCE = 1 << 16


def open_format(request: OpenRequest) -> Contents:
    return open_each(request, "h5ad", lambda path: annotated_contents(Hdf5Tree(path), request))


def write(job: Export, path: Path, *, X: str | None = None, compression: str | None = None) -> None:
    store, tables = Hdf5Writer(compression), job.with_rows()
    if len(tables) > 1:
        raise SchemaError(
            f"An .h5ad file holds one workspace, but there are {', '.join(map(repr, tables))}; "
            "export each on its own."
        )
    (cells,) = tables.values()
    matrix = _main_matrix(cells, X)
    raw = next((n for n in cells.schema if _slot_of(cells, n) == "raw/X" and n != matrix), None)
    with store.created(path) as file:
        writer = _Writer(job, store, mark(file, "anndata"))
        writer.write(cells, _cell_places(cells, matrix, raw), "obs", len(cells))
        written = set()
        for name, prefix in ((matrix, ""), (raw, "raw/")):
            if name is None and prefix:
                continue
            dim = next(iter(cells.annotations), None) if name is None else _second_dim(cells, name)
            genes = cells.annotations.get(dim or "")
            width = len(genes or ()) if name is None else cells.schema[name].shape[0] or 0
            places = (
                {}
                if genes is None
                else {n: prefix + _side_place(genes, n, "var") for n in genes.schema}
            )
            writer.write(genes, places, f"{prefix}var", width)
            written.add(id(genes))
        others = [table for table in cells.annotations.values() if id(table) not in written]
        job.note_left_out(
            [n for table in others for n in table.schema], "AnnData has two dimensions"
        )
        values = {n: t.whole(n)[0] if t.scalar else t.whole(n) for n, t in cells.constants.items()}
        values = {spelled(name, IN_HDF5): value for name, value in values.items()}
        if len(values.keys() - cells.attrs.keys()) < len(cells.constants):
            raise SchemaError(
                f"Two of {[*cells.constants, *cells.attrs]!r:.200} would have one name in uns; "
                "rename the tensor."
            )
        inexact = write_uns(store, mark(file.create_group("uns"), "dict"), values | cells.attrs)
        noted = {key: value for key, value in cells.attrs.items() if key in inexact}
        file.attrs[NOTE] = dump_note({"names": writer.names, "attrs": noted})


def _slot_of(table: FileSource, name: str) -> str:
    return str(table.field_attrs.get(name, {}).get(SLOT, ""))


def _second_dim(table: FileSource, name: str) -> str | None:
    return (table.axes.get(name) or [None])[0]


def _is_graph(table: FileSource, name: str) -> bool:
    return table.row_dim is not None and table.axes.get(name) == (table.row_dim,)


def _main_matrix(cells: FileSource, asked: str | None) -> str | None:
    """As asked; else the one that was X, or is named so; else the widest, on a dimension if any."""
    matrices = [
        name
        for name, field in cells.schema.items()
        if len(field.shape) == 1
        and not field.ragged
        and field.dtype.kind not in "OmM"
        and not _is_graph(cells, name)
    ]
    if asked is not None and asked not in matrices:
        raise UnknownNameError(
            f"X={asked!r} names no matrix of numbers; {suggest(asked, matrices)}"
        )

    def rank(name: str) -> tuple[object, ...]:
        named = _second_dim(cells, name) is not None
        return _slot_of(cells, name) == "X", name == "X", named, cells.schema[name].shape

    return asked or max(
        (n for n in matrices if not _slot_of(cells, n).startswith("obsm")), key=rank, default=None
    )


def _side_place(table: FileSource, name: str, side: str) -> str:
    """Where a tensor goes that has only one of AnnData's two dimensions."""
    slot = side + ("p" if _is_graph(table, name) else "m" if table.schema[name].shape else "")
    earlier = _slot_of(table, name).removeprefix("raw/")
    frame, _, column = earlier.rpartition("/")
    in_frame = slot == side and _is_within(frame, f"{side}m") and _stored(column) == column
    if in_frame or _is_within(earlier, slot):
        return earlier
    is_index = name == f"{side}_names" and table.schema[name].type_name == "string"
    return f"{slot}/{'_index' if is_index else _stored(name)}"


def _stored(name: str) -> str:
    return "%5Findex" if name == "_index" else spelled(name, IN_HDF5)


def _is_within(place: str, slot: str) -> bool:
    folder, _, name = place.partition("/")
    return folder == slot and spelled(name, IN_HDF5) == name


def _cell_places(cells: FileSource, matrix: str | None, raw: str | None) -> dict[str, str]:
    genes = matrix and _second_dim(cells, matrix)
    places = {}
    for name in cells.schema:
        if name in (matrix, raw):
            places[name] = "X" if name == matrix else "raw/X"
        elif genes and cells.axes.get(name) == (genes,):
            earlier = _slot_of(cells, name)
            places[name] = earlier if _is_within(earlier, "layers") else f"layers/{_stored(name)}"
        else:
            places[name] = _side_place(cells, name, "obs")
    return places


class _Writer:
    def __init__(self, job: Export, store: TreeWriter, file: Any) -> None:
        self._job, self._store, self._file = job, store, file
        #: The tensor at each place, so that reading the file gives its names back.
        self.names: dict[str, str | None] = {}
        #: For each field whose nulls become NaN, which of the two it has held.
        self._nans: dict[str, set[str]] = {}
        for slot in ("layers", "obsm", "varm", "obsp", "varp"):
            mark(file.create_group(slot), "dict")

    def write(
        self, table: FileSource | None, places: dict[str, str], frame: str, length: int
    ) -> None:
        if len(set(places.values())) < len(places):
            raise SchemaError(
                f"Two tensors would have one place, by their names or their {SLOT!r} attrs; rename "
                "one, or delete its attr."
            )
        if frame.startswith("raw/"):
            mark(self._file.require_group("raw"), "raw")
            mark(self._file.require_group("raw/varm"), "dict")
        group = mark(self._file.require_group(frame), "dataframe", "0.2.0")
        columns = [
            p.removeprefix(f"{frame}/") for p in places.values() if p.startswith(f"{frame}/")
        ]
        index = "_index"
        if table is not None and index not in columns and frame != "obs":
            index = _label_column(table, places, frame) or index
        group.attrs["_index"] = index
        group.attrs["column-order"] = np.array([c for c in columns if c != "_index"], STRING)
        if index not in columns:
            self._number(group, length)
            self.names[f"{frame}/_index"] = None
        if table is None:
            return
        elements = {name: self._element(table, name, place) for name, place in places.items()}
        named = next((n for n, place in places.items() if place == f"{frame}/_index"), "")
        named = named.removeprefix("raw.")
        if named not in ("", "obs_names", "var_names") and _stored(named) not in group:
            group.move("_index", index := _stored(named))
            group.attrs["_index"] = index
        self._frames(places.values(), frame, index)
        for name, place in places.items():
            self.names[f"{frame}/_index" if place == f"{frame}/{index}" else place] = name
        for batch in self._job.batches(table):
            for name, element in elements.items():
                with writing_field(name, "AnnData"):
                    rows = batch[name]
                    element.add(self._with_nan(name, rows) if name in self._nans else rows)
        for name, element in elements.items():
            element.finish()
            if "nulls" in self._nans.pop(name, ()):
                note = load_note(element.node.attrs.get(NOTE)) | {"nan_is_null": True}
                element.node.attrs[NOTE] = dump_note(note)

    def _frames(self, places: Iterable[str], side: str, index: str) -> None:
        """The data frames in obsm or varm, which share the index of obs or var."""
        columns: dict[str, list[str]] = {}
        for home, _, column in (place.rpartition("/") for place in places):
            if home.startswith(f"{side}m/"):
                columns.setdefault(home, []).append(column)
        for home, names in columns.items():
            group = mark(self._file[home], "dataframe", "0.2.0")
            own = "_index" if index in names else index
            group[own] = self._file[side][index]
            group.attrs.update({"_index": own, "column-order": np.array(names, STRING)})

    def _with_nan(self, name: str, rows: Rows) -> Rows:
        """AnnData marks a missing float or time with NaN or NaT, so those cannot be values too."""
        missing, cells, seen = np.ma.getmaskarray(rows), np.asarray(rows), self._nans[name]
        seen.update(
            ["nulls"] * bool(missing.any()), ["nans"] * bool((cells != cells)[~missing].any())
        )
        if len(seen) > 1:
            raise SchemaError("it holds both nulls and NaN, which would look alike; use fill_nulls")
        return np.where(
            missing, np.array("NaT" if cells.dtype.kind in "mM" else np.nan, cells.dtype), cells
        )

    def _number(self, group: Any, length: int) -> None:
        index = PlainElement(self._store, group, "_index", STRING, [length])
        mark(index.node, "string-array", "0.2.0")
        for start in range(0, length, _NAMES_AT_ONCE):
            index.add(
                np.arange(start, min(start + _NAMES_AT_ONCE, length)).astype(str).astype(object)
            )

    def _element(self, table: FileSource, name: str, place: str) -> Element:
        store, file, field = self._store, self._file, table.schema[name]
        shape, attrs = whole_shape(table, name, 0), dict(table.field_attrs.get(name, {}))
        attrs.pop(SLOT, None)
        if field.nullable and (is_float(field.dtype) or field.dtype.kind in "cmM"):
            self._nans[name] = set()
            field = replace(field, nullable=False)
        if field.ragged or field.type_name == "bytes":
            raise cannot_hold("AnnData", name, "is ragged" if field.ragged else "holds bytes")
        if field.nullable and field.shape:
            raise cannot_hold("AnnData", name, "has null rows", "replace them with fill_nulls, ")
        element: Element
        if field.sparse:
            element = SparseElement(store, file, place, field.dtype, shape, 0)
        elif (
            field.dtype.kind == "O"
            and not field.shape
            and (field.nullable or "categories" in attrs)
        ):
            element = CategoricalElement(store, file, place, len(table), attrs)
        elif field.nullable:
            element = NullableElement(store, file, place, field, shape, 0)
        else:
            element = PlainElement(store, file, place, field.dtype, shape)
            mark(element.node, "string-array" if field.dtype.kind == "O" else "array", "0.2.0")
        changed = store.stored_dtype(field.dtype) != field.dtype
        store.set_attrs(element.node, attrs, {"dtype": field.type_name} if changed else {})
        return element


def _label_column(table: FileSource, places: dict[str, str], frame: str) -> str | None:
    """The first column of distinct strings, which AnnData's users expect as the genes' names."""
    for name, field in table.schema.items():
        plain = field.type_name == "string" and not field.shape and not field.nullable
        if (
            plain
            and "categories" not in table.field_attrs.get(name, {})
            and len(set(table.whole(name))) == len(table)
        ):
            return places[name].removeprefix(f"{frame}/")
    return None
