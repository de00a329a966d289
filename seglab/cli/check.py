"""Read a whole data set and report what is wrong with it."""

import logging
from pathlib import Path

from omegaconf import DictConfig

from seglab.api.inspection import build_report
from seglab.check.report_text import print_report
from seglab.config.build import convert
from seglab.core.command import CommandContext
from seglab.core.console import Console

log = logging.getLogger(__name__)


def run(config: DictConfig, context: CommandContext) -> None:
    """Print the report, write its files, and exit with 1 if there are errors."""
    output = convert(config.output, Path | None, "output")
    runs = convert(config.output_dir, Path, "output_dir")
    report = build_report(config, context)
    print_report(report, Console())
    page = report.write(output or runs / f"check-{Path(report.root).resolve().name}")
    log.info("Charts and images: %s", page)
    if not report.ok:
        raise SystemExit(1)
