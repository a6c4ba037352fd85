"""The Python end of a `tf.data.Dataset`: a loader's passes, on TensorFlow's threads."""

import atexit
import os
import threading
import time
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from tensorwell._dataset.failures import sifted
from tensorwell._dataset.plain import check_dtypes
from tensorwell._dataset.structure import Flat, flatten
from tensorwell._frameworks.tensorflow.fields import NAME, Dense, Nested, Sparse, bundled, tf
from tensorwell._loader import Loader
from tensorwell._order import ByKey
from tensorwell._order.plans import Cursor
from tensorwell._util.arrays import Array
from tensorwell.errors import StateError

_RUN_BYTES = 2 << 20
_RUN_SECONDS = 0.02
_OVERHEAD_PER_ARRAY = 1024
_SIFTED_ROWS = 16
_QUIET_SECONDS, _EXIT_PATIENCE_SECONDS = 0.25, 10.0
# An abandoned iterator may still be prefetching on one thread as its successor starts on another.
_LOCKS: WeakKeyDictionary[Loader, threading.Lock] = WeakKeyDictionary()


class Feed:
    """Batches cross in stacked runs, since each call from TensorFlow into Python is slow."""

    def __init__(self, loader: Loader, repeat: bool) -> None:
        self._loader, self._repeat = loader, repeat
        self._lock = _LOCKS.setdefault(loader, threading.Lock())
        self._length, self._full = len(loader), _always_full(loader)
        self._fields = bundled(_fields(loader, self._full))
        self._specs = [spec for field in self._fields for spec in field.specs()]
        self._longest_run = _longest_run(loader)
        self._runs: Generator[list[Array], None, None] | None = None
        self._passes = 0
        self._calls = 0

    def dataset(self) -> Any:
        # Not from_generator: it lowers malloc's thresholds for the whole process, after which
        # every large array costs page faults, in the loader and in the training step alike.
        plain = tf.autograph.experimental.do_not_convert

        def one_pass(_: Any) -> Any:
            number = tf.numpy_function(self._begin, [], tf.int64)
            runs = tf.data.Dataset.from_tensors(number).repeat().map(plain(next_run))
            return runs.take_while(plain(lambda first, *_: tf.shape(first)[0] > 0))

        def next_run(number: Any) -> tuple[Any, ...]:
            dtypes = [spec.dtype for spec in self._specs]
            arrays = tf.nest.flatten(tf.numpy_function(self._next_run, [number], dtypes))
            for array, spec in zip(arrays, self._specs, strict=True):
                array.set_shape([None, *spec.shape])
            return tuple(arrays)

        def join(*arrays: Any) -> Any:
            rest = iter(arrays)
            values: Flat = {}
            for field in self._fields:
                values |= field.give([next(rest) for _ in field.specs()])
            return self._loader._build([values[key] for key in self._loader._job.schema])

        def joined(data: Any) -> Any:
            return data.map(plain(join), synchronous=True)

        runs = tf.data.Dataset.range(1).flat_map(plain(one_pass))
        # Dense fields need only nesting, which is then done once for a whole run.
        dense = all(type(field) is Dense for field in self._fields)
        data = (joined(runs) if dense else runs).unbatch()
        # assert_cardinality would refuse a resumed epoch for being short. An empty dataset of
        # unknown length, repeated, counts as endless and yet ends at once, so `take` can state it.
        nothing = data.take(0).filter(plain(lambda *_: False))
        data = data.concatenate(nothing.repeat())
        data = data if self._repeat and self._length else data.take(self._length)
        return data if dense else joined(data)

    def _begin(self) -> np.int64:
        """Starts a pass, and gives its number."""
        with self._lock:
            if self._runs is not None:
                self._runs.close()
            _begun.add(self)
            self._calls += 1
            self._passes += 1
            self._check_unchanged()
            self._runs = self._in_runs(
                self._loader.repeat() if self._repeat else iter(self._loader)
            )
            if (iteration := self._loader._iteration) is not None:
                iteration.read_ahead = True
            return np.int64(self._passes)

    def _next_run(self, number: int) -> list[Array]:
        """A run of no batches ends the pass."""
        with self._lock:
            self._calls += 1
            if number != self._passes:
                raise StateError(
                    "This pass has ended early, as its dataset was iterated again; use the newest "
                    "iterator, or one loader for each loop."
                )
            return next(self._runs or iter(()), None) or [
                np.empty([0, *(size or 0 for size in spec.shape)], spec.dtype.as_numpy_dtype)
                for spec in self._specs
            ]

    def end_pass(self) -> int:
        """Returns how many calls TensorFlow has made."""
        if self._lock.acquire(timeout=_EXIT_PATIENCE_SECONDS):
            try:
                if self._runs is not None:
                    self._runs.close()
            finally:
                self._lock.release()
        return self._calls

    def _in_runs(self, batches: Generator[Any, None, None]) -> Generator[list[Array], None, None]:
        loader, count = self._loader, 0
        try:
            while True:
                # An epoch's last batch goes alone: it may be short, and taking it ends the epoch.
                left = loader._job.plan.steps(loader._cursor())
                most = max(1, min(count, self._longest_run, left - 1))
                run, deadline = [], time.perf_counter() + _RUN_SECONDS
                try:
                    for batch in map(flatten, islice(batches, most)):
                        run.append([a for f in self._fields for a in f.take(batch)])
                        if time.perf_counter() > deadline:
                            break
                except Exception:
                    if run:
                        yield _stacked(run)
                    raise
                if not run:
                    break
                count += len(run)
                if count == self._length and not self._repeat:
                    batches.close()  # TensorFlow asks for no more, so nothing else would.
                yield _stacked(run)
        finally:
            batches.close()

    def _check_unchanged(self) -> None:
        loader = self._loader
        if not self._repeat and len(loader) != self._length:
            change = f"it has {len(loader)} batches in an epoch, not {self._length}"
        elif self._full and not _always_full(loader):
            change = "its last batch is short"
        else:
            return
        raise StateError(
            f"The loader has changed since this tf.data.Dataset was made: {change}. Call "
            "tensorwell.tensorflow.dataset again after refresh or load_state_dict, or with "
            "repeat=True if a mix's schedule changes the number of batches."
        )


