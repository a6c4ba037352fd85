"""The kinds of tensor. Each lowers its values to columns of cells, and assembles them again."""

from tensorwell._core.kinds.base import Kind, TensorSpec
from tensorwell._core.kinds.dense import DenseKind
from tensorwell._core.kinds.image import IMAGE_CODECS, ImageKind
from tensorwell._core.kinds.ragged import RaggedKind
from tensorwell._core.kinds.sparse import SparseKind
from tensorwell._core.kinds.text import TextKind

__all__ = ["IMAGE_CODECS", "Kind", "TensorSpec", "kind_of"]


def kind_of(spec: TensorSpec) -> Kind:
    if spec.sparse:
        return SparseKind(spec)
    if spec.codec in IMAGE_CODECS:
        return ImageKind(spec)
    if spec.inner:
        return RaggedKind(spec)
    return TextKind(spec) if spec.dtype in ("string", "bytes") else DenseKind(spec)
