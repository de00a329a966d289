"""Recording a run's progress: learning curves, checkpoints, figures and the final result."""

from __future__ import annotations

import logging
import math
import statistics
import time
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from seglab.checkpoint.format import Checkpoint, load_checkpoint, save_checkpoint
from seglab.checkpoint.run_folder import LABEL_ISSUES_SHOWN, RunFolder
from seglab.core.console import ProgressBar
from seglab.core.errors import DataError, Interrupted, SeglabError
from seglab.core.files import atomic_write
from seglab.core.formatting import counted, for_shell
from seglab.data.sampling import Shard
from seglab.drawing import shrink
from seglab.io.cache import is_disk_full
from seglab.metrics.scores import FEWEST_IMAGES, Result, Scores, percent
from seglab.tasks.base import Task
from seglab.training.experiment import Experiment
from seglab.training.loggers import CurveLogger
from seglab.training.resuming import note_faulty_files
from seglab.training.signals import StopRequest

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 300
THUMBNAIL_SIDE = 256
SUGGESTED_FOLDS = 3


class Recorder(AbstractContextManager):
    """Writes a run's curves, checkpoints and figures, as a context around the training loop."""

    def __init__(
        self,
        experiment: Experiment,
        task: Task,
        folder: RunFolder,
        last: Checkpoint | None,
        stop: StopRequest,
    ) -> None:
        self.experiment, self.task, self.folder, self._stop = experiment, task, folder, stop
        self.step, self.steps = last.step if last else 0, task.parts.steps
        self._data, options = experiment.data, experiment.logging
        self._losses: list[float] = list(last.resume["losses"]) if last and last.resume else []
        best = load_checkpoint(folder.best).scores if last and folder.best.exists() else None
        self._best: float | None = best["value"] if best else None
        self._latest: Scores | None = None
        self._paused: dict[str, Any] = {}
        self._saved_at = time.monotonic()
        self._seconds = self._seconds_waiting = self._loader_wait = self._timed_steps = 0.0
        self._step_began: float | None = None
        self._loss_shown = self._failure = ""
        self.curves = CurveLogger(
            folder.path, options.tensorboard, task.monitor, self.step, self._curves_failed
        )
        for logger in options.loggers:
            logger.log_hyperparams(experiment.config)
        minutes = experiment.settings.minutes or 0
        left = 0 if last else experiment.context.began + 60 * minutes - time.time()
        self._bar = ProgressBar("Training", self.steps, self.step, options.progress_bar, left)
        if minutes:
            self.record_total_steps()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._bar.close()
        for logger in (self.curves, *self.experiment.logging.loggers):
            logger.finalize("failed" if error else "success")
        if error is None and self._seconds:
            log.info("%s", self._data.waiting_report(self._seconds_waiting, self._seconds))
        if self._data.skipped:
            log.warning("Unreadable files skipped: %d.", self._data.skipped)
        if isinstance(error, DataError) and self.folder.last.exists():
            note_faulty_files(self.folder, self._data)
            advice = f"The run is saved. After the fix, continue:{self._resume_command()}"
            raise DataError(f"{error}\n{advice}", error.faults) from None

    def record_total_steps(self) -> None:
        """Save the planned number of steps to config.yaml, in a run limited by `minutes`."""
        self.steps = self.experiment.config["steps"] = self.task.parts.steps
        self.folder.write_config(self.experiment.config)
        self._bar.set_total(self.steps)

    def record_step(self, step: int, loader_wait: float | None) -> None:
        """Update the progress bar and the timing statistics at the end of a training step.

        `loader_wait` is the total seconds spent waiting for batches so far. If it is None, the step
        is not timed. Nor is the first step, as it includes start-up.
        """
        now = time.monotonic()
        if self._step_began is not None and loader_wait is not None:
            self._seconds += now - self._step_began
            self._timed_steps += 1
            self._seconds_waiting += loader_wait - self._loader_wait
        self.step, self._step_began, self._loader_wait = step, now, loader_wait or 0.0
        self._bar.update(step, self._loss_shown)

    def record_loss(self, step: int, loss: float | None) -> None:
        """Record the loss of a recent step, or None if that step overflowed and was skipped."""
        optimizer = self.experiment.optimizer
        if loss is not None and not math.isfinite(loss):
            raise SeglabError(
                f"The loss became {loss} at step {step}. Lower optimizer.lr (now {optimizer.lr}), "
                "or set optimizer.clip_norm=1, and inspect the inputs with `seglab preview`."
            )
        if loss is not None:
            self._losses.append(loss)
        if self._losses and (step % self.experiment.logging.every == 0 or step == self.steps):
            point = {
                "train/loss": statistics.fmean(self._losses),
                "train/lr": optimizer.lr * optimizer.lr_factor(step - 1, self.steps),
                "train/data_wait": self._seconds_waiting / (self._seconds or 1),
            }
            self._add_point(point)
            self._loss_shown, self._losses = f"loss {point['train/loss']:.3f}", []

    def show_validation_progress(self, done: int, batches: int) -> None:
        self._bar.update(self.step, f"validating {done}/{batches}")

    def checkpoint_due(self) -> bool:
        if every := self.experiment.settings.checkpoint_every:
            return self.step % every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    def save_last(self, weights: dict[str, Tensor], resume: dict[str, Any]) -> None:
        """Save last.ckpt, with the `weights` to evaluate and the state needed to resume."""
        resume = {**resume, "losses": self._losses, "steps": self.steps}
        self._save(self.folder.last, weights, resume=resume)
        self._saved_at = self._step_began = time.monotonic()

    def record_scores(self, scores: Scores, weights: dict[str, Tensor]) -> None:
        """Log this step's validation metrics, and save best.ckpt if they are the best so far."""
        if trained_on := int(self._data.splits.record.shared().sum()):
            scores = scores.with_protocol(trained_on=trained_on)
        pick = max if self.task.mode == "max" else min
        self._best = scores.value if self._best is None else pick(self._best, scores.value)
        if is_best := scores.value == self._best:
            self._save(self.folder.best, weights, scores=asdict(scores))
            if self.folder.select == "best":
                self._draw_predictions()
        self._add_point(scores.logged())
        note = "" if is_best else f" (best {percent(self._best)}%)"
        score = f"{scores.title} {percent(scores.value)}%"
        log.info(f"Step {self.step}/{self.steps}: val {score}{note}")
        self._latest, self._step_began = scores, None

    def record_pause(self, scores: Scores) -> None:
        """Keep the scores of a sweep's pause apart, so that the run's files do not depend on it."""
        log.info(f"Paused at step {self.step}: val {scores.title} {percent(scores.value)}%")
        self._paused = scores.to_dict() | {
            "validation_seconds": time.monotonic() - self._saved_at,
            "val_images": len(self._data.source("val")),
        }

    def paused_result(self) -> Result:
        """Return the scores at a sweep's pause, and the measurements that the sweep plans with."""
        measured = {
            "step_seconds": self._seconds / max(self._timed_steps, 1),
            "epoch_steps": self._data.first_pass_batches / self.experiment.settings.accumulate,
            "validate_every": self.experiment.settings.validate_every,
        }
        position = {"paused": True, "step": self.step, "steps": self.steps}
        return Result(self.folder.path, self._paused | measured | position)

    def write_result(self) -> None:
        """Write metrics.json, which marks the run as finished."""
        metrics, splits = {"step": self.step, "samples": 0}, self._data.splits
        if (scores := self._latest) is not None:
            if self.folder.select == "best":
                best = load_checkpoint(self.folder.best)
                metrics["step"], scores = best.step, Scores(**best.scores or {})
            else:
                self._draw_predictions()
            early = {"stopped_at_step": self.step} if self.step < self.steps else {}
            metrics |= scores.with_protocol(select=self.folder.select, **early).to_dict()
            if splits.options.folds:
                self._write_label_issues()
            elif splits.divides and scores.samples < FEWEST_IMAGES:
                self._suggest_folds(scores.samples)
        if self._data.dataset.skip_unreadable and (unread := splits.record.train["faulty"].sum()):
            metrics["skipped_training_files"] = int(unread)
        self.folder.write_json(self.folder.metrics, metrics)

    def interruption(self) -> SeglabError:
        """Return the error to raise after a stop request. Its message says how to resume."""
        stopped = f"Stopped and saved at step {self.step} of {self.steps}"
        kind = SeglabError if self._failure else Interrupted
        return kind(f"{self._failure}{stopped}. To continue:{self._resume_command()}")

    def _resume_command(self) -> str:
        command, name = self.experiment.context.words, f"name={self.folder.name}"
        words = [word for word in command if not word.startswith("name=")]
        if not words:
            return f" add {name}."
        named = self.experiment.settings.name is not None and len(words) < len(command)
        return f"\n  {for_shell(*(command if named else [*words, name]))}"

    def _suggest_folds(self, held_out: int) -> None:
        """Log the commands that make better use of a small dataset than one val split does."""
        context = self.experiment.context
        if context.sweep or self._data.splits.options is not self._data.splits.dataset:
            return
        count = min(SUGGESTED_FOLDS, held_out + len(self._data.source("train")))
        words = [w for w in context.words if not w.startswith(("name=", "dataset.val_fraction="))]
        folds = f"dataset.folds={count}", f"dataset.fold={','.join(map(str, range(count)))}"
        log.warning(
            "With %s held out, the score means little. To score every image, cross-validate:\n  %s"
            "\nFor the final model, train on all the images:\n  %s",
            counted(held_out, "image"),
            for_shell(*words, f"name={self.folder.name}_folds", *folds, "-m"),
            for_shell(*words, f"name={self.folder.name}_all", "dataset.val_fraction=0"),
        )

    def _save(self, path: Path, weights: dict[str, Tensor], **extra: Any) -> None:
        checkpoint = Checkpoint(
            config=self.experiment.config,
            labels=self._data.labels,
            task=self._data.task,
            input_channels=self._data.dataset.input_channels,
            weights=weights,
            step=self.step,
            data=self.folder.read_record()["data"] | self._data.trained_sides(),
            record=self._data.splits.record,
            **extra,
        )
        try:
            save_checkpoint(path, checkpoint)
        except SeglabError as error:
            if not self._free_cache_space(error):
                raise
            save_checkpoint(path, checkpoint)

    def _curves_failed(self, error: OSError) -> None:
        if not self._free_cache_space(error):
            self._failure = f"Cannot write the curves in {self.folder.path}: {error.strerror}.\n"
            self._stop.requested = True

    def _free_cache_space(self, error: BaseException) -> bool:
        cache = self._data.cache
        if freed := bool(cache and is_disk_full(error) and cache.free_space_for(self.folder.path)):
            log.info("The disk or its quota was full, so part of the decoded cache was cleared.")
        return freed

    def _add_point(self, values: dict[str, float]) -> None:
        batches = self.step * self.experiment.settings.accumulate
        self.curves.add(self.step, values, epoch=batches / self._data.batches_per_epoch)
        for logger in self.experiment.logging.loggers:
            logger.log_metrics(values, self.step)

    def _draw_predictions(self) -> None:
        if self.task.scorer.rows():
            with atomic_write(self.folder.path / "predictions.png") as file:
                self.task.scorer.figure().savefig(file, format="png")

    def _write_label_issues(self) -> None:
        """Save how much the model disagrees with each val label, to find labelling mistakes."""
        task, outputs = self.task, self.experiment.loss.outputs(self._data.labels)
        model = self.experiment.make_model(self._data.dataset.input_channels, outputs, False)
        model.load_state_dict(load_checkpoint(self.folder.result).weights)
        model.eval().to(self.experiment.hardware.device)
        task.begin_scoring(model, LABEL_ISSUES_SHOWN, label_issues=True)
        for batch in self._data.eval_loader("val", Shard()).indexed():
            task.scorer.update(batch)
        issues = task.scorer.label_issues()
        for rank, (position, panels) in enumerate(task.scorer.panels(), start=1):
            issues[position]["thumbnail"] = name = f"{rank}.jpg"
            strip = np.hstack([shrink(panel, THUMBNAIL_SIDE) for panel in panels])
            with atomic_write(self.folder.thumbnails / name) as file:
                Image.fromarray(strip).save(file, "JPEG", quality=90)
        trained_on = self._data.splits.record.shared()  # The model has memorised their labels.
        unseen = [row for position, row in issues.items() if not trained_on[position]]
        self.folder.write_json(self.folder.disputes, unseen)