_begun: WeakSet[Feed] = WeakSet()
os.register_at_fork(after_in_child=_begun.clear)


@atexit.register
def _end_passes() -> None:
    """Ends the passes, and waits until TensorFlow's prefetching has stopped calling.

    A thread that asks for the GIL once Python is finalising never returns, and an iterator that
    is then destroyed waits for it for ever.
    """
    deadline, before = time.monotonic() + _EXIT_PATIENCE_SECONDS, 0
    while (calls := sum(feed.end_pass() for feed in list(_begun))) != before:
        time.sleep(_QUIET_SECONDS)
        before = calls
        if time.monotonic() > deadline:
            return


def _stacked(run: Sequence[Sequence[Array]]) -> list[Array]:
    if len(run) == 1:
        return [array[None] for array in run[0]]
    return [np.stack(arrays) for arrays in zip(*run, strict=True)]


def _always_full(loader: Loader) -> bool:
    plan, batching, start = loader._job.plan, loader._batching, loader._next_start()
    if batching.rows in (None, 1):
        return batching.rows == 1
    if loader.last == "pad" or batching.skip_errors:
        return loader.last == "pad"
    if loader.last == "drop":
        return True
    # Another epoch may leave other rows over for each key.
    is_by_key = isinstance(batching.bucketing, ByKey)
    return not (is_by_key or any(len(plan.short_steps(at)) for at in (Cursor(start.epoch), start)))


def _longest_run(loader: Loader) -> int:
    fields = loader._job.schema.values()
    batching = loader._batching
    is_uneven = (batching.bucketing or batching.skip_errors) and not _always_full(loader)
    if is_uneven or any(field.ragged or field.sparse for field in fields):
        return 1
    # Text has no known size, and counts as much as the array around it.
    row_bytes = sum(field.row_bytes or _OVERHEAD_PER_ARRAY for field in fields)
    batch_bytes = (batching.rows or 1) * row_bytes + _OVERHEAD_PER_ARRAY * len(fields)
    return min(_RUN_BYTES, loader._memory // 8) // batch_bytes


def _first_rows(loader: Loader) -> Flat:
    dataset = loader.dataset
    count = min(len(dataset), _SIFTED_ROWS if loader._batching.skip_errors else 2)
    sample, _, failed = sifted(lambda rows: flatten(dataset[rows]), count)
    if sample is None:
        raise failed[0][1]
    return sample


def _fields(loader: Loader, full: bool) -> list[Dense]:
    schema, size = loader._job.schema, loader.batch_size
    check_dtypes(schema, NAME)
    batch_shape = () if size is None else (loader._batching.rows if full else None,)
    ragged = {key for key, field in schema.items() if field.ragged and size is not None}
    if ragged and not loader._job.node.plain and len(loader.dataset):
        # An axis also varies where a map pads each batch to its longest row.
        sample = _first_rows(loader)
        ragged = {key for key in ragged if not isinstance(sample[key], np.ndarray)}
    return [
        (Sparse if field.sparse else Nested if key in ragged else Dense)(key, field, batch_shape)
        for key, field in schema.items()
    ]
