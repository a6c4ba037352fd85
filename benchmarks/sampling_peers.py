"""Packed and bucketed batches from Grain and Hugging Face, with the fields that Tensorwell's have.

Each has the fastest settings that were found on two cores, where both libraries' worker processes
and Grain's threads only slowed them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import datasets
import grain
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl.data_utils import pack_dataset

import tensorwell as tw

BINS = 128
# As many batches as `LengthGroupedSampler` sorts together.
SORTED_TOGETHER = 50
BATCHES_READ_TOGETHER = 16
datasets.disable_progress_bars()


def _padded(tokens: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    mask = np.arange(width) < lengths[:, None]
    dense = np.zeros(mask.shape, tokens.dtype)
    dense[mask] = tokens
    return dense, mask


class Grain:
    """Over a list of arrays in memory, its quickest source, and without its reading threads."""

    def __init__(self, rows: tw.Ragged) -> None:
        source = grain.MapDataset.source([{"input_ids": row} for row in rows])
        self._shuffled = source.shuffle(seed=0)
        self._options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)

    def packed(self, width: int, size: int, whole: bool) -> grain.IterDataset:
        rows, lengths = self._shuffled.to_iter_dataset(self._options), {"input_ids": width}
        if whole:
            pack = partial(grain.experimental.BestFitPackIterDataset, num_packing_bins=BINS)
        else:
            pack = grain.experimental.ConcatThenSplitIterDataset
        return pack(rows, length_struct=lengths).batch(size).map(_without_prefixes)

    def bucketed(self, size: int) -> grain.IterDataset:
        """Grain has nothing that batches by length, so this sorts a large batch and cuts it."""
        windows = self._shuffled.batch(SORTED_TOGETHER * size, batch_fn=list)
        return grain.experimental.FlatMapIterDataset(
            windows.to_iter_dataset(self._options), _ByLength(size)
        )


def _without_prefixes(batch: dict) -> dict:
    return {name.removeprefix("input_ids_"): array for name, array in batch.items()}


class _ByLength(grain.experimental.FlatMapTransform):
    max_fan_out = SORTED_TOGETHER

    def __init__(self, size: int) -> None:
        self._size = size

    def flat_map(self, window: list[dict]) -> list[dict]:
        rows, batches = sorted((row["input_ids"] for row in window), key=len), []
        for start in range(0, len(rows), self._size):
            own = rows[start : start + self._size]
            dense, mask = _padded(np.concatenate(own), np.array([*map(len, own)]), len(own[-1]))
            batches.append({"input_ids": dense, "attention_mask": mask})
        return batches


class HuggingFace:
    """Over a mapped Arrow file."""

    def __init__(self, rows: tw.Ragged, scratch: Path) -> None:
        column = pa.ListArray.from_arrays(rows.offsets.astype(np.int32), rows.values)
        datasets.Dataset(pa.table({"input_ids": column})).save_to_disk(scratch / "arrow")
        self._rows = datasets.load_from_disk(scratch / "arrow")
        self._lengths = rows.shapes[:, 0].tolist()

    def packed(self, width: int, size: int, whole: bool) -> "_FromArrow":
        """TRL's `pack_dataset` is a map that writes a packed copy. It keeps no segments if cut."""
        strategy, afresh = "bfd" if whole else "wrapped", {"load_from_cache_file": False}
        packs = pack_dataset(self._rows, width, strategy, afresh)
        return _FromArrow(packs, RandomSampler(packs), size, partial(_packed_batch, width))

    def stacked(self, width: int, size: int) -> DataLoader:
        """Cut packs through torch's own collating, which needs the one short row left out."""
        packs = pack_dataset(self._rows, width, "wrapped", {"batch_size": None})
        return DataLoader(packs.take(len(packs) - 1).with_format("torch"), size, shuffle=True)

    def bucketed(self, size: int, by_hand: bool) -> "DataLoader | _FromArrow":
        sampler = LengthGroupedSampler(size, lengths=self._lengths)
        if by_hand:
            return _FromArrow(self._rows, sampler, size, _padded_batch)
        vocabulary = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>")
        collator = DataCollatorWithPadding(tokenizer, return_tensors="np")
        return DataLoader(self._rows, size, sampler=sampler, collate_fn=collator)


class _FromArrow:
    """One read for several batches, whose tokens never become Python objects."""

    def __init__(self, rows: datasets.Dataset, order: Sampler, size: int, collate: Callable):
        self._rows, self._size, self._collate = rows.with_format("arrow"), size, collate
        self._reads = BatchSampler(order, size * BATCHES_READ_TOGETHER, drop_last=False)

    def __iter__(self) -> Iterator[dict]:
        for positions in self._reads:
            table = self._rows[positions]
            for start in range(0, len(table), self._size):
                yield self._collate(table.slice(start, self._size))


def _flat(table: pa.Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    column = table[name].combine_chunks()
    return column.flatten().to_numpy(), np.diff(column.offsets.to_numpy())


def _padded_batch(table: pa.Table) -> dict:
    tokens, lengths = _flat(table, "input_ids")
    dense, mask = _padded(tokens, lengths, lengths.max())
    return {"input_ids": dense, "attention_mask": mask}


def _packed_batch(width: int, table: pa.Table) -> dict:
    (tokens, sizes), is_cut = _flat(table, "input_ids"), "seq_lengths" not in table.column_names
    if is_cut and len(tokens) == len(sizes) * width:
        return {"input_ids": tokens.reshape(-1, width)}
    dense, mask = _padded(tokens, sizes, width)
    if is_cut:
        return {"input_ids": dense, "attention_mask": mask}
    lengths, counts = _flat(table, "seq_lengths")
    numbers = np.arange(1, len(lengths) + 1) - (counts.cumsum() - counts).repeat(counts)
    starts = (lengths.cumsum() - lengths).astype(np.int32).repeat(lengths)
    segments, positions = np.zeros((2, *mask.shape), np.int32)
    segments[mask] = numbers.astype(np.int32).repeat(lengths)
    positions[mask] = np.arange(len(starts), dtype=np.int32) - starts
    return {"input_ids": dense, "segment_ids": segments, "positions": positions}
