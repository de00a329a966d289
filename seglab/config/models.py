"""Building a model from the config, or from a checkpoint."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from seglab.checkpoint.format import Checkpoint
from seglab.config.build import TARGET, import_target, plain, targets_in
from seglab.config.networks import build_network, check_option_names, network_from_description
from seglab.config.trust.memory import memory_for
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.sample import Size
from seglab.models.adapters import Adapter, ClassifierAdapter, Padded
from seglab.models.encoder_decoder import EncoderDecoder
from seglab.models.huggingface import is_from_transformers, stored_description
from seglab.models.input_sizes import check_input_size
from seglab.models.parameter_groups import head_parameters, usual_head
from seglab.models.pyramid import Pyramid
from seglab.models.timm_classifier import TimmClassifier
from seglab.models.vit import PlainViT

GIVES_MASKS: dict[Any, bool] = {EncoderDecoder: True, Pyramid: True, TimmClassifier: False}
USUAL_MULTIPLE = 32


@lru_cache(maxsize=32)
def try_model(node: str, has_masks: bool, size: Size | None = None) -> None:
    """Build a shipped model once, to find its faults now. Of a user's, check only the keys.

    `node` is the group as JSON. `size` is that of evaluation's inputs; None is whole images.
    """
    options = json.loads(node)
    target = _model_target(options.get(TARGET))
    if target in (*GIVES_MASKS, PlainViT):
        model = build_model(options, has_masks, channels=3, outputs=2, download=False)
        if target in GIVES_MASKS:
            check_input_size(model, options.get("encoder") or options["name"], size)
    else:
        check_option_names(target, options, "model", TARGET, "size_multiple", "freeze")


def build_model(
    node: dict[str, Any], has_masks: bool, channels: int, outputs: int, download: bool
) -> Adapter:
    """The model of the `model` group, from `channels` input channels to `outputs` logits."""
    options = plain(node)
    target = _model_target(options.pop(TARGET, None))
    if GIVES_MASKS.get(target, has_masks) != has_masks:
        task, fix = ("segmentation", "unet") if has_masks else ("classification", "timm")
        raise ConfigError(
            f"model: this one is not for {task}, which the data set is. Use model={fix}."
        )
    multiple, frozen = options.pop("size_multiple", None), options.pop("freeze", None)
    if frozen is not None and "freeze" in inspect.signature(target).parameters:
        options["freeze"], frozen = frozen, None
    if target is PlainViT:
        options["segments"] = has_masks
    net = build_network(target, options, channels, outputs, download)
    # A class names its head itself, but a library's factory cannot.
    head = () if inspect.isclass(target) or head_parameters(net) else usual_head(net)
    model = _adapted(net, has_masks, multiple, head)
    if frozen:
        model.freeze(str(frozen))
    return model


def restore_model(checkpoint: Checkpoint, trusted: bool = False) -> nn.Module:
    """A checkpoint's model with its weights, in evaluation mode. Nothing is downloaded.

    Unless `trusted`, it may name only modules, and take only the memory that the weights justify.
    """
    node, has_masks = checkpoint.config["model"], checkpoint.has_masks
    for path in () if trusted else targets_in(node):
        if not _is_module_class(import_target(path, "The checkpoint's model")):
            raise ConfigError(
                f"The checkpoint's model: '{path}' must be a subclass of torch.nn.Module, "
                "unless you add trust=true."
            )
    one_logit = checkpoint.config["loss"].get("mask_format") == "bce"
    outputs = 1 if one_logit else checkpoint.labels.num_classes
    budget = nullcontext() if trusted else memory_for(checkpoint.weights)
    described = trusted and is_from_transformers(_model_target(node.get(TARGET)))
    with torch.random.fork_rng(devices=[]), budget:
        if described and (description := stored_description(checkpoint.weights)):
            net = network_from_description(description)
            model = _adapted(net, has_masks, node.get("size_multiple"), ())
        else:
            model = build_model(node, has_masks, checkpoint.input_channels, outputs, False)
    try:
        model.load_state_dict(dict(checkpoint.weights))  # without any attributes of the pickle's
    except RuntimeError as error:
        raise SeglabError(
            f"The checkpoint's weights do not fit {node[TARGET]} as it is now: "
            f"{str(error).splitlines()[1].strip()[:200]}\n"
            "Use the code and package versions that its run.json lists."
        ) from error
    return model.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def _adapted(net: nn.Module, has_masks: bool, multiple: Any, head: tuple[str, ...]) -> Adapter:
    if not has_masks:
        return ClassifierAdapter(net, head)
    needed = net.size_multiple if isinstance(net, EncoderDecoder | PlainViT | Pyramid) else 1
    if multiple is None:
        multiple = needed if needed > 1 else USUAL_MULTIPLE
    if not isinstance(multiple, int) or multiple < 1:
        raise ConfigError(f"model.size_multiple must be 1 or more, not {multiple!r}.")
    return Padded(net, math.lcm(multiple, needed), head)


def _model_target(path: str | None) -> Callable[..., Any]:
    target = import_target(str(path), "model")
    if inspect.isclass(target) and not _is_module_class(target):
        raise ConfigError(
            f"model: '{path}' must be a subclass of torch.nn.Module, or a function that makes one."
        )
    return target


def _is_module_class(target: Any) -> bool:
    return inspect.isclass(target) and issubclass(target, nn.Module)
