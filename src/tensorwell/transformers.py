"""Hugging Face's `Trainer`, reading Tensorwell datasets and loaders."""

# ruff: noqa: E402

import json
from collections.abc import Iterator
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from tensorwell._util.extras import require

# Before torch is imported, whose own error would name an extra that is not enough.
_transformers = require("transformers", "transformers", "tensorwell.transformers")
require("accelerate", "transformers", "tensorwell.transformers")

from tensorwell._dataset import Dataset
from tensorwell._frameworks.torch import accelerated
from tensorwell._frameworks.torch.model_inputs import PACKING, ModelInputs
from tensorwell._loader import Loader
from tensorwell._loader.policy import REPEATED_ROW
from tensorwell._order import ByLength
from tensorwell._order.plans import Cursor
from tensorwell.errors import SchemaError, StateError
from tensorwell.torch import Loader as TorchLoader

__all__ = ["Trainer"]


class _Feed:
    """What Hugging Face takes for a dataloader. Its epoch 0 is the loader's `first_epoch`."""

    def __init__(self, loader: Loader, inputs: ModelInputs, gradient_state: Any) -> None:
        self.loader, self._inputs, self._gradient_state = loader, inputs, gradient_state
        self.dataset, self.first_epoch, self.global_step = loader.dataset, loader.epoch, 0
        self.batch_size = loader._job.plan.batch_rows
        self.is_resumed = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        if getattr(self.loader, "_gradient_state", None) is None:
            batches = accelerated.watched(self.loader, batches, self._gradient_state)
        return map(self._inputs, batches)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(self.first_epoch + epoch)

    @property
    def epoch(self) -> int:
        return self.loader.epoch - self.first_epoch

    def steps(self, epoch: int) -> int:
        return self.loader._job.plan.steps(Cursor(self.first_epoch + epoch))

    def steps_left(self) -> int:
        return self.loader._job.plan.steps(self.loader._next_start())


class _RowLoss(NamedTuple):
    """Evaluation would repeat a batch's loss `eval_batch_size` times, whatever its size."""

    loss: Any
    rows: int

    def repeat(self, _: int) -> Any:
        return self.loss.repeat(self.rows)


def _is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates and not model.config.is_encoder_decoder)


