"""Building a run's plan and its model from the config."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from seglab.config.build import TARGET, build, construct, import_target, plain, targets_in
from seglab.config.data import build_datamodule
from seglab.config.inference import build_windows
from seglab.errors import ConfigError, SeglabError, suggest
from seglab.sample import Task
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.limits import check_settings
from seglab.training.checkpoint import Checkpoint, find_checkpoint
from seglab.training.folder import RunFolder
from seglab.training.launchers import slurm_name
from seglab.training.losses import Loss
from seglab.training.models import EncoderDecoder, Padded, TimmClassifier
from seglab.training.optimizers import Optimizer
from seglab.training.plan import Plan
from seglab.training.settings import Settings

CHANNEL_ARGUMENTS = ("in_channels", "in_chans")
CLASS_ARGUMENTS = ("num_classes", "classes", "out_channels")
NO_DOWNLOAD = {"pretrained": False, "encoder_weights": None}
MODEL_TASKS = {EncoderDecoder: "segmentation", TimmClassifier: "classification"}


def plan_run(config: DictConfig, command: Sequence[str] = ()) -> Plan:
    """Build and check everything about a run that needs no data."""
    resolved = plain(config)
    if resolved["steps"] is None and resolved["epochs"] is None:
        resolved["steps"] = resolved["dataset"]["suggested"]["steps"]
    data = build_datamodule(config)
    task = data.task
    if data.dataset.root is not None:  # So that the checkpoint finds its data from any folder.
        resolved["dataset"]["root"] = str(data.dataset.root.absolute())
    plan = Plan(
        config=resolved,
        settings=_settings(resolved),
        hardware=build(resolved["hardware"], "hardware"),
        make_model=partial(build_model, resolved["model"], task),
        loss=_built(Loss, resolved, "loss"),
        optimizer=_built(Optimizer, resolved, "optimizer"),
        logging=build(resolved["logger"], "logger"),
        windows=build_windows(config),
        command=tuple(command),
    )
    plan.loss.check(task)
    _check_init_from(plan.settings)
    if isinstance(plan.hardware, CerebrasHardware):
        check_settings(plan, data)
        # Recorded, so that a finished simulation never stands in for a run on the systems.
        resolved["hardware"]["mode"] = plan.hardware.chosen_mode
    _try_model(json.dumps(resolved["model"]), task)
    return plan


def _settings(config: dict[str, Any]) -> Settings:
    options = {field.name: config[field.name] for field in dataclasses.fields(Settings)}
    if options["name"] is None:
        options["name"] = slurm_name(config)
    try:
        return construct(Settings, options, "")
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix(".")) from None


def _check_init_from(settings: Settings) -> None:
    """A run that has begun no longer needs the file."""
    name = settings.name
    folder = None if name is None else RunFolder(settings.output_dir / name, name)
    if settings.init_from is not None and not (folder and folder.has_begun):
        find_checkpoint(settings.init_from)


def _built(kind: type, config: dict[str, Any], key: str) -> Any:
    target = import_target(config[key].get(TARGET), key)
    if not (inspect.isclass(target) and issubclass(target, kind)):
        raise ConfigError(
            f"{key}.{TARGET} must be a subclass of {kind.__module__}.{kind.__name__}."
        )
    return build(config[key], key)


@lru_cache(maxsize=32)
def _try_model(node: str, task: Task) -> None:
    """Build a shipped model once, to find its faults now. Of a user's, check only the keys."""
    options = json.loads(node)
    target = _module_class(options.get(TARGET), "model")
    if target in MODEL_TASKS:
        build_model(options, task, channels=3, outputs=2, download=False)
        return
    parameters = inspect.signature(target).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(options.keys() - {TARGET, "size_multiple", *parameters}):
            raise ConfigError(f"model.{key} is not an option. {suggest(key, parameters)}")


def build_model(
    node: dict[str, Any], task: Task, channels: int, outputs: int, download: bool
) -> nn.Module:
    """The model of the `model` group, from `channels` input channels to `outputs` logits."""
    options = plain(node)
    target = _module_class(options.pop(TARGET, None), "model")
    if MODEL_TASKS.get(target, task) != task:
        fix = "model=unet" if task == "segmentation" else "model=timm"
        raise ConfigError(f"model: this one is not for {task}, which the data set is. Use {fix}.")
    multiple = options.pop("size_multiple", 32)
    parameters = inspect.signature(target).parameters
    for names, value in ((CHANNEL_ARGUMENTS, channels), (CLASS_ARGUMENTS, outputs)):
        name = next((name for name in names if name in parameters), None)
        if name is not None:
            options.setdefault(name, value)
    if not download:
        options |= {name: value for name, value in NO_DOWNLOAD.items() if name in parameters}
    model = construct(target, options, "model")
    return Padded(model, multiple) if task == "segmentation" else model


def restore_model(checkpoint: Checkpoint) -> nn.Module:
    """A checkpoint's model with its weights, in evaluation mode. Nothing is downloaded."""
    node = checkpoint.config["model"]
    # A checkpoint may come from anyone, so it gets to name modules, and no other callable.
    for path in targets_in(node):
        _module_class(path, "The checkpoint's model")
    one_logit = checkpoint.config["loss"]["mask_format"] == "bce"
    outputs = 1 if one_logit else checkpoint.labels.num_classes
    with torch.random.fork_rng(devices=[]):
        model = build_model(node, checkpoint.task, checkpoint.input_channels, outputs, False)
    try:
        model.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise SeglabError(
            f"The checkpoint's weights do not fit {node[TARGET]} as it is now: "
            f"{str(error).splitlines()[1].strip()[:200]}\n"
            "Use the code and package versions that its run.json lists."
        ) from error
    return model.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def _module_class(path: str | None, key: str) -> type[nn.Module]:
    target = import_target(str(path), key)
    if not (inspect.isclass(target) and issubclass(target, nn.Module)):
        raise ConfigError(f"{key}: '{path}' must be a subclass of torch.nn.Module.")
    return target
