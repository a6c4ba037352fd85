"""Batches as PyTorch tensors, on one process or many."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from tensorwell._core.values.columns import Column
from tensorwell._dataset import Dataset
from tensorwell._dataset.structure import Flat, Key
from tensorwell._dataset.values import check_dtypes
from tensorwell._frameworks.ranks import Peers, RankedLoader
from tensorwell._frameworks.torch.peers import find_peers
from tensorwell._frameworks.torch.placement import Placement
from tensorwell._frameworks.torch.tensors import NAME, converter
from tensorwell._loader.iteration import Iteration
from tensorwell._order import BlockShuffle

__all__ = ["Loader"]


class Loader(RankedLoader):
    """A `tw.Loader` whose batches hold torch tensors, made without a copy.

    Ragged fields become jagged nested tensors (or lists of tensors, if several axes vary), sparse
    ones CSR tensors, and times int64 in their unit. Strings stay NumPy arrays. A null is a
    `SchemaError`, since torch would give it a value.

    In a job of several ranks, every rank must make the loader and call `refresh`, and they agree
    on one database version. With `local=True`, `samples_per_epoch` defaults to the longest rank's
    length. The arguments that are not listed here are those of `tw.Loader`.

    Args:
        rank: By default from `group`, or else from `torch.distributed`, or else from mpi4py if
            the program uses it. The job may start after the loader is made.
        world_size: Likewise. Give 1 for a loader that one rank uses alone.
        device: Where batches go. To CUDA they are copied ahead of time, on a stream of their own.
        pin_memory: Put batches that stay on the CPU in page-locked memory.
        group: A `torch.distributed` group or an mpi4py communicator, whose members share the rows.
    """

    batch_sampler = None  # Lightning expects it wherever there is a `sampler`.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | None,
        *,
        shuffle: bool | BlockShuffle = False,
        seed: int = 0,
        last: str = "keep",
        mask: str = "mask",
        samples_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        local: bool = False,
        workers: int | None = None,
        executor: str = "thread",
        memory: int | str = "1GB",
        device: Any = None,
        pin_memory: bool = False,
        group: Any = None,
    ) -> None:
        self._group = group
        self._placement = Placement(device, pin_memory)
        super().__init__(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            last=last,
            mask=mask,
            samples_per_epoch=samples_per_epoch,
            rank=rank,
            world_size=world_size,
            local=local,
            workers=workers,
            executor=executor,
            memory=memory,
        )
        check_dtypes(self._job.schema, NAME)

    @property
    def device(self) -> Any:
        """The `torch.device` that batches arrive on."""
        return self._placement.device

    @property
    def sampler(self) -> "Loader":
        """The loader itself: Lightning and DDP scripts call `loader.sampler.set_epoch(n)`."""
        return self

    def _peers(self) -> Peers | None:
        return find_peers(self._group)

    def _cut(self, key: Key, column: Column) -> Iterable[Any]:
        convert = converter(column, key, self._job.schema[key], single=self.batch_size is None)
        return map(convert, super()._cut(key, column))

    def _prepare(self, chunk: Flat) -> Iterable[Any]:
        # Lazily, so that the batches before one with a null still come out.
        columns = [self._cut(key, chunk[key]) for key in self._job.schema]
        return self._placement.send(map(self._build, zip(*columns, strict=True)))

    def _batches(self, iteration: Iteration | None, repeating: bool) -> Generator[Any, None, None]:
        batches = super()._batches(iteration, repeating)
        return self._received(batches) if self._placement.moves else batches

    def _received(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        with closing(batches):
            yield from map(self._placement.receive, batches)
