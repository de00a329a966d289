"""Score a checkpoint."""

import logging

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console

from seglab.config.evaluation import data_to_score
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
    typed = {item.partition("=")[0].lstrip("+") for item in HydraConfig.get().overrides.task}
    data = data_to_score(config, checkpoint, labels_to_score(config, checkpoint), typed)
    scores, folder = evaluate(predictor, data, options)
    Console().print(scores.table())
    log.info("The scores of %s, with pictures, are in %s", config.checkpoint, folder)
    return scores.value
