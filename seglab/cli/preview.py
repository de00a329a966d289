"""Draw what the model will receive."""

import logging
from collections.abc import Mapping, Sequence

from omegaconf import DictConfig

from seglab.api.inspection import build_preview, comparison, compose_settings
from seglab.check.preview import image_path
from seglab.core.command import CommandContext

log = logging.getLogger(__name__)


def run(config: DictConfig, context: CommandContext) -> None:
    """Draw one setting."""
    _draw({"": config}, context)


def compare(overrides: Sequence[str], config_name: str, config_dir: str | None) -> None:
    """Draw every setting of a `-m` command in one image."""
    _draw(compose_settings(overrides, config_name, config_dir), comparison(overrides))


def _draw(settings: Mapping[str, DictConfig], context: CommandContext) -> None:
    output = image_path(str(next(iter(settings.values())).output))
    log.info("Wrote %s", build_preview(settings, context).save(output))
