"""Pinning batches, and copying them to a device while the consumer computes."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

torch = require("torch", "torch", "tensorwell.torch")

_SERIAL_ELEMENTS = 32_768  # torch spreads a larger copy over all its threads.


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


def _named(device: Any) -> Any:
    named = torch.device(device)
    # Unlike is_available, device_count leaves the process able to fork.
    if named.type == "cuda" and (named.index or 0) >= (count := torch.cuda.device_count()):
        raise RuntimeError(f"it finds {count} CUDA devices")
    return named


def _current(device: Any) -> Any:
    """Turns "cuda" into this thread's current device, which worker threads do not inherit."""
    if device.type != "cuda":
        return torch.empty(0, device=device).device
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _checked(find: Callable[[Any], Any], device: Any) -> Any:
    try:
        return find(device)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise SchemaError(
            f"device is {device!r}, which torch cannot use here ({reason}); give one that it can, "
            'such as "cpu".'
        ) from None


def _pinned(tensor: Any) -> Any:
    """Copies on this thread alone. torch.set_num_threads would reach the program's threads too."""
    cells = tensor.values() if tensor.is_nested else tensor
    if cells.layout != torch.strided or cells.numel() <= _SERIAL_ELEMENTS:
        return tensor.pin_memory()
    pinned = torch.empty_like(tensor, pin_memory=True)  # A jagged one keeps its offsets.
    np.copyto(_as_array(pinned.values() if tensor.is_nested else pinned), _as_array(cells))
    return pinned


def _as_array(tensor: Any) -> Any:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Placement:
    """Where batches go. `send` runs on the loader's threads, and the rest on the consumer's.

    No device starts before `choose`: a launcher may yet fork, or give this rank its GPU.
    """

    def __init__(self, device: Any, pin_memory: bool) -> None:
        self.device = self._asked = _checked(_named, "cpu" if device is None else device)
        self._cuda = self.device.type == "cuda"
        self._pin_memory = pin_memory
        self._pinned_for: Any = None

    @property
    def moves(self) -> bool:
        return bool(self.device.type != "cpu")

    @property
    def needed(self) -> bool:
        return self.moves or self._pin_memory

    def choose(self) -> None:
        """Settles on the device, as a pass's first batch is asked for."""
        self.device = _checked(_current, self._asked)
        if self._cuda:
            self._pinned_for = self.device
        elif self._pin_memory and torch.cuda.is_available():
            self._pinned_for = _current(torch.device("cuda"))
        elif self._pin_memory:
            self._pin_memory = False
            warnings.warn("pin_memory does nothing without a CUDA device.", stacklevel=3)

    def send(self, batches: Iterable[Any]) -> Iterable[Any]:
        return batches if self._pinned_for is None else self._through_pinned_memory(batches)

    def _through_pinned_memory(self, batches: Iterable[Any]) -> Iterator[Any]:
        # Without a current device, pinning would make a context on GPU 0 from every rank.
        with torch.cuda.device(self._pinned_for):
            if not self._cuda:
                yield from (_mapped(batch, _pinned) for batch in batches)
                return
            stream = _copy_stream(self.device)
            with torch.cuda.stream(stream):
                try:
                    yield from (_mapped(batch, self._copied) for batch in batches)
                finally:
                    # The worker waits for its copies, so that the consumer's stream never has to.
                    stream.synchronize()

    def _copied(self, tensor: Any) -> Any:
        if tensor.layout in (torch.strided, torch.jagged):
            tensor = _pinned(tensor)
        return tensor.to(self.device, non_blocking=True)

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
