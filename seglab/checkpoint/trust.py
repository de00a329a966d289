"""Checking a checkpoint before it is built: its structure and, if untrusted, an allow-list.

The allow-list stops the saved config from running code, reaching the network or writing files.
Absurdly large sizes are refused too, but time and memory are not limited. See docs/checkpoints.md.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from operator import getitem
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from seglab.checkpoint.format import Checkpoint
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.task_kinds import TASK_KINDS
from seglab.datasets.demo import Synthetic
from seglab.transforms.builtin import TRANSFORMS, current_path

Key = tuple[Any, ...]
"""The path to a value in a nested config, such as `("model", "widths", 0)`."""

TARGET = "_target_"
MAX_DEPTH = 24
MAX_MASK_VALUE = 2**16 - 1
HYDRA_KEYS = ("defaults", "hydra")
VALUE_TYPES: dict[Key, Any] = {
    ("dataset", TARGET): str,
    ("dataset", "task"): str | None,
    ("dataset", "suggested"): dict | None,
    ("model", TARGET): str,
    ("transforms", "train"): dict,
    ("transforms", "eval"): dict,
    ("transforms", "preset"): str | None,
    ("tiling", "mode"): str,
    ("loss", "mask_format"): str | None,
}

DATASETS = (
    *("Cityscapes", "ClassificationData", "Coco", "Demo", "DemoClassification", "Labelme"),
    *("Cvat", "GeoJson", "LabelStudio", "Layers", "Pairs", "RunLengths", "TFRecords", "Yolo"),
)
MODELS = ("CerebrasUNet", "EncoderDecoder", "PlainViT", "Pyramid", "TimmClassifier")
# Not allowed: transforms that accept code or tensors, enlarge by a factor or return several images.
TORCHVISION_TRANSFORMS = (
    *("Compose", "RandomApply", "RandomChoice", "RandomOrder"),
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"),
    *("CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "Resize", "RandomResize"),
    *("ElasticTransform", "RandomAffine", "RandomPerspective", "RandomRotation"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomShortestSize", "RandomErasing"),
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "Grayscale", "JPEG", "RGB"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomChannelPermutation"),
    *("RandomEqualize", "RandomGrayscale", "RandomInvert", "RandomPhotometricDistort"),
    *("RandomPosterize", "RandomSolarize", "Normalize", "ConvertImageDtype", "Identity"),
    *("PILToTensor", "ToDtype", "ToImage", "ToPILImage", "ToPureTensor", "ToTensor"),
)
ALLOWED_TARGETS = {
    "dataset": {f"seglab.parts.{name}" for name in DATASETS},
    "model": {f"seglab.parts.{name}" for name in MODELS}
    | {
        f"torch.nn{module}.{name}"
        for module in ("", ".modules", ".modules.conv")
        for name in ("Conv2d", "ConvTranspose2d")
    },
    "transforms": {f"{kind.__module__}.{kind.__name__}" for kind in TRANSFORMS.values()}
    | {
        f"torchvision.transforms{module}.{name}"
        for module in ("", ".transforms", ".v2")
        for name in TORCHVISION_TRANSFORMS
    },
}
# Two models forward their options to a library, where unlisted options can name a file or URL.
MODEL_OPTIONS = {
    # seglab's own
    *("architecture", "encoder", "name", "pretrained", "freeze", "remember", "size_multiple"),
    *("in_channels", "num_classes", "widths", "groups", "freeze_depthwise"),
    *("vit", "vit_scale", "vit_lr_factor"),
    # timm
    *("img_size", "strict_img_size", "dynamic_img_size", "dynamic_img_pad", "output_stride"),
    *("global_pool", "act_layer", "norm_layer", "class_token", "fc_norm", "qkv_bias", "exportable"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "attn_drop_rate", "proj_drop_rate"),
    *("pos_drop_rate", "patch_drop_rate", "bn_momentum", "bn_eps", "zero_init_last"),
    *("init_values", "ls_init_value", "head_init_scale"),
    # segmentation-models-pytorch, and the keys inside its decoder_use_norm
    *("encoder_depth", "encoder_output_indices", "encoder_output_stride", "upsampling"),
    *("decoder_attention_type", "decoder_interpolation", "decoder_merge_policy", "decoder_readout"),
    *("decoder_channels", "decoder_pab_channels", "decoder_pyramid_channels", "psp_out_channels"),
    *("decoder_segmentation_channels", "decoder_intermediate_channels", "decoder_fusion_channels"),
    *("decoder_dropout", "decoder_aspp_dropout", "psp_dropout", "decoder_aspp_separable"),
    *("decoder_atrous_rates", "decoder_use_norm"),
    *("type", "eps", "momentum", "affine", "track_running_stats"),
    # torch's convolutions
    *("out_channels", "kernel_size", "stride", "dilation", "bias"),
    *("padding", "padding_mode", "output_padding"),
}
INTERNAL_DATASET_OPTIONS = ("fields", "output_dir", "disk_cache")
"""Dataset options that only seglab may set. The other options only describe what to read."""
INSTALLED_PACKAGES = ("seglab.", "torchvision.transforms.", "torch.nn.")

PLAIN_NAME = re.compile(r"(\w[\w.-]{0,127})?", re.ASCII)
"""Matches a bare name such as `resnet18`, but not a path, a URL or an `hf-hub:` source."""
NETWORK_SHARE = re.compile(r"[\\/]{2}[^\\/]")
"""Matches a path such as `//host/share`. Merely accessing it makes Windows contact the host."""
CLASS_NAME = re.compile(r"[^\x00-\x08\x0b-\x1f\x7f-\x9f]{0,1000}")

MAX_SIZE, MAX_CHANNELS, MAX_CLASSES = 8192, 512, 25_000
MAX_VALUES, MAX_CHARACTERS = 60_000, 2_000_000
MAX_PATTERN_LENGTH = 200
MAX_DEMO_PIXELS = 2**29
MODEL_BYTES_PER_FILE_BYTE, SPARE_MODEL_BYTES = 4, 2 * 2**30
"""An untrusted model's parameters may occupy this multiple of its file's size, plus spare bytes.

