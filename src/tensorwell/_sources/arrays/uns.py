"""Writes a workspace's attrs as AnnData's `uns`."""

import json
from typing import Any

import numpy as np

from tensorwell._model.columns import build, column_of
from tensorwell._model.field import STRING
from tensorwell._model.kinds.base import Batch
from tensorwell._sources.arrays.anndata import SLOT
from tensorwell._sources.arrays.elements import (
    CategoricalElement,
    Element,
    NullableElement,
    PlainElement,
    SparseElement,
    TreeWriter,
    mark,
)
from tensorwell._sources.writing import IN_HDF5, spelled
from tensorwell._util.arrays import scipy_sparse


def write_uns(store: TreeWriter, group: Any, attrs: dict[str, Any]) -> set[str]:
    """Returns the keys whose values do not come back from it as they were."""
    forms = attrs[SLOT] if isinstance(attrs.get(SLOT), dict) else {}
    values = {key: value for key, value in attrs.items() if key != SLOT or not forms}
    return _write_values(store, group, values, forms)


def _write_values(
    store: TreeWriter, group: Any, values: dict[str, Any], forms: dict[str, Any]
) -> set[str]:
    inexact = set()
    for key, value in values.items():
        name = spelled(str(key), IN_HDF5)
        if name != key or name in group:
            inexact.add(key)
        elif isinstance(value, dict):
            form = forms.get(f"{group.name}/{name}".removeprefix("/uns/"))
            if form and _write_form(store, group, name, value, form):
                continue
            if _write_values(store, mark(group.create_group(name), "dict"), value, forms):
                inexact.add(key)
        elif not _write_value(store, group, name, value):
            inexact.add(key)
    return inexact


def _write_form(store: TreeWriter, group: Any, name: str, parts: dict[str, Any], form: Any) -> bool:
    """False if the attr has been changed since it was a frame, records or a matrix."""
    try:
        if form["form"] == "sparse":
            arrays = parts["data"], parts["indices"], parts["indptr"]
            matrix = scipy_sparse().csr_array(arrays, shape=tuple(parts["shape"]))
            SparseElement(store, group, name, matrix.dtype, matrix.shape, 0).add(matrix)
            return True
        columns = {key: build(value) for key, value in parts.items()}
        fields = {key: column_of(rows).field() for key, rows in columns.items()}
        (length,) = set(map(len, columns.values()))
        if form["form"] == "frame":
            _write_frame(store, group.create_group(name), columns, form)
            return True
        records = np.empty(length, [(key, f.dtype, f.shape) for key, f in fields.items()])
        for key, rows in columns.items():
            records[key] = rows
        mark(group.create_dataset(name, data=records), "rec-array", "0.2.0")
    except (LookupError, TypeError, ValueError):
        group.pop(name, None)
        return False
    return True


def _write_frame(store: TreeWriter, group: Any, columns: Batch, form: Any) -> None:
    order = [key for key in columns if key != form["index"]]
    mark(group, "dataframe", "0.2.0")
    group.attrs.update({"_index": form["index"], "column-order": np.array(order, STRING)})
    length = len(columns[form["index"]])
    for key, rows in columns.items():
        field, described = column_of(rows).field(), dict(form["categories"].get(key, {}))
        element: Element
        if field.dtype.kind == "O" and (described or field.nullable):
            element = CategoricalElement(store, group, key, length, described)
        elif field.nullable:
            element = NullableElement(store, group, key, field, [length], 0)
        else:
            element = PlainElement(store, group, key, field.dtype, [length])
            mark(element.node, "string-array" if field.dtype.kind == "O" else "array", "0.2.0")
        element.add(rows)
        element.finish()


def _write_value(store: TreeWriter, group: Any, name: str, value: Any) -> bool:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind in "biufc":
        mark(
            group.create_dataset(name, data=array),
            "array" if array.ndim else "numeric-scalar",
            "0.2.0",
        )
        return not isinstance(value, list)
    cells = np.array(value, object) if array.dtype.kind == "U" else array
    exact = all(isinstance(cell, str) and "\0" not in cell for cell in cells.flat)
    cells = cells if exact else np.array(json.dumps(value, default=str), object)
    text = PlainElement(store, group, name, STRING, cells.shape)
    text.add(cells)
    mark(text.node, "string-array" if cells.ndim else "string", "0.2.0")
    return exact and not isinstance(value, np.ndarray)
