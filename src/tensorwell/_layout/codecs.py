"""Streams compressed in small chunks: a table of offsets, then one zstd frame per chunk."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorwell._media.image_kind import IMAGE_CODECS, ImageKind
from tensorwell._model.kinds.base import Kind, TensorSpec
from tensorwell._model.kinds.dense import DenseKind
from tensorwell._model.kinds.ragged import RaggedKind
from tensorwell._model.kinds.sparse import SparseKind
from tensorwell._model.kinds.text import TextKind
from tensorwell._model.limits import MAX_CHUNK_BYTES
from tensorwell._util.arrays import Array
from tensorwell._util.ranges import offsets_of

_LEVEL = 1
_SAMPLED_CHUNKS = 16
_WORTHWHILE_RATIO = 3
_threads = threading.local()


def _contexts() -> Any:
    """This thread's compressor and decompressor, which threads cannot share."""
    if not hasattr(_threads, "compressor"):
        import zstandard

        _threads.decompressor = zstandard.ZstdDecompressor()
        _threads.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        _threads.library = zstandard
    return _threads


def compress(buffers: Sequence[Array], chunk: int, *, always: bool) -> list[Array] | None:
    """The stored form of `buffers`; or None where that would not save two thirds."""
    whole = (buffers[0] if len(buffers) == 1 else np.concatenate(buffers)).data
    squeeze = _contexts().compressor.compress
    starts = range(0, len(whole), chunk)
    if not always and len(starts) > _SAMPLED_CHUNKS:
        sample = [whole[at : at + chunk] for at in starts[:: len(starts) // _SAMPLED_CHUNKS]]
        if sum(len(squeeze(piece)) for piece in sample) * _WORTHWHILE_RATIO > sum(map(len, sample)):
            return None
    frames, sizes = bytearray(), []
    for start in starts:
        frame = squeeze(whole[start : start + chunk])
        frames += frame
        sizes.append(len(frame))
    offsets = offsets_of(np.array(sizes)) + 8 * (len(sizes) + 1)
    if not always and offsets[-1] * _WORTHWHILE_RATIO > len(whole):
        return None
    return [offsets.view(np.uint8), np.frombuffer(frames, np.uint8)]


def decompress(frame: memoryview, size: int) -> bytes | None:
    """The `size` bytes in a frame, or None if it holds anything else."""
    contexts = _contexts()
    try:
        if size > MAX_CHUNK_BYTES or contexts.library.frame_content_size(frame) != size:
            return None
        data: bytes = contexts.decompressor.decompress(frame)
    except contexts.library.ZstdError:
        return None
    return data


def kind_of(spec: TensorSpec) -> Kind:
    if spec.sparse:
        return SparseKind(spec)
    if spec.codec in IMAGE_CODECS:
        return ImageKind(spec)
    if spec.inner:
        return RaggedKind(spec)
    return TextKind(spec) if spec.dtype in ("string", "bytes") else DenseKind(spec)