The margin allows for layers that libraries build twice, or build and then discard.
"""
BOUNDS = {
    **dict.fromkeys(("size", "min_size", "max_size", "output_size", "crop_size"), MAX_SIZE),
    **dict.fromkeys(("eval_resize", "groundtruth_padded_size", "image_shape"), MAX_SIZE),
    "shorter_side": MAX_SIZE,
    **dict.fromkeys(("max_image_shape", "padding", "kernel_size", "stride"), MAX_SIZE),
    **dict.fromkeys(("channels", "channel_files", "in_channels", "num_channels"), MAX_CHANNELS),
    **dict.fromkeys(("num_classes", "out_channels", "class_indexing"), MAX_CLASSES),
    **dict.fromkeys(("train_samples", "val_samples"), 10_000),
    "max_pixels": 2**32,
}
"""The largest value that an untrusted checkpoint may set for each option, by the option's name.

The limits apply in every config section. Model options that are not listed may go up to `MAX_SIZE`.
"""


def validate_contents(checkpoint: Checkpoint, sections: Collection[str], trusted: bool) -> None:
    """Raise if a checkpoint is malformed, or if an untrusted one has an oversized config.

    `sections` names the top-level config keys to check. Call this before reading those keys.
    """
    _validate_structure(checkpoint, sections)
    for section in sections:
        # A small pickle can refer to one list countless times, so stop counting at the limit.
        characters = 0
        for count, (key, value) in enumerate(leaves(checkpoint.config[section], (section,))):
            characters += len(f"{key[-1]}{value}")
            if not trusted and (count >= MAX_VALUES or characters > MAX_CHARACTERS):
                limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
                _refuse((section,), f"holds more than {limits}")


def validate_untrusted(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """Raise if an untrusted checkpoint's config has a value that is unsafe, such as custom code.

    `config` is that config with the user's overrides applied. The user's own values are always
    allowed. Returns a copy of the checkpoint without its unsafe dataset options.
    """
    labels, dataset = checkpoint.labels, checkpoint.config["dataset"]
    if checkpoint.input_channels > MAX_CHANNELS:
        _refuse(("input_channels",), f"is above the limit of {MAX_CHANNELS}")
    if labels.num_classes > MAX_CLASSES:
        _refuse(("labels",), f"have more than {MAX_CLASSES:,} classes")
    if not all(map(CLASS_NAME.fullmatch, (labels.name, *labels.names))):
        _refuse(("labels",), "have a name with control characters, or longer than 1,000")
    saved = dict(leaves({section: checkpoint.config[section] for section in config}, ()))
    used = dict(leaves(dict(config), ()))
    for key, reason in find_violations(config).items():
        if key in saved and repr(saved[key]) == repr(used[key]):  # NaN does not equal itself.
            _refuse(key, reason)
    if min(_demo_pixels(dataset), _demo_pixels(config["dataset"])) > MAX_DEMO_PIXELS:
        _refuse(("dataset", "size"), f"times its samples is more than {MAX_DEMO_PIXELS:,} pixels")
    return without_unsafe_options(checkpoint)


def without_unsafe_options(checkpoint: Checkpoint) -> Checkpoint:
    """Copy a checkpoint, dropping dataset options that need `trust=true` or contain `${...}`.

    Even if the user chooses another dataset, seglab reads these options to recover the run's
    train/val split, so they must be safe.
    """
    dataset = checkpoint.config["dataset"]
    unsafe = {key[1] for key in find_violations({"dataset": dataset})}
    safe = {name: x for name, x in dataset.items() if name not in unsafe and "${" not in repr(x)}
    return dataclasses.replace(checkpoint, config={**checkpoint.config, "dataset": safe})


@contextmanager
def model_size_limit(file: Path, trusted: bool) -> Iterator[None]:
    """Raise if an untrusted model built in this context is far larger than its checkpoint `file`.

    Parameters are counted before they are initialised, so the error comes before memory fills up.
    """
    bytes_left = MODEL_BYTES_PER_FILE_BYTE * file.stat().st_size + SPARE_MODEL_BYTES

    def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        nonlocal bytes_left
        bytes_left -= 0 if trusted else parameter.nbytes
        if bytes_left < 0:
            raise MemoryError

    try:
        with nn.modules.module.register_module_parameter_registration_hook(count):
            yield
    finally:  # The code that builds the model may have replaced the MemoryError.
        if bytes_left < 0:
            _refuse(("model",), "is far larger than the weights in its file")


def skipped_transforms(checkpoint: Checkpoint, trusted: bool) -> Iterator[str]:
    """Yield the names of the checkpoint's training transforms that inference should not build.

    Custom transforms are skipped. So are unsafe ones, unless the checkpoint is `trusted`.
    """
    if checkpoint.config["tiling"]["mode"] == "on":  # The transforms set a tiled image's size.
        return
    for name, transform in checkpoint.config["transforms"]["train"].items():
        targets = [str(value) for key, value in leaves(transform, ()) if TARGET in key]
        if not all(target.startswith(INSTALLED_PACKAGES) for target in targets):
            yield name
        elif name == "normalize" and not (isinstance(transform, dict) and TARGET in transform):
            continue  # Evaluation uses its mean and standard deviation.
        elif not trusted and find_violations({"transforms": {"train": {name: transform}}}):
            yield name


def find_violations(config: Mapping[str, Any]) -> dict[Key, str]:
    """Return `{key path: reason}` for each config value that is allowed only with `trust=true`."""
    found = {}
    # A `_target_` is reported first, since it explains why the options beside it are unknown.
    for key, value in sorted(leaves(dict(config), ()), key=lambda leaf: TARGET not in leaf[0]):
        is_set = value is not None or TARGET in key
        if is_set and len(key) > 1 and (reason := _violation(config, key, value)):
            found[key] = reason
    return found


def leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Yield `(key path, value)` for each scalar and each empty container in a nested config.

    `key` is the path of `node` itself. Raises an error if a list contains itself, or if a value is
    anything but a number, string, None, list, tuple or dict.
    """
    _require(len(key) <= MAX_DEPTH, key[:3], f"is nested more than {MAX_DEPTH} deep")
    # Not `isinstance`: a pickled OrderedDict can replace its `items` method to hide its content.
    if type(node) not in (dict, list, tuple):
        is_plain = isinstance(node, float | None) or _is_text_or_int(node)
        _require(is_plain, key, "is not a plain value")
        yield key, node
    elif not node:
        yield key, {} if isinstance(node, dict) else []
    else:
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            _require(_is_text_or_int(name), key, "has a key that is not text or an integer")
            yield from leaves(item, (*key, name))


