"""The `optimizer` group."""

from typing import Any

from seglab.config.build import TARGET, build, import_target
from seglab.errors import ConfigError
from seglab.training.optimizers import Optimizer


def build_optimizer(node: dict[str, Any]) -> Optimizer:
    """The optimizer that the group describes."""
    target = import_target(str(node.get(TARGET)), "optimizer")
    if not (isinstance(target, type) and issubclass(target, Optimizer)):
        raise ConfigError(
            f"optimizer.{TARGET} must be a subclass of seglab.training.optimizers.Optimizer."
        )
    return build(node, "optimizer")
