"""Scoring, predicting with and exporting a checkpoint."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from seglab.config.compose import compose, quoted
from seglab.config.evaluation import samples_to_score
from seglab.config.inference import (
    command_options,
    describe_prediction,
    restore_predictor,
    task_type,
)
from seglab.errors import ConfigError
from seglab.files import Output
from seglab.inference.export import ExportOptions, export_onnx
from seglab.inference.prediction import PredictOptions, predict_files
from seglab.inference.predictor import Predictor
from seglab.metrics.evaluation import FILES, EvaluateOptions, score, write_results
from seglab.metrics.result import Result
from seglab.run_folder import find_checkpoints, typed_values
from seglab.sources.territory import keep_out_of_data
from seglab.terminal import show_messages

log = logging.getLogger(__name__)


def load(checkpoint: str | os.PathLike[str], *overrides: str, trust: bool = False) -> Predictor:
    """A checkpoint as a function from picture to prediction. Overrides are `seglab predict`'s.

    A folder of runs gives their ensemble. `trust` lets a checkpoint import classes that are not
    seglab's, such as your own model.
    """
    words = _with_checkpoint(checkpoint, trust, overrides)
    return restore_predictor(compose(*words, config_name="predict"), words, "predict")[1]


def evaluate(
    checkpoint: str | os.PathLike[str],
    *overrides: str,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Result:
    """Do what `seglab evaluate checkpoint=CHECKPOINT OVERRIDES` does."""
    words = _with_checkpoint(checkpoint, trust, overrides)
    with show_messages():
        return evaluate_config(
            compose(*words, config_name="evaluate", config_dir=config_dir), words
        )


def evaluate_config(config: DictConfig, overrides: Sequence[str]) -> Result:
    """Score a split, and write the scores with their pictures."""
    options = command_options(EvaluateOptions, config)
    with options.folder("evaluate") as output:
        output.check(FILES, options.overwrite)
        checkpoints, predictor = restore_predictor(config, overrides, "evaluate")
        data, chosen = samples_to_score(config, checkpoints, options, typed_values(overrides))
        keep_out_of_data(options.place, data.dataset, data.splits.listed())
        task = task_type(predictor.task)
        scorer = task.scorer_type(data.labels, chosen.groups, predictor.engine)
        review = task.review_type(chosen.source, predictor.pipeline.to_picture, options.worst)
        best = any(checkpoint.scores is not None for checkpoint in checkpoints)
        several = len(checkpoints) if predictor.others else None
        scores = score(predictor, data, chosen, scorer, review)
        scores = scores.under(select="best" if best else "last", ensemble=several)
        write_results(scores, review, output)
    result = Result(output.folder, scores.to_dict())
    result.print()
    log.info("The scores of %s, with pictures, are in %s", config.checkpoint, output.folder)
    return result


def predict_config(config: DictConfig, overrides: Sequence[str]) -> Path:
    """Predict every picture of the input, and return the folder of the results."""
    options = command_options(PredictOptions, config)
    _, predictor = restore_predictor(config, overrides, "predict")
    keep_out_of_data(options.place, predictor.dataset, classes=predictor.labels.names)
    return predict_files(predictor, options, describe_prediction(config))


def export_config(config: DictConfig) -> None:
    """Write the model with its preprocessing as ONNX, checked against PyTorch."""
    options = command_options(ExportOptions, config)
    file, *others = find_checkpoints(str(config.checkpoint))
    if others:
        raise ConfigError(f"An export holds one model. Name one run, such as {file.parents[1]}.")
    output = Output(options.output.parent, of_run=file)
    output.check([options.output.name], options.overwrite)
    _, predictor = restore_predictor(config, (), "export")
    keep_out_of_data(output.folder, predictor.dataset)
    export_onnx(replace(predictor, model=predictor.model.cpu()), options, output)


def _with_checkpoint(path: str | os.PathLike[str], trust: bool, more: Sequence[str]) -> list[str]:
    return [f"checkpoint={quoted(os.fspath(path))}", f"trust={trust}", *more]
