"""The Python end of a `tf.data.Dataset`: a loader's passes, on TensorFlow's threads."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from tensorwell._dataset.structure import flatten
from tensorwell._frameworks.tensorflow_fields import NAME, Dense, Nested, Sparse
from tensorwell._frameworks.values import check_dtypes
from tensorwell._loader import Loader
from tensorwell.errors import StateError

# An abandoned iterator may still be prefetching on one thread as its successor starts on another.
_LOCKS: WeakKeyDictionary[Loader, threading.Lock] = WeakKeyDictionary()


class Feed:
    def __init__(self, loader: Loader, repeat: bool) -> None:
        self._loader, self._repeat = loader, repeat
        self._lock = _LOCKS.setdefault(loader, threading.Lock())
        self.length = len(loader)
        self._full = _always_full(loader)
        self._ended_short = False
        schema = loader._job.schema
        check_dtypes(schema, NAME)
        size = loader.batch_size
        batch_shape = () if size is None else (size if self._full else None,)
        dense = _made_dense(loader)
        self._fields: list[Dense] = []
        for key, field in schema.items():
            nested = field.ragged and size is not None and key not in dense
            form = Sparse if field.sparse else Nested if nested else Dense
            self._fields.append(form(key, field, batch_shape))

    def specs(self) -> tuple[Any, ...]:
        return tuple(field.specs() for field in self._fields)

    def join(self, *parts: Sequence[Any]) -> Any:
        pairs = zip(self._fields, parts, strict=True)
        return self._loader._build([field.join(tensors) for field, tensors in pairs])

    def elements(self) -> Iterator[tuple[Any, ...]]:
        """One pass. After a pass that a resume made short, the next call gives nothing.

        That empty pass is what ends the `repeat().take(length)` around this generator early.
        """
        with self._lock:
            if self._ended_short:
                self._ended_short = False
                return
            self._check_unchanged()
            batches = self._loader.repeat() if self._repeat else iter(self._loader)
        count = 0
        try:
            while True:
                with self._lock:
                    batch = next(batches, None)
                if batch is None:
                    break
                flat = flatten(batch)
                count += 1
                yield tuple(field.split(flat[field.key]) for field in self._fields)
        finally:
            batches.close()
        self._ended_short = 0 < count < self.length

    def _check_unchanged(self) -> None:
        loader = self._loader
        if not self._repeat and len(loader) != self.length:
            change = f"has {len(loader)} batches in an epoch, not {self.length}"
        elif self._full and not _always_full(loader):
            change = "has a short last batch"
        else:
            return
        raise StateError(
            f"The loader now {change} as when this tf.data.Dataset was made; call "
            "tensorwell.tensorflow.dataset again after refresh or load_state_dict."
        )


def _always_full(loader: Loader) -> bool:
    schedule = loader._job.schedule
    ends = schedule.total, schedule.total - loader._next_start().position
    whole = not any(rows % schedule.stride for rows in ends)
    return whole or loader.last != "keep" or schedule.batch_rows == 1


def _made_dense(loader: Loader) -> set[Any]:
    """The fields with a varying axis that a map pads to one array, batch by batch."""
    node = loader._job.node
    varying = [key for key, field in node.schema.items() if field.ragged]
    if node.plain or not varying or not node.length:
        return set()
    sample = flatten(loader.dataset[:2])
    return {key for key in varying if hasattr(sample[key], "ndim")}
