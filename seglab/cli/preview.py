"""Draw what the model will receive."""

import logging
from collections.abc import Mapping, Sequence

from omegaconf import DictConfig

from seglab.api.inspection import build_preview, comparison, compose_settings
from seglab.inspection.preview import picture_path
from seglab.invocation import Invocation

log = logging.getLogger(__name__)


def run(config: DictConfig, invocation: Invocation) -> None:
    """Draw one setting."""
    _draw({"": config}, invocation)


def compare(overrides: Sequence[str], config_name: str, config_dir: str | None) -> None:
    """Draw every setting of a `-m` command in one picture."""
    _draw(compose_settings(overrides, config_name, config_dir), comparison(overrides))


def _draw(settings: Mapping[str, DictConfig], invocation: Invocation) -> None:
    output = picture_path(str(next(iter(settings.values())).output))
    log.info("Wrote %s", build_preview(settings, invocation).save(output))
