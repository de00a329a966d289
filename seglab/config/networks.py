"""Calling a model's `_target_` in its library's way: what is filled in, and what would download."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from seglab.config.build import TARGET, construct, import_target
from seglab.core.errors import ConfigError, SeglabError, suggest
from seglab.models.creation import first_line
from seglab.models.huggingface import TransformersModel, is_from_transformers
from seglab.models.initial_weights import matching_weights

Target = Callable[..., Any]
Options = dict[str, Any]

CHANNEL_ARGUMENTS = ("in_channels", "in_chans")
CLASS_ARGUMENTS = ("num_classes", "classes", "out_channels", "num_labels")
NO_DOWNLOAD = {"pretrained": False, "encoder_weights": None, "weights_backbone": None}
RESCALING_INPUT = ("googlenet", "inception_v3")
"""torchvision's models whose pretrained weights need `transform_input`."""


def build_network(
    target: Target, options: Options, channels: int, outputs: int, download: bool
) -> nn.Module:
    """The module that a class or function makes, from `channels` channels to `outputs` logits."""
    try:
        if is_from_transformers(target):
            net = _from_transformers(target, options, channels, outputs)
        elif _library(target) == "torchvision" and not inspect.isclass(target):
            net = _from_torchvision(target, options, channels, outputs, download)
        else:
            net = construct(target, _filled(target, options, channels, outputs, download), "model")
    except OSError as error:
        raise SeglabError(
            f"model: could not get its pretrained weights: {first_line(error)}\n"
            "Check their name, and run once where they can be downloaded. To train without them, "
            "switch them off, as +model.weights_backbone=null does for torchvision's segmenters."
        ) from error
    if not isinstance(net, nn.Module):
        raise ConfigError(f"model.{TARGET} must give a torch.nn.Module, not {type(net).__name__}.")
    if not net.training:  # As pretrained models often arrive. Lightning would leave them so.
        net.train()
    return TransformersModel(net) if is_from_transformers(type(net)) else net


def network_from_description(description: dict[str, Any]) -> nn.Module:
    """A transformers model from the class and config in its checkpoint, with no download."""
    kind: Any = import_target(description["class"], "The checkpoint's model")
    return TransformersModel(kind(kind.config_class.from_dict(description["config"])))


def check_option_names(target: Target, options: Options, key: str, *more: str) -> None:
    """Refuse an option that the signature lacks, without calling the target."""
    if not _takes_any(target):
        known = {*inspect.signature(target).parameters, *more}
        for name in sorted(options.keys() - known):
            raise ConfigError(f"{key}.{name} is not an option. {suggest(name, known)}")


def _filled(
    target: Target, options: Options, channels: int, outputs: int, download: bool
) -> Options:
    names, defaults = set(inspect.signature(target).parameters), {}
    off: Options = dict(NO_DOWNLOAD)
    if not inspect.isclass(target):  # A class's `weights` and `**kwargs` could be anything.
        off["weights"] = None
        if _takes_any(target) and not names & set(CLASS_ARGUMENTS):
            names |= {"num_classes", *options}
        if _library(target) == "timm":
            names.add("in_chans")
            off["checkpoint_path"] = None
    for choices, value in ((CHANNEL_ARGUMENTS, channels), (CLASS_ARGUMENTS, outputs)):
        if name := next((name for name in choices if name in names), None):
            defaults[name] = value
    return defaults | options | {name: off[name] for name in names & off.keys() if not download}


def _from_torchvision(
    target: Target, options: Options, channels: int, outputs: int, download: bool
) -> nn.Module:
    if channels != 3:
        raise ConfigError(
            f"model: torchvision's models take 3 channels, and the data has {channels}. "
            "Set dataset.channels=3, or use one of seglab's models."
        )
    weights = options.get("weights")
    if weights and target.__name__ in RESCALING_INPUT:
        options = {"transform_input": True, **options}
    # Given weights, torchvision insists on their classes. So they are copied over from a twin.
    filled = _filled(target, options, channels, outputs, download and not weights)
    net = construct(target, filled, "model")
    if weights and download:
        try:
            twin = target(weights=weights)
        except KeyError:
            raise ConfigError(f"model.weights: there are no '{weights}'. Try DEFAULT.") from None
        net.load_state_dict(matching_weights(twin.state_dict(), net.state_dict()), strict=False)
    return net


def _from_transformers(target: Target, options: Options, channels: int, outputs: int) -> nn.Module:
    sizes = {"num_labels": outputs, **({} if channels == 3 else {"num_channels": channels})}
    if isinstance(config := options.get("config"), dict):
        options = {**options, "config": sizes | config}
    elif target.__name__ == "from_pretrained":
        options = sizes | options
    if target.__name__ == "from_pretrained":
        if "pretrained_model_name_or_path" not in options:
            raise ConfigError("Add +model.pretrained_model_name_or_path=NAME, or a folder.")
        options = {"ignore_mismatched_sizes": True, **options}
    return _call(target, options, "model")


def _call(target: Target, options: Options, key: str) -> Any:
    """The library's configs take more than their signatures say, so `construct` would refuse."""
    options = dict(options)
    for name, value in options.items():
        if isinstance(value, dict) and TARGET in value:
            inner, given = import_target(value[TARGET], f"{key}.{name}"), dict(value)
            del given[TARGET]
            check_option_names(inner, given, f"{key}.{name}", "num_labels", "out_features")
            options[name] = _call(inner, given, f"{key}.{name}")
    # The `Auto` classes take the name by position only.
    name_first = [options.pop(n) for n in ("pretrained_model_name_or_path",) if n in options]
    try:
        return target(*name_first, **options)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {first_line(error)}") from error


def _takes_any(target: Target) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


def _library(target: Target) -> str:
    return str(getattr(target, "__module__", "")).partition(".")[0]
