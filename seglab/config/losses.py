"""Builds the loss from the `loss` config. `_target_` may name any loss module or function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from seglab.config.build import TARGET, construct, convert, split_target
from seglab.core.errors import ConfigError
from seglab.data.collate import MaskFormat
from seglab.training.losses import CustomLoss, Loss, LossFunction

IGNORE_INDEX = -100
"""PyTorch's default `ignore_index`, which is never a valid class index."""
FORMAT_BY_MODE: dict[str, MaskFormat] = {"binary": "bce", "multilabel": "multilabel_bce"}
"""Maps the `mode` of a segmentation-models-pytorch loss to the mask format that it expects."""
SIGMOID_LOSSES = {
    *("BCEWithLogitsLoss", "SoftBCEWithLogitsLoss", "binary_cross_entropy_with_logits"),
    *("MultiLabelSoftMarginLoss", "multilabel_soft_margin_loss", "sigmoid_focal_loss"),
}
FOR_LOGITS: dict[Any, str] = {
    nn.BCELoss: "BCEWithLogitsLoss",
    nn.functional.binary_cross_entropy: "BCEWithLogitsLoss",
    nn.NLLLoss: "CrossEntropyLoss",
    nn.functional.nll_loss: "CrossEntropyLoss",
}
"""Maps each loss that expects probabilities or log-probabilities to its equivalent for logits."""


def build_loss(node: dict[str, Any]) -> Loss:
    target, options = split_target(node, "loss")
    form = mask_format(node)
    if inspect.isclass(target) and issubclass(target, Loss):
        return construct(target, {**options, "mask_format": form}, "loss")
    options.pop("mask_format", None)
    return _custom_loss(target, options, form)


def mask_format(node: Mapping[str, Any]) -> MaskFormat:
    """Return the target encoding that the configured loss needs, such as indices or one-hot.

    `loss.mask_format` gives it. If that is unset, it is inferred from the loss's `_target_`.
    """
    form = node.get("mask_format")
    if form is None and TARGET in node:
        target, options = split_target(node, "loss")
        usual = "multilabel_bce" if _is_sigmoid(target) else None
        form = getattr(target, "mask_format", FORMAT_BY_MODE.get(str(options.get("mode")), usual))
    return convert(form or "ssce", MaskFormat, "loss.mask_format")


def _custom_loss(target: Callable[..., Any], options: dict[str, Any], form: MaskFormat) -> Loss:
    if target in FOR_LOGITS:
        raise ConfigError(
            f"loss.{TARGET}: {target.__name__} does not take logits, which models give. "
            f"Use loss.{TARGET}=torch.nn.{FOR_LOGITS[target]}."
        )
    parameters, is_sigmoid = inspect.signature(target).parameters, _is_sigmoid(target)
    ignore_index = None
    # Libraries disagree on how a one-hot target marks ignored pixels.
    if "ignore_index" in parameters and form != "multilabel_bce":
        if options.get("ignore_index") is None:
            options["ignore_index"] = IGNORE_INDEX
        ignore_index = convert(options["ignore_index"], int, "loss.ignore_index")
    tensors = {
        name: torch.tensor(value, dtype=torch.float32 if "weight" in name else None)
        for name, value in options.items()
        if name in parameters and _is_for_tensor(value, parameters[name])
    }
    if inspect.isclass(target):
        with torch.random.fork_rng(devices=[]):  # The run's seed is not yet set.
            torch.default_generator.manual_seed(0)
            built: Any = construct(target, options, "loss", **tensors)
        function = built if isinstance(built, nn.Module) else LossFunction(built, {})
    else:
        options = convert(options, dict[str, Any], "loss") | tensors
        try:
            inspect.signature(target).bind("logits", "target", **options)
        except TypeError as error:
            raise ConfigError(
                f"loss: the function is called with the logits, the target and the keys of `loss` "
                f"({', '.join(options) or 'none'}), but: {error}."
            ) from None
        function = LossFunction(target, options)
    return CustomLoss(
        function=function, mask_format=form, ignore_index=ignore_index, classes_last=is_sigmoid
    )


def _is_sigmoid(target: Callable[..., Any]) -> bool:
    kinds = getattr(target, "__mro__", [target])
    return any(getattr(kind, "__name__", "") in SIGMOID_LOSSES for kind in kinds)


def _is_for_tensor(value: Any, parameter: inspect.Parameter) -> bool:
    """Whether a loss argument, such as class weights, is a list of numbers to pass as a tensor."""
    is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    annotation = parameter.annotation
    return is_numbers and (annotation is parameter.empty or "Tensor" in str(annotation))
