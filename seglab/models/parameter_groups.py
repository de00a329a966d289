"""Grouping a model's parameters into head, encoder and layers, for freezing and learning rates."""

from __future__ import annotations

import re

from torch import nn

from seglab.core.errors import ConfigError, suggest

ENCODER_NAMES = ("encoder", "backbone")
HEAD_NAMES = ("fc", "classifier", "aux_classifier", "head", "heads")
NUMBERED_LAYER = re.compile(
    r"(?:^|(?:^|\.)(?:s|_?blocks?|layers?|stages?|features|denseblock|backbone|encoder_layer"
    r"|patch_embed(?:dings)?)[._]?)(\d+)\."
)


def head_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return a model's head parameters, as declared by its modules' `head_parameters` methods."""
    methods = (getattr(module, "head_parameters", None) for module in model.modules())
    return {parameter for method in methods if method for parameter in method()}


def conventional_head(net: nn.Module) -> tuple[str, ...]:
    """Guess which submodules form a timm or torchvision network's head, and return their names."""
    if callable(classifier := getattr(net, "get_classifier", None)):
        head = classifier()
        return tuple(name for name, module in net.named_modules() if module is head)
    return tuple(name for name, _ in net.named_children() if name in HEAD_NAMES)


def encoder_parameters(model: nn.Module, key: str) -> dict[str, nn.Parameter]:
    """Return the parameters outside the head, or else of the encoder. Errors name `key`."""
    for module in model.modules():
        if callable(method := getattr(module, "head_parameters", None)) and (head := set(method())):
            return {name: x for name, x in module.named_parameters() if x not in head}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in ENCODER_NAMES:
            return dict(module.named_parameters())
    raise ConfigError(
        f"{key}: cannot tell which part of this model is its encoder. Call that submodule "
        "`encoder`, or give the model a `head_parameters` method."
    )


def parameters_of_part(adapter: nn.Module, part: str) -> list[nn.Parameter]:
    """Return the parameters of `part`, which is "encoder" or a submodule's name, for freezing."""
    if part == "encoder":
        return list(encoder_parameters(adapter, "model.freeze").values())
    modules = {re.sub(r"^(net(\.|$))+", "", name): x for name, x in adapter.named_modules()}
    if not part or part not in modules:
        known = {"encoder", *(name for name in modules if name and "." not in name)}
        raise ConfigError(f"model.freeze: there is no part '{part}'. {suggest(part, known)}")
    return list(modules[part].parameters())


def freeze_depthwise(model: nn.Module) -> None:
    """Freeze the depthwise convolutions. They hold few weights, but their gradient is slow."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
            layer.requires_grad_(False)


def layers_below_head(model: nn.Module) -> dict[nn.Parameter, int]:
    """Return each encoder parameter's distance from the head in layers, for layer-wise LR decay.

    The last block is at distance 1. Layers are identified by names such as `blocks.3` or `layer2`.
    A parameter with no number in its name joins the layer of the previous parameter.
    """
    encoder = encoder_parameters(model, "optimizer.layer_decay")
    vit = {name: encoder.pop(name) for name in list(encoder) if name.startswith("vit.encoder.")}
    return _distances(encoder) | (_distances(vit) if vit else {})


def _distances(parameters: dict[str, nn.Parameter]) -> dict[nn.Parameter, int]:
    numbers, number = {}, -1
    for name, parameter in parameters.items():
        if found := NUMBERED_LAYER.search(name):
            number = int(found[1])
        numbers[parameter] = number
    from_top = sorted(set(numbers.values()), reverse=True)
    if len(from_top) < 2:
        raise ConfigError(
            "optimizer.layer_decay: this encoder has no numbered blocks, layers or stages. "
            "Set it to null, and use optimizer.head_lr_factor."
        )
    return {parameter: from_top.index(number) + 1 for parameter, number in numbers.items()}
