"""`hardware.mode=validate`: lowering a run's steps for CS-X, with no cluster."""

from __future__ import annotations

import logging
import re
import tempfile
from pathlib import Path

import cerebras.pytorch as cstorch
import numpy as np
from cerebras.pytorch.distributed import ClusterConfig

from seglab.core.errors import SeglabError
from seglab.data.module import DataModule
from seglab.training.cerebras.backend import create_backend, lowering_faults, not_lowered
from seglab.training.cerebras.batches import TrainingBatches, sendable
from seglab.training.cerebras.limits import why_host_validates
from seglab.training.cerebras.runtime import Runtime
from seglab.training.experiment import Experiment

log = logging.getLogger(__name__)


def lower(cluster: ClusterConfig, experiment: Experiment) -> None:
    """Trace and lower what a run on a cluster would. It needs no weights and no run folder."""
    data = experiment.data
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    task = experiment.new_task(steps, None, val_groups=np.arange(0), fetch=False)
    on_host = why_host_validates(experiment)
    log.info(
        "Tracing and lowering for %s. No cluster is contacted.", experiment.hardware.description
    )
    with tempfile.TemporaryDirectory(prefix="seglab-") as artifacts:
        create_backend(experiment, cluster, Path(artifacts))
        runtime = Runtime(experiment, task)
        try:
            with lowering_faults():
                _trace(runtime, data, validation=data.validates and not on_host)
        except RuntimeError as error:
            raise not_lowered(re.split(r"\n|(?<=\.) ", str(error).strip())[0]) from error
        graphs = list(Path(artifacts).glob("executors/*/cirh.mlir"))
        if not graphs or not all(graph.stat().st_size for graph in graphs):
            raise SeglabError("The runtime's lowering program wrote no graph, and gave no reason.")
    lowered = "The training step lowers" if on_host else "The training and validation steps lower"
    log.info(f"{lowered} to Cerebras' graph format, and the loader can be sent to input workers.")
    if on_host:
        log.info("%s", on_host)
    log.info(
        "This does not show that a cluster's compiler accepts the graph, or that it fits. "
        "Nothing was trained: for that, use hardware.mode=simulate or cluster."
    )


def _trace(runtime: Runtime, data: DataModule, validation: bool) -> None:
    take_step = runtime.training_step()
    for batch in cstorch.utils.data.DataExecutor(sendable(TrainingBatches, data), num_steps=1):
        # The closure never runs here, but it makes the loss an output of the graph.
        cstorch.step_closure(lambda loss: None)(take_step(batch))
    if validation:
        runtime.predict(data, 1, lambda outputs: None)
