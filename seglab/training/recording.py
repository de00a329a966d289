"""What a run shows and leaves as it goes. Any training loop can keep one; Lightning is not used."""

from __future__ import annotations

import logging
import math
import shlex
import statistics
import time
from dataclasses import asdict
from typing import Any

from rich.console import Console
from torch import Tensor

from seglab.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from seglab.data.module import DataModule
from seglab.errors import Interrupted, SeglabError
from seglab.metrics.scores import TITLES, Scores, percent
from seglab.run_folder import RunFolder
from seglab.training.curves import Curves
from seglab.training.examples import Examples
from seglab.training.experiment import Experiment
from seglab.training.progress import ProgressBar

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 300


class Recorder:
    """The curves, progress bar and checkpoints of one attempt at a run, on its leading rank."""

    def __init__(
        self,
        plan: Experiment,
        data: DataModule,
        folder: RunFolder,
        last: Checkpoint | None,
        steps: int,
    ) -> None:
        self.plan, self.data, self.folder = plan, data, folder
        self.step = last.step if last else 0
        self.steps, self._pictures = steps, data.splits.record
        self.latest: Scores | None = None
        self._losses: list[float] = list(last.resume["losses"]) if last and last.resume else []
        # A kill can leave the best checkpoint ahead of the last, so it keeps its own score.
        best = load_checkpoint(folder.best).scores if last and folder.best.exists() else None
        self._best = best["value"] if best else -math.inf
        self._saved_at = time.monotonic()
        self._seconds = self._seconds_waiting = 0.0
        score = "miou" if data.task == "segmentation" else "accuracy"
        self.curves = Curves(folder.path, plan.logging, score, self.step, steps)
        if plan.logging.external is not None:
            plan.logging.external.log_hyperparams(plan.config)
        self.bar = ProgressBar(self.step, self.steps, plan.logging.progress_bar)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.bar.close()
        self.curves.close("failed" if error else "success")
        if error is None and self._seconds:
            log.info("%s", self.data.waiting_report(self._seconds_waiting, self._seconds))
        if self.data.skipped:
            log.warning("Unreadable files skipped: %d.", self.data.skipped)

    @property
    def epoch(self) -> float:
        """Passes over the training split so far."""
        return self.step * self.plan.settings.accumulate / self.data.batches_per_epoch

    def note_time(self, seconds: float, seconds_waiting: float) -> None:
        """Add time spent training, and the part of it spent waiting for data."""
        self._seconds += seconds
        self._seconds_waiting += seconds_waiting

    def note_step(self, step: int, loss: float) -> None:
        """Record that `step` optimiser steps are done, and the loss of the latest."""
        optimizer = self.plan.optimizer
        if not math.isfinite(loss):
            raise SeglabError(
                f"The loss became {loss} at step {step}. Lower optimizer.lr (now {optimizer.lr}), "
                "or set optimizer.clip_norm=1, and look at the inputs with `seglab preview`."
            )
        self.step = step
        self._losses.append(loss)
        self.bar.training(step, statistics.fmean(self._losses))
        if step % self.plan.logging.every == 0 or step == self.steps:
            self.curves.add(
                step,
                self.epoch,
                loss=statistics.fmean(self._losses),
                lr=optimizer.lr * optimizer.lr_factor(step - 1, self.steps),
                data_wait=self._seconds_waiting / self._seconds if self._seconds else 0.0,
            )
            self._losses.clear()

    def checkpoint_due(self) -> bool:
        """Whether `checkpoint_every` or the clock asks for a checkpoint now."""
        every = self.plan.settings.checkpoint_every
        if every is not None:
            return self.step % every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    def save_last(self, weights: dict[str, Tensor], resume: dict[str, Any]) -> None:
        """Save the scored weights, with whatever else the loop needs to continue."""
        resume = {**resume, "losses": self._losses, "steps": self.steps}
        save_checkpoint(self.folder.last, self._checkpoint(weights, resume=resume))
        self._saved_at = time.monotonic()

    def note_scores(self, scores: Scores, weights: dict[str, Tensor], examples: Examples) -> None:
        """Record a validation of this step, and keep the weights if they are the best so far."""
        if trained_on := int(self._pictures.shared().sum()):
            scores = scores.under(trained_on=trained_on)
        is_best, self.latest = scores.value >= self._best, scores
        if is_best:
            self._best = scores.value
            save_checkpoint(self.folder.best, self._checkpoint(weights, scores=asdict(scores)))
        if is_best or self.folder.select == "last":
            examples.save(self.folder.path / "predictions.png")
        # Last, because a resumed run takes this point to mean that the validation is complete.
        self.curves.add(self.step, self.epoch, **{scores.name: scores.value})
        log.info(
            "Step %d/%d: val %s %s%%%s",
            *(self.step, self.steps, TITLES[scores.name], percent(scores.value)),
            "" if is_best else f" (best {percent(self._best)}%)",
        )

    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json, once the last step is done."""
        step, scores, select = self.step, self.latest, self.folder.select
        if scores is None:
            return {"step": step, "samples": 0}
        if select == "best":
            best = load_checkpoint(self.folder.best)
            step, scores = best.step, Scores(**best.scores or {})
        metrics = {**scores.under(select=select).to_dict(), "step": step}
        unread = int(self._pictures.train["faulty"].sum()) * self.data.dataset.skip_unreadable
        return metrics | ({"skipped_training_files": unread} if unread else {})

    def interruption(self) -> Interrupted:
        """The error that ends a stopped run, once it has saved, with the way to continue."""
        stopped = f"Stopped and saved at step {self.step} of {self.steps}"
        return Interrupted(f"{stopped}. To continue:{self.way_to_continue()}")

    def way_to_continue(self) -> str:
        """The command that continues the run, on a line of its own."""
        words = [word for word in self.plan.command if not word.startswith("name=")]
        name = f"name={self.folder.name}"
        if self.plan.settings.name is not None and len(words) < len(self.plan.command):
            words = list(self.plan.command)
        elif words:
            words.append(name)
        return f"\n  {shlex.join(words)}" if words else f" use {name}."

    def _checkpoint(self, weights: dict[str, Tensor], **extra: Any) -> Checkpoint:
        return Checkpoint(
            config={**self.plan.config, "name": self.folder.name},
            labels=self.data.labels,
            task=self.data.task,
            input_channels=self.data.dataset.input_channels,
            weights=weights,
            step=self.step,
            data=self.folder.read_record()["data"],
            pictures=self._pictures,
            **extra,
        )


def show_result(folder: RunFolder) -> float:
    """Print a finished run's scores and return the main one, or NaN if it has none.

    They come from metrics.json, so a run can be shown after its checkpoints are cleared away.
    """
    metrics, value = folder.read_json(folder.metrics), math.nan
    weights = f"checkpoints/{folder.result.name}, from step {metrics['step']}"
    if metrics["samples"]:
        scores = Scores.from_dict(metrics)
        Console().print(scores.table())
        chosen = ". They were chosen on these pictures, which flatters them" * (
            folder.select == "best"
        )
        log.info("These are the scores of %s%s.", weights, chosen)
        value = scores.value
    else:
        log.info("All the data was trained on, so there is no score. The result is %s.", weights)
    log.info("Run folder: %s", folder.path)
    return value
