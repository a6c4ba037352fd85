"""Tensors whose types, taken from earlier sources, are too narrow for a later one."""

from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np

from tensorwell._api.editor import Editor
from tensorwell._api.ingest.target import tensor_name
from tensorwell._media.image_kind import IMAGE_CODECS
from tensorwell._model.columns import column_of
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.merging import merged, wider_dtype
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
    if own.type_name != other.type_name and _has_no_values(tensor):
        own = replace(own, dtype=other.dtype)
    # What cannot be widened stays, and the append then says why. So does uint64 beside signed
    # integers, since it may hold values that int64 cannot.
    stays = own.dtype == np.uint64 and other.dtype.kind == "i"
    dtype = None if stays else wider_dtype(own.dtype, other.dtype)
    nullable = own.nullable or (other.nullable and not own.sparse)
    own = replace(own, dtype=own.dtype if dtype is None else dtype, nullable=nullable)
    if any(isinstance(dim, str) for dim in tensor.dims[1:]):
        return own
    return merged(own, replace(own, shape=other.shape), shapes=True) or own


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
        raise SchemaError(f"Cannot widen tensor {old.path!r}: {error._problem or error}.") from None
    new.attrs.update(old.attrs)
    indexed = old.indexed
    del workspace[name]
    workspace.move(draft, name)
    if indexed:
        workspace.create_index(name)


def remedy(workspace: Editor, table: FileSource, dim: str, batch: Batch, error: SchemaError) -> str:
    """The option that would get past `error`, which an append of `batch` raised; or nothing."""
    tensors = workspace.tensors

    def is_blamed(name: str) -> bool:
        return name in tensors and tensors[name]._uid == error._subject

    for name, column in batch.items():
        if (
            table.takes_item_masks
            and name not in table.images
            and is_blamed(tensor_name(name))
            and _has_null_items(column)
        ):
            return f" Its lists hold null items; {item_mask_remedy(name)}"
    if any(map(is_blamed, wider_fields(workspace, table, dim))):
        return " Or give widen=True, which rewrites the tensor with a type that holds both."
    return ""


def _has_null_items(rows: Rows) -> bool:
    try:
        column_of(rows).whole_null_rows()
    except SchemaError:
        return True
    return False
