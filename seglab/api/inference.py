"""Predicting with a checkpoint, and exporting it. Neither needs Lightning."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from seglab.checkpoint.format import TRAINED_SIDES
from seglab.checkpoint.run_folder import find_checkpoints
from seglab.config.build import construct_from_root
from seglab.config.compose import compose, with_checkpoint
from seglab.config.inference import prediction_hash, restore_predictor, task_part
from seglab.core.allocator import keep_freed_memory
from seglab.core.console import show_messages
from seglab.core.errors import ConfigError
from seglab.core.files import OutputFolder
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


def predict(checkpoint: str | os.PathLike[str], *overrides: str, trust: bool = False) -> Path:
    """Do what `seglab predict checkpoint=CHECKPOINT OVERRIDES` does. Return the output folder."""
    words = with_checkpoint(checkpoint, trust, overrides)
    with show_messages():
        return predict_config(compose(*words, config_name="predict"), words)


def predict_config(config: DictConfig, overrides: Sequence[str]) -> Path:
    """Run the checkpoint on every image in `config.input`, and return the output folder."""
    options = construct_from_root(PredictOptions, config)
    keep_freed_memory(256 << 20)
    (first, *_), predictor = restore_predictor(config, overrides, "predict")
    refuse_output_in_dataset(options.place, predictor.dataset, classes=predictor.labels.names)
    writer = task_part(predictor.task, "Writer")
    sides = [x for x in map(first.data.get, TRAINED_SIDES) if isinstance(x, int) and x > 0]
    return predict_files(predictor, writer, options, prediction_hash(config), sides)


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