def dotted(key: Key) -> str:
    """Format a key path as `a.b.c`, shortening long parts and escaping control characters."""
    return ".".join(f"{part!r:.80}".strip("'") for part in key)


def _validate_structure(checkpoint: Checkpoint, sections: Collection[str]) -> None:
    config, weights, labels = checkpoint.config, checkpoint.weights, checkpoint.labels
    _require(type(config) is dict, ("config",), "is not a mapping")
    for section in (*sections, "loss"):
        _require(type(config.get(section)) is dict, (section,), "is missing or not a mapping")
    for section in sections:
        for name in config[section]:
            belongs = isinstance(name, str) and name not in HYDRA_KEYS
            _require(belongs, (section, name), "does not belong there")
    for key, kind in VALUE_TYPES.items():
        value = config[key[0]].get(key[1])
        _require(isinstance(value, kind), key, "is missing or of the wrong type")
    counts = {"batch_size": config.get("batch_size"), "input_channels": checkpoint.input_channels}
    for name, count in counts.items():
        _require(type(count) is int and 0 < count < 2**63, (name,), "is not a number above 0")
    _require(checkpoint.task in list(TASK_KINDS), ("task",), "is unknown")
    are_tensors = isinstance(weights, dict) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()
    )
    _require(are_tensors, ("weights",), "are not tensors by name")
    # `load_checkpoint` has already checked the labels' types.
    classes, ignore = labels.num_classes, labels.ignore_label
    colours = [*labels.colours, *(colour for colour, _ in labels.stored_colours)]
    targets = {target for _, target in (*labels.stored_values, *labels.stored_colours)}
    valid = {
        "names": classes > 0,
        "ignore_label": ignore <= max(MAX_MASK_VALUE, classes),
        "colours": all(0 <= level <= 255 for colour in colours for level in colour),
        "stored_values": all(0 <= value <= MAX_MASK_VALUE for value, _ in labels.stored_values),
        "classes": targets <= {*range(classes), ignore},
        "void_class": labels.void_class in (None, *range(classes)),
    }
    for name, is_valid in valid.items():
        _require(is_valid, ("labels", name), "is not valid")


