"""Starting from the weights of another model."""

from __future__ import annotations

import logging
from pathlib import Path

from torch import Tensor, nn

from seglab.checkpoint import load_checkpoint
from seglab.errors import ConfigError

log = logging.getLogger(__name__)

LEAST_SHARE_TRANSFERRED = 0.5


def transfer_weights(path: Path, model: nn.Module) -> None:
    """Copy every tensor of a checkpoint that fits the model; a head for other classes does not."""
    offered, own = load_checkpoint(path).weights, model.state_dict()
    shared = own.keys() & offered.keys()
    fitting = {name: offered[name] for name in shared if offered[name].shape == own[name].shape}
    if _size(fitting) < LEAST_SHARE_TRANSFERRED * min(_size(own), _size(offered)):
        raise ConfigError(
            f"init_from: only {len(fitting)} of this model's {len(own)} tensors are in {path}. "
            "Use the model settings of that run; its config.yaml lists them."
        )
    model.load_state_dict(fitting, strict=False)
    fresh = list(dict.fromkeys(name.rpartition(".")[0] for name in own if name not in fitting))
    listed = ", ".join(fresh[:3]) + (f" and {len(fresh) - 3} more" if len(fresh) > 3 else "")
    log.info("Starting from %s%s.", path, f", except for {listed}" if fresh else "")


def _size(weights: dict[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in weights.values())
