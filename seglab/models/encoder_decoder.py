"""A wrapper for the architectures of segmentation-models-pytorch, such as UNet and FPN."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from seglab.core.errors import ConfigError, suggest
from seglab.models.creation import create_network, suggest_name

# seglab sets these from the data, or they would stop the model from returning plain logits.
RESERVED_OPTIONS = {"encoder_name", "encoder_weights", "classes", "activation", "aux_params"}
OWN_OPTIONS = {"architecture", "encoder", "pretrained", "freeze", "size_multiple", "num_classes"}
TIMM_OPTIONS = {"drop_path_rate", "img_size", "strict_img_size", "dynamic_img_size"}
COARSEST_STRIDE = 32


class EncoderDecoder(nn.Module):
    """A segmentation-models-pytorch model, such as UNet, with a built-in or timm `encoder`.

    `pretrained` downloads the encoder's weights. Other options go to the architecture's class.
    """

    def __init__(
        self,
        architecture: str,
        encoder: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        **options: Any,
    ) -> None:
        super().__init__()
        network, name = smp_architecture(architecture, options), smp_encoder_name(encoder)
        if name.startswith("tu-swin"):  # By default Swin accepts only its pretraining size.
            options.setdefault("strict_img_size", False)
        options |= {"encoder_name": name, "in_channels": in_channels, "classes": num_classes}
        weights = True if name.startswith("tu-") else "imagenet"

        def make(download: bool) -> nn.Module:
            return network(encoder_weights=weights if download else None, **options)

        self.net = create_network(make, encoder, pretrained, "For a plain ViT, use model=dinov2.")
        # MaxViT's attention windows must tile the coarsest features exactly.
        windows = [side for part in self.modules() for side in getattr(part, "partition_size", ())]
        self.size_multiple = COARSEST_STRIDE * math.lcm(*windows) if windows else 1

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.net.decoder.parameters()
        yield from self.net.segmentation_head.parameters()


def smp_encoder_name(encoder: str) -> str:
    """Validate an encoder's name, and return it as segmentation-models-pytorch spells it."""
    import timm

    if timm.is_model(name := encoder.removeprefix("tu-")):
        return f"tu-{name}"
    from segmentation_models_pytorch.encoders import get_encoder_names

    if encoder in get_encoder_names():
        return encoder
    hint = suggest_name(name, [*timm.list_models(), *get_encoder_names()])
    raise ConfigError(f"There is no encoder '{encoder}'. {hint}")


def smp_architecture(architecture: str, options: Collection[str]) -> Any:
    """Return the model class for a name such as `unet`. Raise for an unknown name or option."""
    import segmentation_models_pytorch as smp

    classes, name = smp.MODEL_ARCHITECTURES_MAPPING, architecture.lower()
    if name not in classes:
        raise ConfigError(f"There is no architecture '{architecture}'. {suggest(name, classes)}")
    known = set(inspect.signature(classes[name]).parameters) - RESERVED_OPTIONS - {"kwargs"}
    known |= OWN_OPTIONS | TIMM_OPTIONS
    for key in set(options) - known:
        raise ConfigError(f"This model has no option '{key}'. {suggest(key, known)}")
    return classes[name]
