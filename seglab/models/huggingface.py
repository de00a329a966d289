"""Support for segmentation and classification models from Hugging Face's transformers library."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

DESCRIPTION = "transformers_description"


class TransformersModel(nn.Module):
    """Wraps a Hugging Face model, and saves its class name and config inside the state dict.

    seglab's loss replaces the model's own, which is plain cross-entropy with a fixed ignore label
    and is NaN if all pixels are ignored. A subclass that overrides `forward` keeps its own loss.
    """

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net, kind = net.float(), type(net)
        self.has_own_loss = not kind.forward.__module__.startswith("transformers.")
        described = {"class": f"{kind.__module__}.{kind.__name__}", "config": net.config.to_dict()}
        text = json.dumps(described, default=str).encode()
        self.register_buffer(DESCRIPTION, torch.tensor(list(text), dtype=torch.uint8))

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        given = {"labels": labels} if self.has_own_loss and labels is not None else {}
        auxiliary: list[Tensor] = []
        with ExitStack() as stack:
            # The library runs this head, but leaves its logits out of the result.
            if self.training and (head := getattr(self.net, "auxiliary_head", None)) is not None:
                stack.enter_context(head.register_forward_hook(lambda *a: auxiliary.append(a[2])))
            result = self.net(images, **given)
        return {"auxiliary": auxiliary, **result} if isinstance(result, Mapping) else result

    def head_parameters(self) -> Iterator[nn.Parameter]:
        encoder = set(getattr(self.net, "backbone", self.net.base_model).parameters())
        return (parameter for parameter in self.parameters() if parameter not in encoder)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        # Keep this model's stored class and config, even when loading another model's weights.
        state_dict[prefix + DESCRIPTION] = self.get_buffer(DESCRIPTION)
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def is_from_transformers(target: Any) -> bool:
    """Return whether a class or function is defined in, or inherits from, `transformers`."""
    kinds = getattr(target, "__mro__", [target])
    return any(str(getattr(kind, "__module__", "")).startswith("transformers.") for kind in kinds)


def stored_description(weights: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Return the `class` and `config` that a `TransformersModel` stored in a state dict."""
    found = [value for name, value in weights.items() if name.endswith(DESCRIPTION)]
    return json.loads(bytes(found[0].tolist())) if found else None
