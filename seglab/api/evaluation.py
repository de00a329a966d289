"""Scoring a checkpoint."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from seglab.config.compose import compose, with_checkpoint
from seglab.config.evaluation import samples_to_score
from seglab.config.inference import command_options, restore_predictor, task_type
from seglab.core.command import typed_values
from seglab.core.console import show_messages
from seglab.metrics.evaluation import FILES, EvaluateOptions, score, write_results
from seglab.metrics.result import Result
from seglab.sources.output_guard import keep_out_of_data

log = logging.getLogger(__name__)


def evaluate(
    checkpoint: str | os.PathLike[str],
    *overrides: str,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Result:
    """Do what `seglab evaluate checkpoint=CHECKPOINT OVERRIDES` does."""
    words = with_checkpoint(checkpoint, trust, overrides)
    with show_messages():
        return evaluate_config(
            compose(*words, config_name="evaluate", config_dir=config_dir), words
        )


def evaluate_config(config: DictConfig, overrides: Sequence[str]) -> Result:
    """Score a split, and write the scores with their images."""
    options = command_options(EvaluateOptions, config)
    with options.folder("evaluate") as output:
        output.check(FILES, options.overwrite)
        checkpoints, predictor = restore_predictor(config, overrides, "evaluate")
        data, chosen = samples_to_score(config, checkpoints, options, typed_values(overrides))
        keep_out_of_data(options.place, data.dataset, data.splits.listed())
        task = task_type(predictor.task)
        scorer = task.scorer_type(data.labels, chosen.groups, predictor.engine)
        review = task.review_type(chosen.source, predictor.pipeline.to_image, options.worst)
        best = any(checkpoint.scores is not None for checkpoint in checkpoints)
        several = len(checkpoints) if predictor.others else None
        scores = score(predictor, data, chosen, scorer, review)
        scores = scores.under(select="best" if best else "last", ensemble=several)
        write_results(scores, review, output)
    result = Result(output.folder, scores.to_dict())
    result.print()
    log.info("The scores of %s, with images, are in %s", config.checkpoint, output.folder)
    return result
