"""Building what scores, predicts and exports from the config."""

from __future__ import annotations

from omegaconf import DictConfig

from seglab.config.build import construct, plain
from seglab.errors import ConfigError
from seglab.inference.windows import Windows


def build_windows(config: DictConfig) -> Windows | None:
    """The windows of `tiling=windows`. Their size defaults to that of the training crops."""
    options = plain(config.tiling)
    if options.pop("mode") != "windows":
        return None
    if options.get("size") is None:
        options["size"] = plain(config.transforms).get("size")
    if options["size"] is None:
        raise ConfigError("This recipe has no size to take for windows. Set tiling.size=[H,W].")
    return construct(Windows.of, options, "tiling")
