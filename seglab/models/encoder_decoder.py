"""The architectures of segmentation-models-pytorch."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from seglab.core.errors import ConfigError, suggest
from seglab.models.creation import create_network, nearest_name

# Set by seglab from the data, or at odds with a model that returns plain logits.
RESERVED_OPTIONS = {"encoder_name", "encoder_weights", "classes", "activation", "aux_params"}
TIMM_OPTIONS = {"drop_path_rate", "img_size", "strict_img_size", "dynamic_img_size"}
COARSEST_STRIDE = 32


class EncoderDecoder(nn.Module):
    """A segmentation-models-pytorch architecture on any timm encoder, or on one of its own.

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
        import segmentation_models_pytorch as smp

        known = smp.MODEL_ARCHITECTURES_MAPPING
        if architecture.lower() not in known:
            hint = suggest(architecture.lower(), known)
            raise ConfigError(f"There is no architecture '{architecture}'. {hint}")
        network = known[architecture.lower()]
        _refuse_unknown(options, set(inspect.signature(network).parameters) - RESERVED_OPTIONS)
        name = _encoder_name(encoder)
        if name.startswith("tu-swin"):  # Otherwise it takes the size of its pretraining only.
            options.setdefault("strict_img_size", False)
        weights = True if name.startswith("tu-") else "imagenet"
        try:
            self.net = create_network(
                lambda download: network(
                    encoder_name=name,
                    encoder_weights=weights if download else None,
                    in_channels=in_channels,
                    classes=num_classes,
                    **options,
                ),
                encoder,
                pretrained,
            )
        except ConfigError as error:
            if "downsampling pattern" not in str(error):
                raise
            raise ConfigError(f"{error}\nFor a plain ViT, use model=dinov2.") from error
        # MaxViT's attention windows must tile the coarsest features exactly.
        windows = [side for part in self.modules() for side in getattr(part, "partition_size", ())]
        self.size_multiple = COARSEST_STRIDE * math.lcm(*windows) if windows else 1

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that pretraining does not supply."""
        yield from self.net.decoder.parameters()
        yield from self.net.segmentation_head.parameters()


def _encoder_name(encoder: str) -> str:
    import timm
    from segmentation_models_pytorch.encoders import get_encoder_names

    name = encoder.removeprefix("tu-")
    if timm.is_model(name):
        return f"tu-{name}"
    if encoder in get_encoder_names():
        return encoder
    hint = nearest_name(name, [*timm.list_models(), *get_encoder_names()])
    raise ConfigError(f"There is no encoder '{encoder}'. {hint}")


def _refuse_unknown(options: dict[str, Any], known: set[str]) -> None:
    known = (
        (known - {"kwargs"}) | {"architecture", "encoder", "pretrained"} | TIMM_OPTIONS | {"freeze"}
    )
    for key in options.keys() - known:
        raise ConfigError(f"This model has no option '{key}'. {suggest(key, known)}")
