"""Pinning batches, and copying them to a device while the consumer computes."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from tensorwell._core.support.extras import require
from tensorwell.errors import SchemaError

torch = require("torch", "torch", "tensorwell.torch")


def _mapped(batch: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, dict):
        return {name: _mapped(part, change) for name, part in batch.items()}
    if isinstance(batch, tuple | list):
        return type(batch)(_mapped(part, change) for part in batch)
    return batch


@cache
def _copy_stream(device: Any) -> Any:
    """One for each device, since the allocator keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)


def _checked(device: Any) -> Any:
    try:
        named = torch.device(device)
        # This also turns "cuda" into the current device, which worker threads do not inherit.
        return torch.empty(0, device=named).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise SchemaError(
            f"device is {device!r}, which torch cannot use here ({reason}); give one that it can, "
            'such as "cpu".'
        ) from None


class Placement:
    """Where batches go. `send` runs on the loader's threads, and `receive` on the consumer's."""

    def __init__(self, device: Any, pin_memory: bool) -> None:
        self.device = _checked("cpu" if device is None else device)
        self._cuda = self.device.type == "cuda"
        self._pinned_for = self.device if self._cuda else None
        if pin_memory and not self._cuda:
            if torch.cuda.is_available():
                self._pinned_for = _checked("cuda")
            else:
                warnings.warn("pin_memory does nothing without a CUDA device.", stacklevel=3)

    @property
    def moves(self) -> bool:
        return bool(self.device.type != "cpu")

    def send(self, batches: Iterable[Any]) -> Iterable[Any]:
        return batches if self._pinned_for is None else self._through_pinned_memory(batches)

    def _through_pinned_memory(self, batches: Iterable[Any]) -> Iterator[Any]:
        stream = _copy_stream(self._pinned_for)
        # Without a current device, pinning would make a context on GPU 0 from every rank.
        with torch.cuda.device(self._pinned_for), torch.cuda.stream(stream):
            try:
                for batch in batches:
                    yield _mapped(batch, self._pin_and_copy)
            finally:
                # The worker waits for its copies, so that the consumer's stream never has to.
                stream.synchronize()

    def _pin_and_copy(self, tensor: Any) -> Any:
        if tensor.layout == torch.strided:
            tensor = tensor.pin_memory()
        elif not self._cuda:
            return tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True) if self._cuda else tensor

    def receive(self, batch: Any) -> Any:
        # Other backends, MPS among them, are not safe to drive from several threads.
        return _mapped(batch, self._claim if self._cuda else lambda tensor: tensor.to(self.device))

    def _claim(self, tensor: Any) -> Any:
        """Keeps the copy stream from reusing the memory while the consumer's kernels need it."""
        if tensor.layout == torch.sparse_csr:
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif tensor.layout == torch.sparse_coo:
            parts = [tensor._indices(), tensor._values()]
        else:
            parts = [tensor.values(), tensor.offsets()] if tensor.is_nested else [tensor]
        for part in parts:
            part.record_stream(torch.cuda.current_stream(self.device))
        return tensor
