"""The shipped models, and the padding that lets any segmentation model take any size."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seglab.errors import ConfigError, SeglabError, suggest
from seglab.terminal import quiet

# Set by seglab from the data, or at odds with a model that returns plain logits.
RESERVED_OPTIONS = {"encoder_name", "encoder_weights", "classes", "activation", "aux_params"}
TIMM_OPTIONS = {"drop_path_rate", "img_size", "strict_img_size", "dynamic_img_size"}


class Padded(nn.Module):
    """Pads images to a multiple of `multiple`, and cuts the logits back to the images' size."""

    def __init__(self, net: nn.Module, multiple: int = 32) -> None:
        super().__init__()
        if not isinstance(multiple, int) or multiple < 1:
            raise ConfigError(f"model.size_multiple must be 1 or more, not {multiple!r}.")
        self.net = net
        self.multiple = multiple

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        below, right = (self._rounded_up(side) - side for side in (height, width))
        # In an export the sides are symbols, and the graph must keep the padding.
        if isinstance(below, int) and isinstance(right, int) and below == right == 0:
            return self._logits(images)
        return self._logits(F.pad(images, (0, right, 0, below)))[..., :height, :width]

    def _rounded_up(self, side: int) -> int:
        return (side + self.multiple - 1) // self.multiple * self.multiple

    def _logits(self, images: Tensor) -> Tensor:
        logits = self.net(images)
        if not isinstance(logits, Tensor) or logits.dim() != 4:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ConfigError(
                f"model: a segmentation model must return logits of shape (N, classes, H, W), "
                f"but {type(self.net).__name__} returned {found}."
            )
        if logits.shape[-2:] == images.shape[-2:]:
            return logits
        return F.interpolate(logits, images.shape[-2:], mode="bilinear")


class EncoderDecoder(nn.Module):
    """A segmentation-models-pytorch architecture on any timm encoder, or on one of its own."""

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
        if name.startswith("tu-swin_"):  # Otherwise it takes the size of its pretraining only.
            options.setdefault("strict_img_size", False)
        weights = True if name.startswith("tu-") else "imagenet"
        self.net = _create(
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

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that pretraining does not supply."""
        yield from self.net.decoder.parameters()
        yield from self.net.segmentation_head.parameters()


class TimmClassifier(nn.Module):
    """Any timm classifier. Other options go to `timm.create_model`."""

    def __init__(
        self, name: str, pretrained: bool, in_channels: int, num_classes: int, **options: Any
    ) -> None:
        super().__init__()
        import timm

        name = name.removeprefix("tu-")
        if not timm.is_model(name):
            raise ConfigError(f"timm has no model '{name}'. {_nearest(name, timm.list_models())}")
        self.net = _create(
            lambda download: timm.create_model(
                name, download, in_chans=in_channels, num_classes=num_classes, **options
            ),
            name,
            pretrained,
        )
        fresh_head = num_classes != self.net.pretrained_cfg.get("num_classes")
        if pretrained and fresh_head and isinstance(self.net.get_classifier(), nn.Linear):
            # A random head would first have to be unlearnt, disturbing the features below it.
            for parameter in self.head_parameters():
                nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that pretraining does not supply."""
        heads = self.net.get_classifier()
        return nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters()


def head_parameters(model: nn.Module) -> set[nn.Parameter]:
    """What `optimizer.head_lr_factor` applies to: whatever `head_parameters` methods name."""
    methods = (getattr(module, "head_parameters", None) for module in model.modules())
    return {parameter for method in methods if method for parameter in method()}


def with_shared_batch_norm(model: nn.Module) -> nn.Module:
    """The model with batch statistics taken over all GPUs.

    torch's own conversion, which Lightning uses, drops the activations that timm fuses into norms.
    """
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def _encoder_name(encoder: str) -> str:
    import timm
    from segmentation_models_pytorch.encoders import get_encoder_names

    name = encoder.removeprefix("tu-")
    if timm.is_model(name):
        return f"tu-{name}"
    if encoder in get_encoder_names():
        return encoder
    hint = _nearest(name, [*timm.list_models(), *get_encoder_names()])
    raise ConfigError(f"There is no encoder '{encoder}'. {hint}")


def _nearest(name: str, known: list[str]) -> str:
    hint = suggest(name, known)
    return hint if hint.startswith("Did") else "`timm.list_models()` lists the names."


def _refuse_unknown(options: dict[str, Any], known: set[str]) -> None:
    known = (known - {"kwargs"}) | {"architecture", "encoder", "pretrained"} | TIMM_OPTIONS
    for key in options.keys() - known:
        raise ConfigError(f"This model has no option '{key}'. {suggest(key, known)}")


def _create(make: Callable[[bool], nn.Module], name: str, pretrained: bool) -> Any:
    """Build the model. If that fails, a try without weights tells bad options from no network."""
    if pretrained:
        try:
            with quiet("huggingface_hub", "timm"):
                return make(True)
        except Exception as error:
            _create(make, name, pretrained=False)
            raise SeglabError(
                f"Could not get the pretrained weights of '{name}': {_first_line(error)}\n"
                "Run once where Hugging Face can be reached, or copy its cache (HF_HOME) here; "
                "model.pretrained=false trains from scratch."
            ) from error
    try:
        return make(False)
    except Exception as error:
        raise ConfigError(f"Cannot build it on '{name}': {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
