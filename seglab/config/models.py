"""Building a model from the config, or from a checkpoint."""

from __future__ import annotations

import inspect
import json
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from seglab.checkpoint import Checkpoint
from seglab.config.build import TARGET, construct, import_target, plain, targets_in
from seglab.config.trust.memory import memory_for
from seglab.errors import ConfigError, SeglabError, suggest
from seglab.models.networks import EncoderDecoder, Padded, TimmClassifier

CHANNEL_ARGUMENTS = ("in_channels", "in_chans")
CLASS_ARGUMENTS = ("num_classes", "classes", "out_channels")
NO_DOWNLOAD = {"pretrained": False, "encoder_weights": None}
GIVES_MASKS = {EncoderDecoder: True, TimmClassifier: False}


@lru_cache(maxsize=32)
def try_model(node: str, has_masks: bool) -> None:
    """Build a shipped model once, to find its faults now. Of a user's, check only the keys."""
    options = json.loads(node)
    target = _module_class(options.get(TARGET), "model")
    if target in GIVES_MASKS:
        build_model(options, has_masks, channels=3, outputs=2, download=False)
        return
    parameters = inspect.signature(target).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(options.keys() - {TARGET, "size_multiple", *parameters}):
            raise ConfigError(f"model.{key} is not an option. {suggest(key, parameters)}")


def build_model(
    node: dict[str, Any], has_masks: bool, channels: int, outputs: int, download: bool
) -> nn.Module:
    """The model of the `model` group, from `channels` input channels to `outputs` logits."""
    options = plain(node)
    target = _module_class(options.pop(TARGET, None), "model")
    if GIVES_MASKS.get(target, has_masks) != has_masks:
        task, fix = ("segmentation", "unet") if has_masks else ("classification", "timm")
        raise ConfigError(
            f"model: this one is not for {task}, which the data set is. Use model={fix}."
        )
    multiple = options.pop("size_multiple", 32)
    parameters = inspect.signature(target).parameters
    for names, value in ((CHANNEL_ARGUMENTS, channels), (CLASS_ARGUMENTS, outputs)):
        name = next((name for name in names if name in parameters), None)
        if name is not None:
            options.setdefault(name, value)
    if not download:
        options |= {name: value for name, value in NO_DOWNLOAD.items() if name in parameters}
    model = construct(target, options, "model")
    return Padded(model, multiple) if has_masks else model


def restore_model(checkpoint: Checkpoint, trusted: bool = False) -> nn.Module:
    """A checkpoint's model with its weights, in evaluation mode. Nothing is downloaded.

    Unless `trusted`, it may take only the memory that the weights justify.
    """
    node = checkpoint.config["model"]
    # A checkpoint may come from anyone, so it gets to name modules, and no other callable.
    for path in targets_in(node):
        _module_class(path, "The checkpoint's model")
    one_logit = checkpoint.config["loss"]["mask_format"] == "bce"
    outputs = 1 if one_logit else checkpoint.labels.num_classes
    budget = nullcontext() if trusted else memory_for(checkpoint.weights)
    with torch.random.fork_rng(devices=[]), budget:
        model = build_model(node, checkpoint.has_masks, checkpoint.input_channels, outputs, False)
    try:
        model.load_state_dict(dict(checkpoint.weights))  # without any attributes of the pickle's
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
