"""Building a model from the `model` config group, or restoring it from a checkpoint."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import nn

from seglab.checkpoint.format import Checkpoint
from seglab.checkpoint.trust import leaves
from seglab.config.build import TARGET, check_keys, construct, convert, import_target, plain
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.sample import Size
from seglab.core.task_kinds import TaskKind
from seglab.models.adapters import Adapter, ClassifierAdapter, SegmenterAdapter
from seglab.models.creation import download_failure, first_line, timm_name, validate_input_size
from seglab.models.encoder_decoder import EncoderDecoder, smp_architecture, smp_encoder_name
from seglab.models.huggingface import TransformersModel, is_from_transformers, stored_description
from seglab.models.initial_weights import matching_weights
from seglab.models.parameter_groups import conventional_head, freeze_depthwise, head_parameters
from seglab.models.pyramid import Pyramid
from seglab.models.timm_classifier import TimmClassifier
from seglab.models.vit import PlainViT

Target = Callable[..., Any]
Options = dict[str, Any]

PREDICTS: dict[Any, str] = {EncoderDecoder: "mask", Pyramid: "mask", TimmClassifier: "label"}
"""Maps each built-in model that suits only one task to what it predicts: a mask or a label."""
SUGGESTED_MODELS = {"mask": ("segmentation", "unet"), "label": ("classification", "timm")}
DEFAULT_SIZE_MULTIPLE = 32
ADAPTER_OPTIONS = ("size_multiple", "freeze", "freeze_depthwise")
"""The keys of a `model` config that seglab applies to any network, after building it."""
CHANNEL_ARGUMENTS = ("in_channels", "in_chans")
CLASS_ARGUMENTS = ("num_classes", "classes", "out_channels", "num_labels")
NO_DOWNLOAD = {"pretrained": False, "encoder_weights": None, "weights_backbone": None}
NEED_TRANSFORM_INPUT = ("googlenet", "inception_v3")
"""torchvision's models whose pretrained weights need `transform_input=True`."""


def validate_model(node: Options, kind: TaskKind) -> None:
    """Check the `model` config's `_target_`, option names and encoder name, without building it."""
    target = _model_target(node, kind)
    check_keys(target, node, "model", TARGET, *ADAPTER_OPTIONS)
    try:
        if target is EncoderDecoder:
            smp_architecture(str(node.get("architecture")), node.keys() - {TARGET})
            smp_encoder_name(_encoder_name(node))
        elif target in (*PREDICTS, PlainViT):
            timm_name(_encoder_name(node))
    except ConfigError as error:
        raise ConfigError(f"model: {error}") from None


@lru_cache(maxsize=32)
def try_model(node: str, kind: TaskKind, size: Size | None = None) -> None:
    """Check a `model` config early: build a built-in model as a trial, or validate any other.

    `node` is the config as JSON. `size` is the evaluation input size, or None if that varies.
    """
    options = json.loads(node)
    if _model_target(options, kind) in (*PREDICTS, PlainViT):
        build_model(options, kind, channels=3, outputs=2, download=False, size=size or "any")
    else:
        validate_model(options, kind)


def build_model(
    node: Options,
    kind: TaskKind,
    channels: int,
    outputs: int,
    download: bool,
    size: Size | Literal["any"] | None = None,
) -> Adapter:
    """Build the model from its config, for `channels` input channels and `outputs` logits.

    Given the evaluation input `size`, raise ConfigError if a timm network cannot run at that size.
    """
    options = plain(node)
    target = _model_target(options, kind)
    del options[TARGET]
    multiple, frozen, depthwise = (options.pop(name, None) for name in ADAPTER_OPTIONS)
    if frozen is not None and "freeze" in inspect.signature(target).parameters:
        options["freeze"], frozen = frozen, None
    if target is PlainViT:
        options["segments"] = kind.target == "mask"
    net = _build_network(target, options, channels, outputs, download)
    # A class can define `head_parameters`, but a model from a library's function never does.
    head = () if inspect.isclass(target) or head_parameters(net) else conventional_head(net)
    model = _adapt(net, kind, multiple, head)
    if frozen:
        model.freeze(str(frozen))
    if convert(depthwise, bool | None, "model.freeze_depthwise"):
        freeze_depthwise(model)
    if size and target in PREDICTS:
        validate_input_size(model, _encoder_name(options), channels, size)
    return model


