"""What happens between optimiser steps: logging, saving, validating and stopping."""

from __future__ import annotations

import time
from typing import Any

import pytorch_lightning as pl

from seglab.checkpoint import weights_of
from seglab.data.loader import LookAhead
from seglab.errors import DataError, Interrupted
from seglab.metrics.scorers import make_scorer
from seglab.sample import Batch
from seglab.tasks.base import Learner
from seglab.training.examples import Examples
from seglab.training.run import Run


class Keeper(pl.Callback):
    """Runs on every rank; only the leader has a recorder.

    It validates by itself because Lightning's loop counts from the start of the attempt, not of
    the run, and because ranks with uneven shards must not go through the DDP wrapper.
    """

    def __init__(self, learner: Learner, run: Run) -> None:
        self._learner, self._data, self._ranks = learner, run.data, run.ranks
        self._journal, self._stop, self._val_groups = run.recorder, run.stop, run.val_groups
        self._settings = learner.plan.settings
        start, end = (step * self._settings.accumulate for step in (learner.step, learner.steps))
        self._loader = run.data.stream(start, end, run.ranks.shard)
        self.stream = LookAhead(self._loader)
        self._loss = 0.0
        self._clock: tuple[float, float] | None = None

    def catch_up(self) -> None:
        """Do the validation that a stopped attempt owed its last checkpoint."""
        step = self._learner.step
        done = self._ranks.share(self._journal and self._journal.curves.scored_earlier(step))
        if self._settings.validates(step, self._learner.steps) and not done:
            self._validate()

    def on_train_start(self, *_: Any) -> None:
        # Lightning's own handler calls a collective from inside the signal, and saves nothing.
        self._stop.listen()
        # The first step is mostly start-up, so it is timed only if it is also the last.
        if self._learner.steps - self._learner.step == 1:
            self._clock = self._now()

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: pl.Trainer, learner: Learner, outputs: Batch, batch: Batch, batch_idx: int
    ) -> None:
        self._loss += float(outputs["loss"])  # Lightning has divided it by `accumulate`.
        fault = self._ranks.first(self.stream.look_ahead())
        if (batch_idx + 1) % self._settings.accumulate == 0:
            self._end_step(saving=fault is not None)
        elif fault is not None and learner.step:
            self._save()
        if fault is not None:
            self._ranks.share(None)  # The others wait until the leader has saved.
            raise fault

    def _end_step(self, saving: bool) -> None:
        learner, recorder = self._learner, self._journal
        loss, stopping = self._ranks.mean(self._loss, self._stop.requested)
        self._loss = 0.0
        validating = self._settings.validates(learner.step, learner.steps)
        if recorder is not None:
            if self._clock is not None:
                recorder.note_time(*(b - a for a, b in zip(self._clock, self._now(), strict=True)))
            recorder.note_step(learner.step, loss)
            if saving or stopping or validating or recorder.checkpoint_due():
                self._save()
        if stopping:
            self._interrupt()
        if validating:
            self._validate()
        self._clock = self._now()

    def _save(self) -> None:
        if self._journal is not None:
            self._journal.save_last(weights_of(self._learner.scored), self._learner.resume_state())

    def _now(self) -> tuple[float, float]:
        return time.perf_counter(), self._loader.seconds_waiting

    def _interrupt(self) -> None:
        # Sharing also keeps the other ranks alive until the leader has saved.
        raise Interrupted(self._ranks.share(self._journal and str(self._journal.interruption())))

    def _validate(self) -> None:
        data, model, recorder = self._data, self._learner.scored, self._journal
        if not data.validates:
            return
        # Each rank has batch statistics of its own; the leader's are the ones that are saved.
        self._ranks.copy_leader(model.state_dict().values())
        modes = {module: module.training for module in model.modules()}
        model.eval()
        scorer = make_scorer(
            data.task, data.labels, self._val_groups, model, self._learner.plan.windows
        )
        share = len(data.source("val")) // self._ranks.place.count
        examples = Examples(data.labels, data.recipe.eval.to_picture, share)
        loader = data.eval_loader("val", self._ranks.shard)
        fault = None
        try:
            for number, (batch, positions) in enumerate(loader.with_positions(), start=1):
                if self._stop.requested:
                    break
                scored = scorer.update({**batch, "image": batch["image"].float()}, positions)
                if recorder is not None:
                    examples.offer(batch, scored)
                    recorder.bar.validating(number, len(loader))
        except DataError as error:
            fault = error
        if (fault := self._ranks.first(fault)) is not None:
            raise fault
        for module, training in modes.items():
            module.training = training
        if self._ranks.mean(self._stop.requested)[0]:
            self._interrupt()
        self._ranks.add_up(scorer.tensors())
        if recorder is not None:
            scores = scorer.scores("val", data.recipe.resolution)
            recorder.note_scores(scores, weights_of(model), examples)
