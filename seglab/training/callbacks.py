"""seglab's Lightning callbacks, which seed each step, save checkpoints and start validation."""

from __future__ import annotations

import itertools
import logging
import math
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from seglab.checkpoint.format import weights_of
from seglab.core.errors import DataError, Interrupted
from seglab.core.sample import Batch
from seglab.training.run import Run
from seglab.training.settings import in_steps
from seglab.training.state import restore_trainer, trainer_state
from seglab.training.time_budget import TimeBudget

log = logging.getLogger(__name__)

MOST_OVERFLOWS_IN_A_ROW = 20


class StepLosses:
    """Buffers recent loss tensors on their device, as reading each would synchronise the GPU.

    In float16 training, it also repairs the model after an overflow. The gradient scaler skips such
    a step, but the forward pass has already written infinities into the batch norm statistics.
    """

    def __init__(self, run: Run) -> None:
        self._ranks, self._task = run.ranks, run.task
        self._in_float16 = run.experiment.hardware.compute_dtype == torch.float16
        self._batches: list[Tensor] = []
        self._steps: dict[int, list[Tensor]] = {}
        self._overflows_in_a_row = 0
        self._saved_buffers: dict[str, Tensor] = {}

    def add(self, loss: Tensor) -> None:
        """Add one batch's contribution to the loss of the current optimiser step."""
        self._batches.append(loss.detach().reshape(()))

    def end_step(self, step: int) -> None:
        """Assign the losses added since the last call to this optimiser step."""
        self._steps[step], self._batches = self._batches, []

    def read(self) -> Iterator[tuple[int, float | None]]:
        """Yield each finished step and its mean loss over all ranks, or None if it overflowed.

        This is a collective operation, so every rank must call it at the same steps.
        """
        steps, self._steps = self._steps, {}
        sums = (sum(torch.stack(parts).tolist()) if parts else 0.0 for parts in steps.values())
        for step, loss in zip(steps, self._ranks.mean(*sums), strict=True):
            overflowed = self._in_float16 and not math.isfinite(loss)
            self._overflows_in_a_row = self._overflows_in_a_row + 1 if overflowed else 0
            if overflowed:
                for name, saved in self._saved_buffers.items():
                    buffer = self._task.get_buffer(name)
                    buffer.copy_(buffer.where(buffer.isfinite(), saved))
            yield step, None if 0 < self._overflows_in_a_row <= MOST_OVERFLOWS_IN_A_ROW else loss
        self.save_buffers()

    def save_buffers(self) -> None:
        """In float16, back up the model's buffers (batch norm statistics) in case of overflow."""
        if self._in_float16:
            self._saved_buffers = {name: x.clone() for name, x in self._task.named_buffers()}


