"""seglab's prediction and training step, in turns with the bare PyTorch that they wrap."""

from __future__ import annotations

import copy
import itertools
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

import seglab
from seglab.config.experiment import build_experiment
from seglab.config.inference import task_part
from seglab.core.allocator import keep_freed_memory
from seglab.inference.predict import PredictOptions, predict_files
from seglab.training import run, trainer
from seglab.training.distributed.environment import DistributedEnvironment
from seglab.training.distributed.ranks import Ranks

Pairs = list[tuple[float, float]]
"""Seconds for one image or step: seglab's, and the bare loop's just after."""

STEPS_IN_A_TURN = 10
TURNS = 3


class SmallNet(nn.Sequential):
    """Four convolutions: a step takes so little that any overhead shows."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 32) -> None:
        layers = [
            layer
            for before in (in_channels, width, width)
            for layer in (nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        ]
        super().__init__(*layers, nn.Conv2d(width, num_classes, 1))


class StopAtOnce(pl.Callback):
    """Says when the first batch is there, and has the run save and stop after it."""

    CUE = "The first batch"

    def on_train_batch_start(self, *_: Any) -> None:
        print(self.CUE, flush=True)
        signal.raise_signal(signal.SIGTERM)


def prediction(checkpoint: Path, inputs: Path) -> Pairs:
    """All that `predict` does once it has its model, beside the forward passes alone."""
    keep_freed_memory(256 << 20)
    predictor, count = seglab.load(checkpoint, "hardware=cpu"), len(list(inputs.iterdir()))
    images = predictor.prepare(predictor.read(next(inputs.iterdir())))[1].read()
    images = images.contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def forward(times: int) -> float:
        began = time.perf_counter()
        for _ in range(times):
            predictor.model(images)
        return time.perf_counter() - began

    forward(2)
    before = forward(count // 2)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        options = PredictOptions(checkpoint=checkpoint, input=inputs, output=Path(folder))
        began = time.perf_counter()
        predict_files(predictor, task_part(predictor.task, "Writer"), options, "benchmark")
        ours = time.perf_counter() - began
    return [(ours / count, (before + forward(count - count // 2)) / count)]


def training(*overrides: str, ready: bool) -> Pairs:
    """A real run beside a loop over ready batches. If `ready`, the run gets those too."""
    config = seglab.compose(*overrides, "dataset.val_fraction=0", "steps=10000")
    turns = _BareTurns()
    experiment = replace(build_experiment(config), callbacks=[turns])
    turns.batches = [copy.deepcopy(batch) for batch in experiment.data.stream(0, STEPS_IN_A_TURN)]
    if ready:
        experiment.data.stream = lambda *_: _Ready(turns.batches)
    run.train(experiment, Ranks(DistributedEnvironment()), trainer.fit)
    return turns.pairs[1:]


class _Ready:
    seconds_waiting = 0.0

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.cycle(self._batches)


class _BareTurns(pl.Callback):
    """Between the run's steps, trains a copy of its model with the same loss and optimiser."""

    def __init__(self) -> None:
        self.batches: list[Any] = []
        self.pairs: Pairs = []

    def on_train_start(self, _: Any, task: Any) -> None:
        self._model, self._loss = copy.deepcopy((task.model, task.criterion))
        self._optimizer = task.parts.optimizer.create(self._model)
        self._clip_norm = task.parts.optimizer.clip_norm

    def on_train_batch_start(self, lightning: pl.Trainer, _: Any, __: Any, number: int) -> None:
        if number % STEPS_IN_A_TURN:
            return
        paused = time.perf_counter()
        if number:
            self._train()
            seconds = paused - self._resumed, time.perf_counter() - paused
            self.pairs.append((seconds[0] / STEPS_IN_A_TURN, seconds[1] / STEPS_IN_A_TURN))
        lightning.should_stop = len(self.pairs) > TURNS
        self._resumed = time.perf_counter()

    def _train(self) -> None:
        for batch in self.batches:
            self._optimizer.zero_grad()
            self._loss(self._model(batch["image"]), batch).backward()
            if self._clip_norm:
                nn.utils.clip_grad_norm_(self._model.parameters(), self._clip_norm)
            self._optimizer.step()
