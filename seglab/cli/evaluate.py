"""Score a checkpoint."""

import logging

from omegaconf import DictConfig
from rich.console import Console

from seglab.config.data import build_datamodule
from seglab.config.inference import (
    build_predictor,
    command_options,
    labels_to_score,
    read_checkpoint,
)
from seglab.inference.evaluation import EvaluateOptions, evaluate

log = logging.getLogger(__name__)


def run(config: DictConfig) -> float:
    """Score a split, write the report, and return the main score."""
    options = command_options(EvaluateOptions, config)
    checkpoint = read_checkpoint(config)
    predictor = build_predictor(config, checkpoint)
    data = build_datamodule(config, labels_to_score(config, checkpoint))
    scores, folder = evaluate(predictor, data, options)
    Console().print(scores.table())
    log.info("The scores, the confusion matrix and the worst images are in %s", folder)
    return scores.value