def _violation(config: Mapping[str, Any], key: Key, value: Any) -> str | None:
    """Return why a config value is unsafe (such as "names a network share"), or else None."""
    section, option, shown = key[0], key[1], f"{value!r:.80}"
    if TARGET in key:
        in_place = option in (("train", "eval") if section == "transforms" else (TARGET,))
        is_known = current_path(str(value)) in ALLOWED_TARGETS.get(section, ())
        is_allowed = in_place and is_known and key[-1] == TARGET
        return None if is_allowed else f"asks to import and run {shown}"
    if section == "model":
        if not all(isinstance(part, int) or part in MODEL_OPTIONS for part in key[1:]):
            return "is not an option that a checkpoint may set"
        if isinstance(value, str) and not PLAIN_NAME.fullmatch(value):
            return f"is {shown}, which is not a plain name"
    if section == "dataset":
        if option in INTERNAL_DATASET_OPTIONS:
            return "is not an option that a checkpoint may set"
        if option == "root" and not isinstance(config[section][option], str):
            return "is not a folder's name"
        if option == "group" and len(str(value)) > MAX_PATTERN_LENGTH:
            return f"is longer than {MAX_PATTERN_LENGTH} characters"
        if option not in ("classes", "group") and NETWORK_SHARE.match(str(value)):
            return "names a network share"
    default = MAX_SIZE if section == "model" else None
    limit = BOUNDS.get(option) or BOUNDS.get(_innermost_option(config, key), default)
    if limit and not _magnitude(value) <= limit:
        return f"is {shown}, and the limit is {limit:,}"
    return None


def _innermost_option(config: Mapping[str, Any], key: Key) -> str:
    """Return the last option name in a key path. An `_args_` index becomes its parameter's name."""
    at = max(index for index, part in enumerate(key) if isinstance(part, str))
    if key[at] == "_args_" and at + 1 < len(key):
        target = current_path(str(reduce(getitem, key[:at], config).get(TARGET)))
        module, _, name = target.rpartition(".")
        if target in ALLOWED_TARGETS["transforms"] and hasattr(import_module(module), name):
            names = inspect.signature(getattr(import_module(module), name)).parameters
            return dict(enumerate(names)).get(key[at + 1], "_args_")
    return key[at]


def _magnitude(value: Any) -> float:
    try:
        return abs(float(value))
    except (ValueError, TypeError):
        return 0


def _demo_pixels(dataset: Any) -> float:
    """Return how many pixels the synthetic demo dataset would generate with these options."""
    options = dataset if isinstance(dataset, dict) else {}
    train, val, size = (
        [_magnitude(value) for _, value in leaves(options.get(name, getattr(Synthetic, name)), ())]
        for name in ("train_samples", "val_samples", "size")
    )
    return sum(train + val) * math.prod(size)


def _refuse(key: Key, reason: str) -> NoReturn:
    raise ConfigError(
        f"The checkpoint's {dotted(key)} {reason}.\n"
        "If the checkpoint is your own, or you trust its author, add trust=true to allow that."
    )


def _is_text_or_int(value: Any) -> bool:
    if isinstance(value, str):
        return "\0" not in value
    return isinstance(value, int) and value.bit_length() <= 128


def _require(condition: bool, key: Key, problem: str) -> None:
    if not condition:
        raise SeglabError(
            f"The checkpoint is malformed: {dotted(key)} {problem}. "
            "Use one that `seglab train` wrote."
        )
