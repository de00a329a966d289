"""Which models a checkpoint may name, and which of their options."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from seglab.config.build import TARGET
from seglab.config.trust.datasets import MOST_CHANNELS
from seglab.config.trust.objections import (
    Bounds,
    Violation,
    nested_targets,
    numbers,
    out_of_bounds,
    quote,
    unknown,
    wrong_kind,
)
from seglab.core.task_kinds import TASK_KINDS

KEY = ("model",)
WORD = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
"""A name that a library looks up in a table of its own: no path, address or `hf-hub:` source."""
LONGEST_LIST = 16
NORM_OPTIONS = ("type", "eps", "momentum", "affine", "track_running_stats")

SHARE, WIDTH, CLASSES = (
    (0, 1),
    (1, 8192),
    (1, max(kind.most_classes for kind in TASK_KINDS.values())),
)
# Each table maps an option to the bounds of its numbers, or to None if it is a word or a switch.
Options = Mapping[str, tuple[float, float] | None]
COMMON: Options = {"size_multiple": (1, 512), "freeze": None, "in_channels": (1, MOST_CHANNELS)}
TIMM_BACKBONE: Options = {
    **COMMON,
    **dict.fromkeys(("pretrained", "strict_img_size", "dynamic_img_size")),
    "num_classes": CLASSES,
    "drop_path_rate": SHARE,
    "img_size": (1, 4096),
}
CLASSIFIER: Options = {
    **TIMM_BACKBONE,
    **dict.fromkeys(("name", "global_pool", "dynamic_img_pad", "act_layer", "norm_layer")),
    **dict.fromkeys(("class_token", "fc_norm", "qkv_bias", "zero_init_last", "exportable")),
    **dict.fromkeys(("drop_rate", "drop_block_rate", "attn_drop_rate", "proj_drop_rate"), SHARE),
    **dict.fromkeys(("pos_drop_rate", "patch_drop_rate", "bn_momentum", "bn_eps"), SHARE),
    **dict.fromkeys(("init_values", "ls_init_value", "head_init_scale"), SHARE),
    "output_stride": (8, 32),
}
ENCODER_DECODER: Options = {
    **TIMM_BACKBONE,
    **dict.fromkeys(("architecture", "encoder", "decoder_attention_type", "decoder_use_norm")),
    **dict.fromkeys(("decoder_interpolation", "decoder_merge_policy", "decoder_readout")),
    **dict.fromkeys(("decoder_channels", "decoder_pab_channels", "psp_out_channels"), WIDTH),
    **dict.fromkeys(("decoder_pyramid_channels", "decoder_segmentation_channels"), WIDTH),
    **dict.fromkeys(("decoder_intermediate_channels", "decoder_fusion_channels"), WIDTH),
    **dict.fromkeys(("decoder_dropout", "decoder_aspp_dropout", "psp_dropout"), SHARE),
    "decoder_aspp_separable": None,
    "decoder_atrous_rates": (1, 256),
    "encoder_depth": (1, 8),
    "encoder_output_indices": (-64, 64),
    "encoder_output_stride": (8, 32),
    "upsampling": (1, 32),
}
VIT: Options = {
    **COMMON,
    **dict.fromkeys(("encoder", "pretrained", "remember")),
    "num_classes": CLASSES,
    "decoder_channels": WIDTH,
    "drop_path_rate": SHARE,
    "img_size": (1, 4096),
}
PYRAMID: Options = {
    **COMMON,
    **dict.fromkeys(("encoder", "pretrained")),
    "num_classes": CLASSES,
    "decoder_channels": WIDTH,
    "output_stride": (1, 4),
}
UNET: Options = {**COMMON, "num_classes": CLASSES, "widths": WIDTH, "groups": WIDTH}
CONVOLUTION: Options = {
    **COMMON,
    **dict.fromkeys(("bias", "padding_mode")),
    **dict.fromkeys(("kernel_size", "stride", "dilation"), (1, 64)),
    "out_channels": CLASSES,
    "groups": WIDTH,
    "padding": (0, 64),
}
ENLARGING_CONVOLUTION: Options = {**CONVOLUTION, "stride": (1, 4), "output_padding": (0, 4)}
TORCH_MODULES = ("torch.nn", "torch.nn.modules", "torch.nn.modules.conv")
MODELS: Mapping[str, Options] = {
    "seglab.parts.EncoderDecoder": ENCODER_DECODER,
    "seglab.parts.TimmClassifier": CLASSIFIER,
    "seglab.parts.Pyramid": PYRAMID,
    "seglab.parts.PlainViT": VIT,
    "seglab.parts.CerebrasUNet": UNET,
    **{f"{module}.Conv2d": CONVOLUTION for module in TORCH_MODULES},
    **{f"{module}.ConvTranspose2d": ENLARGING_CONVOLUTION for module in TORCH_MODULES},
}


def model_violations(options: Mapping[str, Any]) -> Iterator[Violation]:
    """What needs trust in the `model` section. Nothing is imported to find out."""
    allowed = MODELS.get(str(options.get(TARGET)))
    if allowed is None:
        yield wrong_kind(options, KEY, "one of seglab's models")
        allowed = {"size_multiple": COMMON["size_multiple"]}
    else:
        yield from unknown(options, {TARGET, *allowed}, KEY)
    yield from nested_targets(options, KEY)
    for name in filter(allowed.__contains__, options):
        yield from _value_objections(name, options[name], allowed[name])


def _value_objections(
    name: str, value: Any, bounds: tuple[float, float] | None
) -> Iterator[Violation]:
    if name == "decoder_use_norm" and isinstance(value, dict):
        yield from unknown(value, NORM_OPTIONS, (*KEY, name))
    elif name == "padding" and value in ("same", "valid"):
        return
    elif bounds is None:
        if not (isinstance(value, int | None) or value == "" or WORD.fullmatch(str(value))):
            yield Violation((*KEY, name), f"is {quote(value)}, which is not a plain name")
    elif isinstance(value, dict) or len(numbers(value)) > LONGEST_LIST:
        yield Violation((*KEY, name), f"is not a number, or a list of at most {LONGEST_LIST}")
    else:
        limits: Bounds = {name: bounds}
        yield from out_of_bounds({name: value}, limits, KEY)
