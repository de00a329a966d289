"""One attempt at a run, from claiming its folder to its final table, around any training loop."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from seglab.checkpoint import Checkpoint, load_checkpoint
from seglab.data.module import DataModule
from seglab.errors import ConfigError, DataError
from seglab.run_folder import RunFolder, claim_folder
from seglab.sample import Array
from seglab.sources.territory import keep_out_of_data
from seglab.training.class_weights import class_weights
from seglab.training.disputes import write_disputes
from seglab.training.experiment import Experiment
from seglab.training.losses import Criterion
from seglab.training.ranks import Ranks
from seglab.training.recording import Recorder, show_result
from seglab.training.resuming import Start, examine, note_faulty_files
from seglab.training.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a training loop is given. It trains from `last` to `steps`, and validates the end."""

    plan: Experiment
    data: DataModule
    ranks: Ranks
    model: nn.Module
    """With its starting weights on the leader of a new run; `last` holds those of a resumed one."""
    criterion: Criterion
    steps: int
    last: Checkpoint | None
    val_groups: Array
    """For each validation sample, the group that the score's interval resamples it in."""
    recorder: Recorder | None
    """None on all ranks but the leader."""
    stop: StopRequest


Loop = Callable[[Run], None]


def train(
    plan: Experiment,
    data: DataModule,
    ranks: Ranks,
    loop: Loop,
    precheck: Callable[[DataModule], None],
) -> float:
    """Start, continue or just report the planned run, and return its score: NaN if it has none."""
    with ExitStack() as stack:
        stack.callback(data.close)
        folder, start, settings = None, Start(), plan.settings
        if ranks.leads:
            place = settings.output_dir / (settings.name or "new")
            keep_out_of_data(place, data.dataset, data.splits.listed())
            folder = stack.enter_context(claim_folder(settings.output_dir, settings.name))
            stack.enter_context(folder.logging())
            start = examine(folder, plan, data)
            plan.loss.check(data.dataset.has_masks, data.labels)
            if not start.finished and start.last is None:
                precheck(data)
        start = ranks.share(start)
        if start.finished:
            log.info("This run has already finished. To train again, use another name.")
        else:
            _attempt(plan, data, ranks, folder, start, loop)
        return ranks.share(show_result(folder) if folder else 0.0)


def _attempt(
    plan: Experiment,
    data: DataModule,
    ranks: Ranks,
    folder: RunFolder | None,
    start: Start,
    loop: Loop,
) -> None:
    assert start.pictures is not None
    data.pin(start.pictures)
    data.setup()
    if plan.settings.select == "best" and not data.validates:
        raise ConfigError("select=best needs a val split, and dataset.val_fraction is 0.")
    last, steps = start.last, plan.settings.total_steps(data.batches_per_epoch)
    model = plan.starting_model(data, fetch=ranks.leads and last is None)
    if last and last.resume:
        weights, steps = last.resume.get("class_weights"), last.resume.get("steps", steps)
    else:
        weights = ranks.share(class_weights(plan.loss, data) if ranks.leads else None)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        _announce(plan, data, model, steps, last)
        recorder = (
            stack.enter_context(Recorder(plan, data, folder, last, steps)) if folder else None
        )
        run = Run(
            plan=plan,
            data=data,
            ranks=ranks,
            model=model,
            criterion=Criterion(plan.loss, data.labels, weights),
            steps=steps,
            last=last,
            val_groups=start.pictures.val["group"],
            recorder=recorder,
            stop=stop,
        )
        try:
            loop(run)
        except DataError as error:
            if recorder is None or not recorder.folder.last.exists():
                raise
            note_faulty_files(recorder.folder, data)
            way = recorder.way_to_continue()
            raise DataError(
                f"{error}\nThe run is saved. After the fix, continue:{way}", error.faults
            ) from None
    if recorder is not None:
        _finish(recorder, model)


def _finish(recorder: Recorder, model: nn.Module) -> None:
    folder, data = recorder.folder, recorder.data
    if getattr(data.dataset, "folds", None):
        model.load_state_dict(load_checkpoint(folder.result).weights)
        write_disputes(folder, model.to(recorder.plan.hardware.device), data, recorder.plan.windows)
    folder.write_json(folder.metrics, recorder.metrics())


def _announce(
    plan: Experiment, data: DataModule, model: nn.Module, steps: int, last: Checkpoint | None
) -> None:
    hardware = plan.hardware
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    held_out = len(data.source("val")) if data.validates else 0
    images = data.batch_size * plan.settings.accumulate
    log.info(
        f"Training {size:,} parameters for {steps:,} steps of {images} images, on "
        f"{hardware.description}. Data: {len(data.source('train')):,} training and "
        f"{held_out:,} validation images, {data.labels.num_classes} classes."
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
