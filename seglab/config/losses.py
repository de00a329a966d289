"""The `loss` group."""

from typing import Any

from seglab.config.build import TARGET, build, import_target
from seglab.errors import ConfigError
from seglab.training.losses import Loss


def build_loss(node: dict[str, Any]) -> Loss:
    """The loss that the group describes."""
    target = import_target(str(node.get(TARGET)), "loss")
    if not (isinstance(target, type) and issubclass(target, Loss)):
        raise ConfigError(f"loss.{TARGET} must be a subclass of seglab.training.losses.Loss.")
    return build(node, "loss")
