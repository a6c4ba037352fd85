"""What Accelerate needs to know of a pass: where an epoch ends, and which rows to gather."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import proxy

import numpy as np

from tensorwell._dataset.structure import added_keys, flatten
from tensorwell._frameworks.torch.tensors import torch
from tensorwell._loader import Loader
from tensorwell._util.arrays import Array
from tensorwell.errors import SchemaError


@dataclass(eq=False)
class Step:
    """What Accelerate takes for the active dataloader.

    `real` marks this rank's rows that count, unless every rank has as many and all count.
    """

    usual_rows: int | None
    rows: int = 0
    real: Array | None = None
    end_of_dataloader: bool = False
    remainder: int = 0

    def trimmed(self, values: Any) -> Any:
        """A loss is often repeated for a whole batch, even where that is short."""
        assert self.real is not None
        if len(values) not in (self.rows, self.usual_rows) and self.real.any():
            return values
        places = np.flatnonzero(self.real).tolist()
        return [values[place] for place in places] if isinstance(values, list) else values[places]


def attach(loader: Loader, accelerator: Any) -> None:
    """Accelerate evens out a last step by repeating rows. Here its gathering allows for it."""
    if accelerator.split_batches:
        raise SchemaError(
            "split_batches=True would divide each batch among the processes, but a loader's "
            "batch_size is already that of one; turn it off, and divide batch_size."
        )
    accelerator.gather_for_metrics = partial(_gather_for_metrics, proxy(accelerator))
    if not loader._batching.gathered:
        loader._batching = replace(loader._batching, gathered=True)
        job = loader._job_for(loader._job.node, loader._job.ordering)
        loader._switch(job, loader._next_start())


def watched(
    loader: Loader, batches: Generator[Any, None, None], gradient_state: Any
) -> Generator[Any, None, None]:
    step = Step(loader._batching.rows)
    gradient_state._add_dataloader(step)
    try:
        with closing(batches):
            for batch in batches:
                _note(step, loader, batch)
                yield batch
    finally:
        gradient_state._remove_dataloader(step)


def _note(step: Step, loader: Loader, batch: Any) -> None:
    iteration, job, batching = loader._iteration, loader._job, loader._batching
    assert iteration is not None
    start = iteration.cursor(iteration.handed - 1)
    step.end_of_dataloader = iteration.cursor().epoch != start.epoch
    if batching.batch_size is None:
        return
    flat, count = flatten(batch), job.plan.rows_in_step(start)
    first = next(iter(flat.values()))
    step.rows = first.shape[0] if hasattr(first, "shape") else len(first)
    if count == step.rows * batching.sharers and not (batching.skip_errors or batching.local):
        step.real = None
    elif batching.last == "pad":
        step.real = np.array(flat[added_keys(job.node.schema, batching.mask)[0]].tolist())
    else:
        step.real = np.full(step.rows, batching.local or count > batching.rank)


def active_step(accelerator: Any) -> Step | None:
    step = accelerator.gradient_state.active_dataloader
    return step if isinstance(step, Step) else None


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    usual = partial(accelerator.__class__.gather_for_metrics, accelerator)
    if (step := active_step(accelerator)) is None or step.real is None:
        return usual(input_data, use_gather_object)

    def gathered(values: Any) -> Any:
        own = step.trimmed(values) if values.ndim else values[None]
        counts = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = own.new_zeros(max(*counts, 1), *own.shape[1:])
        padded[: len(own)] = own
        parts = accelerator.gather(padded).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    try:
        recursively_apply(lambda values: values, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return recursively_apply(gathered, input_data)
    has_rows = isinstance(input_data, list) or getattr(input_data, "ndim", 0) > 0
    return usual(step.trimmed(input_data) if has_rows else input_data, True)
