"""Tensors whose types, taken from earlier sources, are too narrow for a later one."""

from typing import Any
from uuid import uuid4

import numpy as np

from tensorwell._api.editor import Editor
from tensorwell._api.ingest.target import tensor_name
from tensorwell._media.image_kind import IMAGE_CODECS
from tensorwell._model.columns import Batch
from tensorwell._model.field import Field
from tensorwell._model.ragged import Ragged
from tensorwell._sources.arrow.columns import item_mask_remedy
from tensorwell._sources.base import FileSource
from tensorwell.errors import SchemaError


def wider_fields(workspace: Editor, table: FileSource, dim: str) -> dict[str, Field]:
    """What each tensor must become to hold all that the source's fields can."""
    offered = {tensor_name(name): field for name, field in table.schema.items()}
    wider = {}
    for name, tensor in workspace.tensors.items():
        if (
            tensor.dims[:1] == (dim,)
            and dim not in tensor.dims[1:]
            and tensor.codec not in IMAGE_CODECS
        ):
            field = _union(tensor, offered.get(name))
            if field != tensor.field:
                wider[name] = field
    return wider


def _union(tensor: Any, other: Field | None) -> Field:
    own: Field = tensor.field
    if other is None:
        lacking = tensor.fill is None and not own.sparse
        return Field(own.dtype, own.shape, sparse=own.sparse, nullable=own.nullable or lacking)
    dtype, shape, kinds = own.dtype, own.shape, {own.dtype.kind, other.dtype.kind}
    if kinds <= set("biufc") or kinds in ({"M"}, {"m"}):
        dtype = np.result_type(own.dtype, other.dtype)
    elif own.type_name != other.type_name and _has_no_values(tensor):
        dtype = other.dtype
    if len(own.shape) == len(other.shape) and not any(isinstance(d, str) for d in tensor.dims[1:]):
        pairs = zip(own.shape, other.shape, strict=True)
        shape = own.shape if own.sparse else tuple(a if a == b else None for a, b in pairs)
    nullable = own.nullable or (other.nullable and not own.sparse)
    return Field(dtype, shape, sparse=own.sparse, nullable=nullable)


def _has_no_values(tensor: Any) -> bool:
    """A column of only empty cells is taken for text, which says nothing of its real type."""
    if tensor.field.type_name != "string" or tensor.ndim != 1 or tensor.fill is not None:
        return False
    return all(cell is None for cell in tensor)


def widen(workspace: Editor, name: str, field: Field) -> None:
    """Rewrite a tensor as `field`, with its values, attrs and index."""
    old, draft = workspace[name], uuid4().hex
    sizes = zip(old.dims[1:], field.shape, strict=True)
    dims = old.dims[0], *(dim if isinstance(dim, str) else size for dim, size in sizes)
    untyped = old.dtype.kind == "O" and field.type_name != old.field.type_name
    try:
        new = workspace.create_tensor(
            draft,
            field.type_name,
            dims,
            data=None if untyped or not len(old) else old,
            chunks=None if field.ragged or field.sparse else old.chunks,
            codec=old.codec,
            sparse=field.sparse,
            nullable=field.nullable,
            fill=None if field.ragged else old.fill,
        )
    except SchemaError as error:
        cause = str(error).partition(f"{draft}': ")[2]
        raise SchemaError(f"Cannot widen tensor {old.path!r}: {cause or error}") from None
    new.attrs.update(old.attrs)
    indexed = old.indexed
    del workspace[name]
    workspace.move(draft, name)
    if indexed:
        workspace.create_index(name)


def remedy(workspace: Editor, table: FileSource, dim: str, batch: Batch, error: str) -> str:
    """The option that would get past `error`, which an append of `batch` raised; or nothing."""
    tensors = workspace.tensors

    def is_blamed(name: str) -> bool:
        return name in tensors and (repr(tensors[name].path) in error or repr(name) in error)

    for name, column in batch.items():
        if table.takes_item_masks and is_blamed(tensor_name(name)) and _has_null_items(column):
            return f" Its lists hold null items; {item_mask_remedy(name)}"
    if any(map(is_blamed, wider_fields(workspace, table, dim))):
        return " Or give widen=True, which rewrites the tensor with a type that holds both."
    return ""


def _has_null_items(column: Any) -> bool:
    if isinstance(column, Ragged):
        return column.dtype.kind == "O" and any(item is None for item in column.values)
    if not isinstance(column, np.ndarray) or column.ndim < 2:
        return False
    missing = (
        np.equal(column, np.array(None)) if column.dtype.kind == "O" else np.ma.getmaskarray(column)
    )
    axes = tuple(range(1, column.ndim))
    return bool((missing.any(axis=axes) != missing.all(axis=axes)).any())
