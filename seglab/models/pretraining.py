"""How a model's pretrained weights expect their images.

Hydra's plugin imports this module, so it loads a library only once it has weights to look up.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TIMM_KEYS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
CENTRED_SMP_ENCODERS = ("inceptionv4", "inceptionresnetv2", "xception")


def preprocessing_of(model: Mapping[Any, Any], channels: int, may_fetch: bool) -> dict[str, Any]:
    """What is known of `mean`, `std`, `crop_pct`, `crop_mode` and `interpolation`.

    `model` is the config's group. ImageNet's statistics are left out, being the default.
    """
    found = dict(_published(model, may_fetch))
    for key, usual in IMAGENET.items():
        values = tuple(found.pop(key, None) or usual)
        if len(set(values)) == 1:
            found[key] = values[0]
        elif values != usual:
            own = values if channels >= len(values) else ()
            found[key] = [*own, *[sum(values) / len(values)] * (channels - len(own))]
    if "crop_pct" in found:
        found["crop_pct"] = min(found["crop_pct"], 1.0)
    if found.get("crop_mode") != "squash":
        found.pop("crop_mode", None)
    return found


def _published(model: Mapping[Any, Any], may_fetch: bool) -> Mapping[str, Any]:
    target = str(model.get("_target_"))
    if target.startswith(("seglab.", "timm.")) and model.get("pretrained"):
        return _of_encoder(
            str(model.get("encoder") or model.get("name") or model.get("model_name"))
        )
    if target.startswith("segmentation_models_pytorch.") and model.get("encoder_weights", True):
        name = str(model.get("encoder_name"))
        return _of_encoder(name) if name.startswith(("tu-", *CENTRED_SMP_ENCODERS)) else {}
    if target.endswith(".from_pretrained") and may_fetch:
        return _of_transformers(str(model.get("pretrained_model_name_or_path")))
    return {}


@lru_cache
def _of_encoder(name: str) -> Mapping[str, Any]:
    if name in CENTRED_SMP_ENCODERS:
        return {"mean": (0.5,), "std": (0.5,)}
    import timm

    try:
        config = timm.get_pretrained_cfg(name.removeprefix("tu-"))
    except RuntimeError:  # A wrong tag, which building the model explains.
        return {}
    return {key: getattr(config, key) for key in TIMM_KEYS} if config else {}


@lru_cache
def _of_transformers(name: str) -> Mapping[str, Any]:
    from transformers import ImageProcessingMixin

    try:
        config, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:  # It has none; or it cannot be fetched, which building the model explains.
        return {}
    return {"mean": config.get("image_mean"), "std": config.get("image_std")}
