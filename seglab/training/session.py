"""One attempt at a run, from claiming its folder to its final table, around any training loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from seglab.data.module import DataModule
from seglab.training.checkpoint import Checkpoint
from seglab.training.folder import RunFolder, claim_folder
from seglab.training.journal import Journal, conclude
from seglab.training.losses import Criterion
from seglab.training.plan import Plan
from seglab.training.ranks import Ranks
from seglab.training.signals import StopRequest
from seglab.training.start import Start, examine, starting_model
from seglab.training.weighting import class_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a training loop is given. It trains from `last` to `steps`, and validates the end."""

    plan: Plan
    data: DataModule
    ranks: Ranks
    model: nn.Module
    """With its starting weights on the leader of a new run; `last` holds those of a resumed one."""
    criterion: Criterion
    steps: int
    last: Checkpoint | None
    journal: Journal | None
    """None on all ranks but the leader."""
    stop: StopRequest


Loop = Callable[[Run], None]


def train(
    plan: Plan, data: DataModule, ranks: Ranks, loop: Loop, precheck: Callable[[DataModule], None]
) -> float:
    """Start, continue or just report the planned run, and return its best score."""
    with ExitStack() as stack:
        stack.callback(data.close)
        folder, start = None, Start()
        if ranks.leads:
            folder = stack.enter_context(claim_folder(plan.settings.output_dir, plan.settings.name))
            stack.enter_context(folder.logging())
            start = examine(folder, plan, data)
            plan.loss.check(data.task, data.labels)
            if not start.finished and start.last is None:
                precheck(data)
        start = ranks.share(start)
        if start.finished:
            log.info("This run has already finished. To train again, use another name.")
        else:
            data.setup()
            _attempt(plan, data, ranks, folder, start.last, loop)
        return ranks.share(conclude(folder) if folder else 0.0)


def _attempt(
    plan: Plan,
    data: DataModule,
    ranks: Ranks,
    folder: RunFolder | None,
    last: Checkpoint | None,
    loop: Loop,
) -> None:
    model = starting_model(plan, data, fetch=ranks.leads and last is None)
    if last and last.resume:
        weights = last.resume.get("class_weights")
    else:
        weights = ranks.share(class_weights(plan.loss, data) if ranks.leads else None)
    steps = plan.settings.total_steps(data.batches_per_epoch)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        _announce(plan, data, model, steps, last)
        run = Run(
            plan=plan,
            data=data,
            ranks=ranks,
            model=model,
            criterion=Criterion(plan.loss, data.labels, weights),
            steps=steps,
            last=last,
            journal=stack.enter_context(Journal(plan, data, folder, last)) if folder else None,
            stop=stop,
        )
        loop(run)


def _announce(
    plan: Plan, data: DataModule, model: nn.Module, steps: int, last: Checkpoint | None
) -> None:
    hardware = plan.hardware
    size = sum(parameter.numel() for parameter in model.parameters())
    images = data.batch_size * plan.settings.accumulate
    log.info(
        f"Training {size:,} parameters for {steps:,} steps of {images} images, on "
        f"{hardware.description}. Data: {len(data.source('train')):,} training and "
        f"{len(data.source('val')):,} validation images, {data.labels.num_classes} classes."
    )
    for note in data.recipe.notes:
        log.info("%s", note)
    if last is None:
        return
    log.info("Continuing from step %d.", last.step)
    before = last.config["hardware"]
    if before.get("devices", 1) * before.get("nodes", 1) != hardware.ranks:
        log.warning(
            "The number of devices has changed. The batches are the same, but the weights will "
            "not match an unbroken run bit for bit."
        )
