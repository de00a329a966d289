"""The training loop on Lightning: callbacks that seed each step, save, validate and stop."""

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
from pytorch_lightning.loggers.logger import DummyLogger
from torch import Tensor

from seglab.checkpoint.format import weights_of
from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Batch
from seglab.training.lightning import new_trainer
from seglab.training.run import Run
from seglab.training.settings import in_steps
from seglab.training.signals import StopRequest
from seglab.training.state import restore_trainer, trainer_state

log = logging.getLogger(__name__)

MOST_OVERFLOWS_IN_A_ROW = 20


def fit(run: Run) -> None:
    """Train with Lightning's Trainer, which sees all the run's remaining steps as one epoch."""
    if not run.task.automatic_optimization:
        raise ConfigError("task: seglab steps the optimiser, so automatic_optimization stays on.")
    experiment, recorder, callbacks = run.experiment, run.recorder, run.experiment.callbacks
    control = StepControl(run)
    with new_trainer(
        experiment,
        run.ranks.environment,
        # A resumed run with only its final validation left must still enter the loop.
        max_steps=max(run.last_step, run.first_step + 1),
        check_val_every_n_epoch=None,
        val_check_interval=sys.maxsize,  # StepControl starts each validation.
        callbacks=[StepSeeding(run), *callbacks, control],
        logger=[recorder.curves, *experiment.logging.loggers] if recorder else DummyLogger(),
        log_every_n_steps=experiment.logging.every,
        default_root_dir=recorder.folder.path if recorder else None,
        enable_progress_bar=any(isinstance(each, pl.callbacks.ProgressBar) for each in callbacks),
        **experiment.trainer_arguments | {"overfit_batches": 0},  # The stream repeats instead.
    ) as trainer:
        # Lightning has no public way to set the first step, except by loading its own checkpoint.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = run.first_step
        loop._batches_that_stepped = run.first_step
        trainer.fit(run.task, control.training, control.validation)


