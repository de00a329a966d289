"""Draw what the model will receive."""

import logging
from collections.abc import Mapping, Sequence

from omegaconf import DictConfig

from seglab.api.inspection import build_preview, compose_settings
from seglab.inspection.preview import picture_path

log = logging.getLogger(__name__)


def run(config: DictConfig, command: Sequence[str]) -> None:
    """Draw one setting."""
    _draw({"": config})


def compare(overrides: Sequence[str], config_name: str, config_dir: str | None) -> None:
    """Draw every setting of a `-m` command in one picture."""
    _draw(compose_settings(overrides, config_name, config_dir))


def _draw(settings: Mapping[str, DictConfig]) -> None:
    output = picture_path(str(next(iter(settings.values())).output))
    log.info("Wrote %s", build_preview(settings).save(output))
