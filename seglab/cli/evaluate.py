"""Score a checkpoint."""

import logging

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console

from seglab.config.evaluation import samples_to_score
from seglab.config.inference import command_options, restore_members
from seglab.metrics.evaluation import FILES, EvaluateOptions, evaluate, write_results
from seglab.sources.territory import keep_out_of_data

log = logging.getLogger(__name__)


def run(config: DictConfig) -> float:
    """Score a split, write the report, and return the main score."""
    options, overrides = command_options(EvaluateOptions, config), HydraConfig.get().overrides.task
    with options.folder("evaluate") as output:
        output.check(FILES, options.overwrite)
        checkpoints, members = restore_members(config, overrides, "evaluate")
        typed = {item.partition("=")[0].lstrip("+") for item in overrides}
        data, chosen = samples_to_score(config, checkpoints, options, typed)
        keep_out_of_data(options.place, data.dataset, data.splits.listed())
        scores, review = evaluate(members, data, chosen, options.worst)
        best = any(checkpoint.scores is not None for checkpoint in checkpoints)
        several = {"ensemble": len(members)} if members[1:] else {}
        scores = scores.under(select="best" if best else "last", **several)
        write_results(scores, review, output)
    Console().print(scores.table())
    log.info("The scores of %s, with pictures, are in %s", config.checkpoint, output.folder)
    return scores.value