class StepSeeding(pl.Callback):
    """Seeds all random generators from the batch number, so resuming needs no saved RNG state.

    It also restores a resumed run's optimiser state, and must be the first callback.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.experiment.settings

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        if self._run.last and self._run.last.resume:
            restore_trainer(trainer, self._run.last.resume)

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


class Batches:
    """Wraps a loader, and defers a DataError (in `fault`) so a checkpoint can be saved first."""

    def __init__(
        self, loader: Iterable[Batch], length: int, stop: StopRequest | None = None
    ) -> None:
        self.loader, self._length, self._stop = loader, length, stop
        self._ready: list[Batch] = []
        self.fault: DataError | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._iterator = iter(self.loader)
        while not (self._stop and self._stop.requested) and (self._ready or self.look_ahead()):
            yield self._ready.pop()

    def look_ahead(self) -> bool:
        """Fetch the next batch in advance, and return whether there is one."""
        try:
            self._ready.extend(itertools.islice(self._iterator, 1))
        except DataError as error:
            self.fault = error
        return bool(self._ready)


class StepControl(pl.callbacks.Checkpoint):
    """Decides after each training step whether to log, save a checkpoint, validate or stop.

    It must be the last callback. It runs on every rank, but only rank zero writes files. last.ckpt
    is saved just before each validation, so a run that resumes from it repeats that validation.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._ranks, self._recorder = run, run.ranks, run.recorder
        experiment, data = run.experiment, run.experiment.data
        self._accumulate = experiment.settings.accumulate
        max_steps = run.time_budget.most_steps if run.time_budget else run.task.parts.steps
        start, end = run.first_step * self._accumulate, max_steps * self._accumulate
        self._stream = experiment.training_batches(start, end, run.ranks.shard)
        if repeated := experiment.trainer_arguments.get("overfit_batches"):
            self._stream = self._stream.repeating(in_steps(repeated, data.batches_per_epoch) or 1)
        self.training, self.validation = Batches(self._stream, max(end - start, 1)), None
        if data.validates:
            loader = experiment.validation_batches()
            self.validation = Batches(loader, len(loader), run.stop)
        self._unread_losses: list[Tensor] = []
        """Each recent batch's loss. They stay on the device, as reading one waits for the GPU."""
        self._in_float16 = experiment.hardware.compute_dtype == torch.float16
        self._overflows_in_a_row = 0

    def on_train_start(self, *_: Any) -> None:
        # Replace Lightning's signal handler, which runs a collective operation and saves nothing.
        self._run.stop.listen()
        self._back_up_buffers()

    def on_train_epoch_start(self, trainer: pl.Trainer, _: Any) -> None:
        if self._validates(self._run.first_step) and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
        trainer.should_stop |= self._run.first_step == self._run.last_step

    def on_train_batch_end(
        self, trainer: pl.Trainer, task: Any, outputs: Any, _: Any, batch_idx: int
    ) -> None:
        loss = outputs["loss"] if outputs else torch.zeros((), device=task.device)
        self._unread_losses.append(loss.detach().reshape(()))
        run, step, recorder = self._run, trainer.global_step, self._recorder
        stepped = (batch_idx + 1) % self._accumulate == 0
        if stepped and run.time_budget and run.time_budget.end_step(step, self._ranks):
            self._set_total_steps(trainer, run.time_budget.steps)
        if step < run.last_step:
            self.training.look_ahead()
        ending = trainer.should_stop and step >= (trainer.min_steps or 0)
        validating = (stepped and self._validates(step)) or ending
        trainer.val_check_batch = 1 if validating else sys.maxsize
        if stepped and recorder:
            recorder.record_step(step, self._stream.seconds_waiting)
        due = stepped and recorder is not None and recorder.checkpoint_due()
        flags = stepped and run.stop.requested, due, self.training.fault is not None
        stopping, due, faulty = map(bool, self._ranks.mean(*flags))  # True if true on any rank.
        saving = stopping or due or validating or faulty
        if saving or (stepped and step % run.experiment.logging.every == 0):
            self._record_losses(step)
        if saving and step and recorder:
            recorder.save_last(weights_of(task.scored_model), trainer_state(trainer))
        if stopping or faulty:
            self._stop(self.training)

    def on_train_epoch_end(self, *_: Any) -> None:
        if self.training.fault:  # The very first batch failed.
            raise self.training.fault

    def on_validation_start(self, _: Any, task: Any) -> None:
        # Batch norm statistics differ between ranks. Use rank zero's, as the checkpoint does.
        self._ranks.copy_from_rank_zero(task.scored_model.state_dict().values())
        self._benchmark = torch.backends.cudnn.benchmark
        if self._run.experiment.data.pipelines.eval.output_size is None:
            torch.backends.cudnn.benchmark = False  # It would run again for every image size.

    def on_validation_batch_end(
        self, _: Any, __: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._recorder and self.validation is not None:
            self._recorder.show_validation_progress(batch_idx + 1, len(self.validation))

    def on_validation_epoch_end(self, *_: Any) -> None:
        assert self.validation is not None
        if any(self._ranks.mean(self._run.stop.requested, self.validation.fault is not None)):
            self._stop(self.validation)

    def on_validation_end(self, trainer: pl.Trainer, task: Any) -> None:
        torch.backends.cudnn.benchmark = self._benchmark
        if self._recorder is None or task.scores is None or trainer.sanity_checking:
            return
        limit, scores = trainer.limit_val_batches, task.scores
        if self._run.pauses(trainer.global_step):
            self._recorder.record_pause(scores)
            return
        # An integer limit counts batches. The batches beyond a limit are not skipped files.
        if isinstance(limit, int) or limit != 1.0:
            scores = scores.with_protocol(limit_val_batches=limit, skipped_files=None)
        self._recorder.record_scores(scores, weights_of(task.scored_model))

    def _set_total_steps(self, trainer: pl.Trainer, steps: int) -> None:
        self._run.task.parts = replace(self._run.task.parts, steps=steps)
        trainer.fit_loop.epoch_loop.max_steps = steps
        log.info("To end on time, the run now has steps=%d. Use that to repeat it.", steps)
        if self._recorder:
            self._recorder.record_total_steps()

    def _validates(self, step: int) -> bool:
        """Whether to validate now. For a sweep's pause, this also thins out the val images."""
        experiment, pause = self._run.experiment, self._run.experiment.context.pause
        if pause and self.validation and self._run.pauses(step):
            self.validation.loader = experiment.validation_batches(pause.images)
        return self._run.validates(step)

    def _record_losses(self, step: int) -> None:
        """Record the unread losses up to `step`, averaged over the ranks, which must all call it.

        In float16, the gradient scaler skips a step that overflows. Its forward pass has already
        written infinities into the batch norm statistics, so those are restored from a backup.
        """
        sums = []
        while len(batches := self._unread_losses[: self._accumulate]) == self._accumulate:
            sums.append(sum(torch.stack(batches).tolist()))
            del self._unread_losses[: self._accumulate]
        for number, loss in enumerate(self._ranks.mean(*sums), start=step - len(sums) + 1):
            overflowed = self._in_float16 and not math.isfinite(loss)
            self._overflows_in_a_row = self._overflows_in_a_row + 1 if overflowed else 0
            for name, backup in self._backups.items() if overflowed else ():
                buffer = self._run.task.get_buffer(name)
                buffer.copy_(buffer.where(buffer.isfinite(), backup))
            if skipped := 0 < self._overflows_in_a_row <= MOST_OVERFLOWS_IN_A_ROW:
                log.info("Step %d overflowed in float16, and was skipped.", number)
            if self._recorder:
                self._recorder.record_loss(number, None if skipped else loss)
        self._back_up_buffers()

    def _back_up_buffers(self) -> None:
        if self._in_float16:
            self._backups = {name: x.clone() for name, x in self._run.task.named_buffers()}

    def _stop(self, batches: Batches) -> None:
        """Raise, on every rank, the first rank's data fault, or else rank zero's interruption."""
        # Gathering also keeps the other ranks alive until rank zero has saved.
        faults = self._ranks.gather(batches.fault)
        interruption = self._ranks.share(self._recorder.interruption() if self._recorder else None)
        raise next(filter(None, [*faults, interruption]))
