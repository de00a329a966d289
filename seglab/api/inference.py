"""Predicting with a checkpoint, and exporting it. Neither needs Lightning."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from seglab.checkpoint.format import TRAINED_SIDES
from seglab.checkpoint.run_folder import find_checkpoints
from seglab.config.build import construct_from_root
from seglab.config.compose import compose, with_checkpoint
from seglab.config.inference import (
    prediction_hash,
    restore_predictor,
    task_part,
)
from seglab.core.allocator import keep_freed_memory
from seglab.core.errors import ConfigError
from seglab.core.files import OutputFolder
from seglab.core.task_kinds import TASK_KINDS
from seglab.inference.export import ExportOptions, export_onnx
from seglab.inference.predict import PredictOptions, predict_files
from seglab.inference.predictor import Predictor
from seglab.sources.output_guard import refuse_output_in_dataset


def load(checkpoint: str | os.PathLike[str], *overrides: str, trust: bool = False) -> Predictor:
    """Load a checkpoint as a `Predictor`, a callable that maps an image to its prediction.

    A folder of several runs is loaded as an ensemble. `overrides` are those of `seglab predict`.
    `trust` lets the checkpoint import code from outside seglab, such as your own model class.
    """
    words = with_checkpoint(checkpoint, trust, overrides)
    return restore_predictor(compose(*words, config_name="predict"), words, "predict")[1]


def predict_config(config: DictConfig, overrides: Sequence[str]) -> Path:
    """Run the checkpoint on every image in `config.input`, and return the output folder."""
    options = construct_from_root(PredictOptions, config)
    keep_freed_memory(256 << 20)
    (first, *_), predictor = restore_predictor(config, overrides, "predict")
    sides = [
        side for key in TRAINED_SIDES if isinstance(side := first.data.get(key), int) and side > 0
    ]
    refuse_output_in_dataset(options.place, predictor.dataset, classes=predictor.labels.names)
    writers = {name: task_part(name, "Writer") for name in TASK_KINDS}
    outputs = [name for writer in writers.values() for name in writer.outputs]
    return predict_files(
        predictor,
        writers[predictor.task],
        options,
        prediction_hash(config),
        outputs,
        sides if len(sides) == 2 else (),
    )


def export_config(config: DictConfig) -> None:
    """Export the model and its preprocessing to ONNX, and check its outputs against PyTorch's."""
    options = construct_from_root(ExportOptions, config)
    file, *others = find_checkpoints(str(config.checkpoint))
    if others:
        raise ConfigError(f"An export holds one model. Name one run, such as {file.parents[1]}.")
    output = OutputFolder(options.output.parent, of_run=file)
    output.check([options.output.name], options.overwrite)
    _, predictor = restore_predictor(config, (), "export")
    refuse_output_in_dataset(output.folder, predictor.dataset)
    export_onnx(replace(predictor, model=predictor.model.cpu()), options, output)
