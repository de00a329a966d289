"""Looking up the image preprocessing that a model's pretrained weights expect.

The Hydra plugin imports this module, so timm and transformers are imported only when needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TIMM_KEYS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
CENTRED_SMP_ENCODERS = ("inceptionv4", "inceptionresnetv2", "xception")


def preprocessing_of(model: Mapping[Any, Any], channels: int, may_fetch: bool) -> dict[str, Any]:
    """Return the preprocessing that the pretrained weights of a `model` config expect.

    The keys are `mean`, `std`, `crop_pct`, `crop_mode` and `interpolation`. Unknown values are left
    out, as are ImageNet's mean and std, which are the defaults. `may_fetch` allows downloading a
    Hugging Face preprocessor config.
    """
    found = dict(_published_settings(model, may_fetch))
    for key, default in IMAGENET.items():
        values = tuple(found.pop(key, None) or default)
        if len(set(values)) == 1:
            found[key] = values[0]
        elif values != default:
            own = values if channels >= len(values) else ()
            found[key] = [*own, *[sum(values) / len(values)] * (channels - len(own))]
    if "crop_pct" in found:
        found["crop_pct"] = min(found["crop_pct"], 1.0)
    if found.get("crop_mode") != "squash":
        found.pop("crop_mode", None)
    return found


def _published_settings(model: Mapping[Any, Any], may_fetch: bool) -> Mapping[str, Any]:
    target = str(model.get("_target_"))
    if target.startswith(("seglab.", "timm.")) and model.get("pretrained"):
        return _encoder_settings(
            str(model.get("encoder") or model.get("name") or model.get("model_name"))
        )
    if target.startswith("segmentation_models_pytorch.") and model.get("encoder_weights", True):
        name = str(model.get("encoder_name"))
        return _encoder_settings(name) if name.startswith(("tu-", *CENTRED_SMP_ENCODERS)) else {}
    if target.endswith(".from_pretrained") and may_fetch:
        return _transformers_settings(str(model.get("pretrained_model_name_or_path")))
    return {}


@lru_cache
def _encoder_settings(name: str) -> Mapping[str, Any]:
    if name in CENTRED_SMP_ENCODERS:
        return {"mean": (0.5,), "std": (0.5,)}
    import timm

    try:
        config = timm.get_pretrained_cfg(name.removeprefix("tu-"))
    except RuntimeError:  # An unknown tag. Building the model reports it.
        return {}
    return {key: getattr(config, key) for key in TIMM_KEYS} if config else {}


@lru_cache
def _transformers_settings(name: str) -> Mapping[str, Any]:
    from transformers import ImageProcessingMixin

    try:
        config, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:  # The model has no such config, or a download failed, which is reported later.
        return {}
    return {"mean": config.get("image_mean"), "std": config.get("image_std")}