class StepSeeding(pl.Callback):
    """Seeds all random generators from the batch number, so resuming needs no saved RNG state.

    It also restores a resumed run's optimiser state, and must be the first callback.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.experiment.settings

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        if self._run.last is not None:
            restore_trainer(trainer, self._run.last)

    def on_train_batch_start(self, trainer: pl.Trainer, task: Any, _: Any, batch_idx: int) -> None:
        number = self._run.first_step * self._settings.accumulate + batch_idx
        key = np.random.SeedSequence([self._settings.seed, number, trainer.global_rank])
        seed = int(key.generate_state(1)[0])
        # torch.manual_seed would also seed every other kind of device, at a millisecond a step.
        torch.default_generator.manual_seed(seed)
        if task.device.type != "cpu":
            getattr(torch, task.device.type).manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    def on_train_batch_end(self, trainer: pl.Trainer, _: Any, outputs: Any, *__: Any) -> None:
        if outputs:  # Lightning has divided the loss by `accumulate`.
            trainer.callback_metrics["train/loss"] = outputs["loss"] * self._settings.accumulate


class NoBenchmarkInValidation(pl.Callback):
    """Turns off `cudnn.benchmark` in validation, where it would rerun for every image size."""

    def on_validation_start(self, *_: Any) -> None:
        self._benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False

    def on_validation_end(self, *_: Any) -> None:
        torch.backends.cudnn.benchmark = self._benchmark


class Batches:
    """Wraps a loader, and defers a DataError (in `fault`) so a checkpoint can be saved first."""

    def __init__(self, batches: Iterable[Batch], length: int, run: Run | None = None) -> None:
        """Wrap `batches`. If `run` is given, a stop signal such as Ctrl-C also ends iteration."""
        self.loader, self._length, self._run = batches, length, run
        self._ready: list[Batch] = []
        self.fault: DataError | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._iterator = iter(self.loader)
        while not (self._run and self._run.stop.requested) and (self._ready or self.look_ahead()):
            yield self._ready.pop()

    def look_ahead(self) -> bool:
        """Fetch the next batch in advance, and return whether there is one."""
        try:
            self._ready.extend(itertools.islice(self._iterator, 1))
        except DataError as error:
            self.fault = error
        return bool(self._ready)


class CheckpointCallback(pl.callbacks.Checkpoint):
    """Decides after each training step whether to log, save a checkpoint, validate or stop.

    It must be the last callback. It runs on every rank, but only rank zero writes files. last.ckpt
    is saved just before each validation, so a run that resumes from it repeats that validation
    first.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._ranks, self._recorder = run, run.ranks, run.recorder
        experiment, data = run.experiment, run.experiment.data
        self._accumulate = experiment.settings.accumulate
        max_steps = run.time_budget.most_steps if run.time_budget else run.task.parts.steps
        start, end = (step * self._accumulate for step in (run.first_step, max_steps))
        self._stream = experiment.training_batches(start, end, run.ranks.shard)
        if repeated := experiment.trainer_arguments.get("overfit_batches"):
            count = max(in_steps(repeated, data.batches_per_epoch), 1)
            self._stream = self._stream.repeating(count)
        self.training_batches = Batches(self._stream, max(end - start, 1))
        self.validation_batches = None
        if data.validates:
            loader = experiment.validation_batches()
            self.validation_batches = Batches(loader, len(loader), run)
        self._losses = StepLosses(run)

    def on_train_start(self, *_: Any) -> None:
        # Replace Lightning's signal handler, which runs a collective operation and saves nothing.
        self._run.stop.listen()
        self._losses.save_buffers()

    def on_train_epoch_start(self, trainer: pl.Trainer, _: Any) -> None:
        step, steps = self._run.first_step, self._run.last_step
        if self._run.validates(step) and trainer.enable_validation:
            self._thin_validation(step)
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
        trainer.should_stop |= step == steps

    def on_train_batch_end(
        self, trainer: pl.Trainer, _: Any, outputs: Any, __: Any, batch_idx: int
    ) -> None:
        if outputs:
            self._losses.add(outputs["loss"])
        step, recorder = trainer.global_step, self._recorder
        stepped = (batch_idx + 1) % self._accumulate == 0
        if stepped and self._run.time_budget:
            self._adjust_total_steps(trainer, self._run.time_budget)
        if step < self._run.last_step:
            self.training_batches.look_ahead()
        ending = trainer.should_stop and step >= (trainer.min_steps or 0)
        validating = ending or (stepped and self._run.validates(step))
        self._thin_validation(step)
        trainer.val_check_batch = 1 if validating else sys.maxsize
        if stepped:
            self._losses.end_step(step)
            if recorder is not None:
                recorder.record_step(step, self._stream.seconds_waiting)
        due = stepped and recorder is not None and recorder.checkpoint_due()
        flags = self._run.stop.requested, due, self.training_batches.fault is not None
        stopping, due, faulty = map(bool, self._ranks.mean(*flags))  # True if true on any rank.
        saving = (stepped and stopping) or due or validating or faulty
        if saving or (stepped and step % self._run.experiment.logging.every == 0):
            for number, loss in self._losses.read():
                if recorder is not None:
                    recorder.record_loss(number, loss)
        if saving and step and recorder is not None:
            recorder.save_last(weights_of(self._run.task.scored_model), trainer_state(trainer))
        if faulty:
            self._raise_fault(self.training_batches)
        if stepped:
            self._interrupt_if(stopping)

    def on_train_epoch_end(self, *_: Any) -> None:
        if self.training_batches.fault is not None:  # The very first batch failed.
            raise self.training_batches.fault

    def on_validation_start(self, *_: Any) -> None:
        # Batch norm statistics differ between ranks. Use rank zero's, as the checkpoint does.
        self._ranks.copy_from_rank_zero(self._run.task.scored_model.state_dict().values())

    def on_validation_batch_end(
        self, _: Any, __: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._recorder is not None and self.validation_batches is not None:
            self._recorder.show_validation_progress(batch_idx + 1, len(self.validation_batches))

    def on_validation_epoch_end(self, *_: Any) -> None:
        assert self.validation_batches is not None
        has_fault = self.validation_batches.fault is not None
        stopping, faulty = self._ranks.mean(self._run.stop.requested, has_fault)
        if faulty:
            self._raise_fault(self.validation_batches)
        self._interrupt_if(stopping)

    def on_validation_end(self, trainer: pl.Trainer, _: Any) -> None:
        task = self._run.task
        if self._recorder is None or task.scores is None or trainer.sanity_checking:
            return
        if self._run.pauses(trainer.global_step):
            self._recorder.record_pause(task.scores)
            return
        limit, scores = trainer.limit_val_batches, task.scores
        # An integer limit counts batches. The batches beyond a limit are not skipped files.
        if isinstance(limit, int) or limit != 1.0:
            scores = scores.with_protocol(limit_val_batches=limit, skipped_files=None)
        self._recorder.record_scores(scores, weights_of(task.scored_model))

    def _thin_validation(self, step: int) -> None:
        """At a sweep's pause, score only as many images as the sweep has time for."""
        experiment = self._run.experiment
        if (
            (pause := experiment.context.pause)
            and self._run.pauses(step)
            and self.validation_batches
        ):
            self.validation_batches.loader = experiment.validation_batches(pause.images)

    def _adjust_total_steps(self, trainer: pl.Trainer, time_budget: TimeBudget) -> None:
        if time_budget.revise(trainer.global_step, *self._ranks.mean(*time_budget.tick())):
            task, steps = self._run.task, time_budget.steps
            task.parts = replace(task.parts, steps=steps)
            trainer.fit_loop.epoch_loop.max_steps = steps
            log.info("To end on time, the run now has steps=%d. Use that to repeat it.", steps)
            if self._recorder is not None:
                self._recorder.record_total_steps()

    def _raise_fault(self, batches: Batches) -> None:
        # Gathering also keeps the other ranks alive until rank zero has saved.
        raise next(filter(None, self._ranks.gather(batches.fault)))

    def _interrupt_if(self, stopping: float) -> None:
        if stopping:
            raise self._ranks.share(
                self._recorder.interruption() if self._recorder else Interrupted()
            )
