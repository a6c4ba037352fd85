"""A loader's batches as the inputs of a Hugging Face model."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import numpy as np

from tensorwell._frameworks.torch.tensors import converter, torch
from tensorwell._model.field import Field
from tensorwell._model.ragged import Ragged
from tensorwell.errors import SchemaError

PACKING = "segment_ids", "positions"
_IGNORED = -100
_SINGLE_LABELS = "label", "label_ids"


class ModelInputs:
    """`wanted` are the fields to pass on, or None for all. `mask` marks the rows to keep.

    Without a `collator`, or if it `only_pads` and nothing is ragged, whole batches are converted.
    """

    def __init__(
        self,
        schema: Mapping[Any, Field],
        wanted: Collection[str] | None,
        mask: str | None,
        collator: Callable[[list[dict[str, Any]]], Any] | None,
        only_pads: bool,
        is_causal: bool,
    ) -> None:
        if not all(isinstance(key, str) for key in schema):
            raise SchemaError("Trainer needs batches that are flat dicts; map them to one.")
        for name in (*_SINGLE_LABELS, "labels") if collator is None or only_pads else ():
            if name in schema and schema[name].dtype.hasobject:
                raise SchemaError(
                    f"The field {name!r} holds text, which a model cannot take; number the classes "
                    "in a map, or leave it out with keep."
                )
        self._wanted, self._mask, self._is_causal = wanted, mask, is_causal
        self._collator, self._only_pads = collator, only_pads
        self._is_packed = all(name in schema for name in PACKING) and "position_ids" not in schema

    def __call__(self, batch: dict[str, Any]) -> Any:
        keep = None
        if self._mask is not None:  # A rank without any row still takes the step.
            keep = np.flatnonzero(batch[self._mask].tolist()).tolist() or [0]
        if not self._is_packed:
            return self._collated(batch, keep)
        inputs = self._collated(_unpacked(batch), keep)
        if self._is_causal and isinstance(inputs, MutableMapping) and "position_ids" in inputs:
            real = torch.as_tensor(batch["segment_ids"]) > 0
            _keep_apart(inputs, real if keep is None else real[keep])
        return inputs

    def _collated(self, batch: dict[str, Any], keep: list[int] | None) -> Any:
        wanted = set(batch if self._wanted is None else self._wanted) - {self._mask}
        batch = {name: value for name, value in batch.items() if name in wanted}
        ragged = [name for name, value in batch.items() if _is_ragged(value)]
        if self._collator is not None and (ragged or not self._only_pads):
            columns = zip(*map(_rows, batch.values()), strict=True)
            rows = [dict(zip(batch, row, strict=True)) for row in columns]
            return self._collator(rows if keep is None else [rows[row] for row in keep])
        if ragged:
            raise SchemaError(
                f"The field {ragged[0]!r} is ragged, which a model cannot take; add pad() or pack "
                "to the dataset, or give Trainer a data_collator."
            )
        inputs = {}
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                field = Field(value.dtype, value.shape[1:])
                value = converter(value, name, field, False, {})(value)
            if isinstance(value, torch.Tensor):
                is_label = name in _SINGLE_LABELS
                value = value.long() if is_label and value.dtype == torch.bool else value
                inputs["labels" if is_label else name] = _usual(
                    value if keep is None else value[keep]
                )
        return inputs


def _unpacked(batch: dict[str, Any]) -> dict[str, Any]:
    """Positions keep the documents apart. None is predicted from the last, nor is any padding."""
    batch = batch | {"position_ids": torch.as_tensor(batch["positions"])}
    labels = batch.get("labels")
    if labels is not None and not _is_ragged(labels) and labels.shape == batch["positions"].shape:
        batch["labels"] = (
            torch.as_tensor(labels).long().masked_fill(batch["position_ids"] == 0, _IGNORED)
        )
    return batch


def _keep_apart(inputs: MutableMapping[str, Any], real: Any) -> None:
    """A collator may make labels anew, and a model with a mask disregards the positions."""

    def by_token(name: str) -> bool:
        return isinstance(inputs.get(name), torch.Tensor) and inputs[name].shape == real.shape

    if by_token("attention_mask") and inputs["attention_mask"].cpu()[real.cpu()].all():
        del inputs["attention_mask"]
    if by_token("labels") and by_token("position_ids"):
        inputs["labels"] = inputs["labels"].masked_fill(inputs["position_ids"] == 0, _IGNORED)


def _is_ragged(value: Any) -> bool:
    return isinstance(value, Ragged | list) or getattr(value, "is_nested", False)


def _rows(value: Any) -> list[Any]:
    """As a Hugging Face dataset gives them, which is what collators expect; but not pictures."""
    rows = value.unbind() if isinstance(value, torch.Tensor) else value
    return [row.tolist() if getattr(row, "ndim", 2) < 2 else row for row in rows]


def _usual(tensor: Any) -> Any:
    """In the dtype that Hugging Face's own collator gives Python's numbers."""
    if tensor.dtype == torch.float64:
        return tensor.float()
    is_picture = tensor.dtype == torch.uint8 and tensor.ndim > 2
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return tensor.long() if is_whole and not is_picture else tensor