def restore_model(checkpoint: Checkpoint, trusted: bool = False) -> nn.Module:
    """Return a checkpoint's model with its weights, in evaluation mode. Nothing is downloaded.

    Unless it is `trusted`, the checkpoint's config may instantiate only `nn.Module` subclasses.
    """
    node, kind = checkpoint.config["model"], checkpoint.task_kind
    for key, path in () if trusted else leaves(node, ()):
        if TARGET in key and not _is_module_class(import_target(path, "The checkpoint's model")):
            raise ConfigError(
                f"The checkpoint's model: '{path}' must be a subclass of torch.nn.Module, "
                "unless you add trust=true."
            )
    one_logit = checkpoint.config["loss"].get("mask_format") == "bce"
    outputs = 1 if one_logit else checkpoint.labels.num_classes
    from_transformers = trusted and is_from_transformers(_model_target(node, kind))
    try:
        with torch.random.fork_rng(devices=[]):
            if from_transformers and (stored := stored_description(checkpoint.weights)):
                network: Any = import_target(stored["class"], "The checkpoint's model")
                net = TransformersModel(network(network.config_class.from_dict(stored["config"])))
                model = _adapt(net, kind, node.get("size_multiple"), ())
            else:
                model = build_model(node, kind, checkpoint.input_channels, outputs, download=False)
        model.load_state_dict(dict(checkpoint.weights))  # The copy drops pickled attributes.
    except RuntimeError as error:
        cause = str(error).split("\n\t")[:2][-1].strip()
        raise SeglabError(
            f"The checkpoint's weights do not fit {node[TARGET]} as it is now: {cause:.200}\n"
            "Use the code and package versions that its run.json lists."
        ) from error
    return model.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def _model_target(node: Options, kind: TaskKind) -> Target:
    """Import the `model` config's `_target_`, and check that it can make a model for this task."""
    target = import_target(path := str(node.get(TARGET)), "model")
    if inspect.isclass(target) and not _is_module_class(target):
        raise ConfigError(
            f"model: '{path}' must be a subclass of torch.nn.Module, or a function that makes one."
        )
    if PREDICTS.get(target, kind.target) != kind.target:
        task, fix = SUGGESTED_MODELS[kind.target]
        raise ConfigError(f"model: this one is not for {task}, the data's task. Use model={fix}.")
    return target


def _encoder_name(options: Options) -> str:
    return str(options.get("encoder") or options.get("name") or "")


def _adapt(net: nn.Module, kind: TaskKind, multiple: Any, head: tuple[str, ...]) -> Adapter:
    if kind.target == "label":
        return ClassifierAdapter(net, head)
    needed = net.size_multiple if isinstance(net, EncoderDecoder | PlainViT | Pyramid) else 1
    if multiple is None:
        multiple = needed if needed > 1 else DEFAULT_SIZE_MULTIPLE
    if not isinstance(multiple, int) or multiple < 1:
        raise ConfigError(f"model.size_multiple must be 1 or more, not {multiple!r}.")
    return SegmenterAdapter(net, math.lcm(multiple, needed), head)


def _build_network(
    target: Target, options: Options, channels: int, outputs: int, download: bool
) -> nn.Module:
    """Build a network, passing the channel and class counts the way that its library expects."""
    try:
        if is_from_transformers(target):
            net = _from_transformers(target, options, channels, outputs)
        elif _library(target) == "torchvision" and not inspect.isclass(target):
            net = _from_torchvision(target, options, channels, outputs, download)
        else:
            arguments = _arguments(target, options, channels, outputs, download)
            net = construct(target, arguments, "model")
    except OSError as error:
        raise SeglabError(
            f"model: could not get its pretrained weights: {download_failure(error)}\n"
            "Check their name. To train without them, switch them off, as "
            "+model.weights_backbone=null does for torchvision's segmenters."
        ) from error
    if not isinstance(net, nn.Module):
        raise ConfigError(f"model.{TARGET} must give a torch.nn.Module, not {type(net).__name__}.")
    if not net.training:  # Pretrained models often load in eval mode, which Lightning would keep.
        net.train()
    return TransformersModel(net) if is_from_transformers(type(net)) else net


def _arguments(
    target: Target, options: Options, channels: int, outputs: int, download: bool
) -> Options:
    """Return the arguments for a model's constructor: `options` and the channel and class counts.

    If `download` is false, arguments that would download pretrained weights are switched off.
    """
    parameters = inspect.signature(target).parameters
    names, defaults = set(parameters), {}
    off: Options = dict(NO_DOWNLOAD)
    if not inspect.isclass(target):  # A class's `weights` and `**kwargs` could mean anything.
        off["weights"] = None
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if takes_any and not names & set(CLASS_ARGUMENTS):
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
    if weights and target.__name__ in NEED_TRANSFORM_INPUT:
        options = {"transform_input": True, **options}
    # torchvision loads weights only with their own class count, so a second model supplies them.
    arguments = _arguments(target, options, channels, outputs, download and not weights)
    net = construct(target, arguments, "model")
    if weights and download:
        try:
            pretrained = target(weights=weights).state_dict()
        except KeyError:
            raise ConfigError(f"model.weights: there are no '{weights}'. Try DEFAULT.") from None
        net.load_state_dict(matching_weights(pretrained, net.state_dict()), strict=False)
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
    return _call_transformers(target, options, "model")


def _call_transformers(target: Target, options: Options, key: str) -> Any:
    """Call a Hugging Face class or function, allowing options that its signature does not list."""
    options = dict(options)
    for name, value in options.items():
        if isinstance(value, dict) and TARGET in value:
            inner, given = import_target(value[TARGET], f"{key}.{name}"), dict(value)
            del given[TARGET]
            check_keys(inner, given, f"{key}.{name}", "num_labels", "out_features")
            options[name] = _call_transformers(inner, given, f"{key}.{name}")
    # The `Auto` classes take the name by position only.
    name_first = [options.pop(n) for n in ("pretrained_model_name_or_path",) if n in options]
    try:
        return target(*name_first, **options)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {first_line(error)}") from error


def _is_module_class(target: Any) -> bool:
    return inspect.isclass(target) and issubclass(target, nn.Module)


def _library(target: Target) -> str:
    return str(getattr(target, "__module__", "")).partition(".")[0]