class Trainer(_transformers.Trainer):  # type: ignore[misc, name-defined]
    """`transformers.Trainer`, whose datasets may also be Tensorwell datasets or loaders.

    A dataset is read as the training arguments say: their batch size, seed, sampling strategy and
    `dataloader_drop_last`. A loader keeps its own settings. Checkpoints hold its state, so that
    `resume_from_checkpoint` goes on at once with the next row, on any number of processes.

    Batches reach the model whole, unless there is a `data_collator`. After `pack`, `positions`
    become `position_ids`, and `labels` are ignored at each document's start and in the padding.
    """

    _feed: _Feed | None = None
    _checkpoint: str | None = None
    _has_loaded_rng = False

    def get_train_dataloader(self) -> Any:
        """The batches of `train_dataset`."""
        self._feed = None
        if not isinstance(self.train_dataset, Dataset | Loader):
            return super().get_train_dataloader()
        self._feed = self._feed_of(self.train_dataset, self._train_batch_size, is_training=True)
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            self._resume(self._feed, Path(self._checkpoint))
        return self._feed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The batches of this dataset, of the one that it names, or of `eval_dataset`."""
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if not isinstance(given, Dataset | Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(given)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The batches that `predict` reads."""
        if not isinstance(test_dataset, Dataset | Loader):
            return super().get_test_dataloader(test_dataset)
        if self.is_in_train and self._feed is not None and test_dataset is self._feed.loader:
            raise SchemaError("One loader cannot both train and evaluate; make a second one.")
        feed = self._feed_of(test_dataset, self.args.eval_batch_size, is_training=False)
        feed.loader._warned.add(REPEATED_ROW)  # Gathering leaves that row out.
        feed.loader._move(Cursor(0))
        return feed

    def _feed_of(self, given: Dataset | Loader, rows: int, *, is_training: bool) -> _Feed:
        wanted = None
        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            wanted = self._signature_columns
        loader = (
            given if isinstance(given, Loader) else self._loader(given, rows, wanted, is_training)
        )
        batching, collator = loader._batching, self.data_collator
        if batching.batch_size is None:
            raise SchemaError(
                "Trainer needs batches, not single rows; give the loader a batch_size."
            )
        mask = (
            batching.mask
            if batching.last == "pad" and batching.mask not in (wanted or ())
            else None
        )
        if mask is not None and is_training:
            raise SchemaError(
                f'The model does not take {mask!r}, so it would train on the rows that last="pad" '
                'adds; use last="keep" or "drop".'
            )
        inputs = ModelInputs(
            loader._job.schema,
            wanted,
            mask,
            None if collator is _transformers.default_data_collator else collator,
            only_pads=type(collator) is _transformers.DataCollatorWithPadding,
            is_causal=_is_causal(self.model),
        )
        len(loader)  # One that was made before the job joins it here.
        accelerated.attach(loader, self.accelerator)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        return _Feed(loader, inputs, self.accelerator.gradient_state)

    def _loader(self, dataset: Dataset, rows: int, wanted: Any, is_training: bool) -> Loader:
        args, fields = self.args, dataset._node.schema
        strategy = args.train_sampling_strategy if is_training else "sequential"
        size: int | ByLength = rows
        if strategy not in ("random", "sequential"):
            main = getattr(self.model, "main_input_name", "input_ids")
            size = ByLength(
                args.length_column_name if args.length_column_name in fields else main, rows=rows
            )
        if wanted is not None and (
            used := [name for name in fields if name in (*wanted, *PACKING)]
        ):
            dataset = dataset.keep(used)
        return TorchLoader(
            dataset,
            size,
            shuffle=strategy != "sequential",
            seed=args.seed if args.data_seed is None else args.data_seed,
            last="drop" if args.dataloader_drop_last else "keep",
            workers=args.dataloader_num_workers or None,
        )

    def _state_file(self, feed: _Feed, folder: Path) -> Path:
        rank = f"_{feed.loader.rank}" if feed.loader._batching.local else ""
        return folder / f"tensorwell_loader{rank}.json"

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        feed, step = self._feed, self.state.global_step
        if feed is not None and (self.args.should_save or feed.loader._batching.local):
            # Before the rest, so that a checkpoint which looks complete has it.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {
                "step": step,
                "first_epoch": feed.first_epoch,
                "loader": feed.loader.state_dict(),
            }
            self._state_file(feed, folder).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _resume(self, feed: _Feed, folder: Path) -> None:
        file = self._state_file(feed, folder)
        for path in file, folder / "trainer_state.json":
            if not path.is_file():
                raise StateError(
                    f"The checkpoint {str(folder)!r} has no {path.name}, so the place in the data "
                    "is unknown; resume from a complete one, or set ignore_data_skip=True."
                )
        saved = json.loads(file.read_text())
        feed.loader.load_state_dict(saved["loader"])
        feed.first_epoch, feed.global_step, feed.is_resumed = (
            saved["first_epoch"],
            saved["step"],
            True,
        )

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        self._checkpoint, self._has_loaded_rng = options.get("resume_from_checkpoint"), False
        try:
            return super()._inner_training_loop(*args, **options)
        finally:
            self._checkpoint = None

    def _updates(self, steps: int) -> int:
        return ceil(steps / int(self.args.gradient_accumulation_steps))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Counts on from the loader's place, as earlier steps may have had another size."""
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        feed = self._feed
        if feed is None or (self._checkpoint is not None and not feed.is_resumed) or not len(feed):
            return epochs, *others, max_steps
        left, each = self._updates(feed.steps_left()), self._updates(len(feed))
        if args.max_steps > 0:
            rest = max_steps - feed.global_step
            # In buckets, a later epoch may have fewer steps.
            later = ceil(max(rest - left, 0) / each) * (2 if feed.loader._batching.bucketing else 1)
            return feed.epoch + (rest > 0) + later, *others, max_steps
        coming = sum(
            ceil(min(args.num_train_epochs - epoch, 1) * self._updates(feed.steps(epoch)))
            for epoch in range(feed.epoch, epochs)
        )
        return epochs, *others, feed.global_step + max(coming - (each - left), 0)

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        epochs, steps = super()._init_training_state(*args, **options)
        feed = self._feed
        return (feed.epoch, 0) if feed is not None and feed.is_resumed else (epochs, steps)

    def _run_epoch(self, **options: Any) -> None:
        if (feed := self._feed) is not None:
            feed.set_epoch(options["epoch"])
            left, done = feed.steps_left(), 0
            if feed.is_resumed and options["epoch"] == options["epochs_trained"]:
                done = (
                    self._updates(max(len(feed) - left, 0)) * self.args.gradient_accumulation_steps
                )
            options["steps_in_epoch"], options["steps_trained_in_current_epoch"] = done + left, done
            options["num_update_steps_per_epoch"] = self._updates(done + left)
            if not left and len(feed):  # Larger batches may leave no whole one of this epoch.
                return
        super()._run_epoch(**options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader is at its place already."""
        if self._feed is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._load_rng_state(self._checkpoint)  # Before a collator draws for the first batch.
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._feed is None or not self._has_loaded_rng:
            super()._load_rng_state(checkpoint)
        self._has_loaded_rng = True

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """As Hugging Face's, but each batch's loss counts for the rows that it has."""
        if not isinstance(dataloader, _Feed):
            return super().evaluation_loop(dataloader, *args, **options)
        predict = self.prediction_step

        def weighted(*args: Any, **options: Any) -> tuple[Any, ...]:
            loss, *others = predict(*args, **options)
            step = accelerated.active_step(self.accelerator)
            return loss if loss is None or step is None else _RowLoss(loss, step.rows), *others

        # On the instance, as a subclass's own method may expect a tensor from its parent's.
        self.prediction_step: Any = weighted
        # Each rank's loss must be the mean of its own rows.
        averages, self.args.average_tokens_across_devices = (
            self.args.average_tokens_across_devices,
            False,
        )
        try:
            return super().evaluation_loop(dataloader, *args, **options)
        finally:
            del self.prediction_step
            self.args.average_tokens_across_devices = averages
