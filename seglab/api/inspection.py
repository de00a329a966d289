"""Looking at a dataset without training: `datamodule`, `check`, `preview` and `explore`."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.types import Override, ValueType
from omegaconf import DictConfig, OmegaConf

from seglab.api.preparation import choose_settings
from seglab.autotune.pixels import choose_pixel_options
from seglab.config.build import build, convert
from seglab.config.compose import compose, parse_overrides, quoted, respell
from seglab.config.datasets import auto_options, build_dataset
from seglab.config.precedence import with_choices
from seglab.config.transforms import build_preset
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError
from seglab.core.parallel import MOST_THREADS
from seglab.index.scan import scan_workers
from seglab.inspection.check import check_dataset
from seglab.inspection.report import Report
from seglab.splits.splits import Splits

if TYPE_CHECKING:
    from seglab.api.explorer import Explorer
    from seglab.data.module import DataModule
    from seglab.inspection.preview import Preview

MOST_ROWS = 24


def datamodule(*overrides: str, config_dir: str | Path | None = None) -> DataModule:
    """Return the data module that `seglab train OVERRIDES` would train on, ready to use."""
    from seglab.api.previews import training_data  # `check` must start without Lightning.

    _, data = training_data(compose(*overrides, config_dir=config_dir))
    data.setup()
    return data


def check(*overrides: str, config_dir: str | Path | None = None) -> Report:
    """Read a whole dataset and return a report of its problems, as `seglab check OVERRIDES` does.

    No report files are written unless the overrides include `output=`.
    """
    config = compose(*overrides, config_name="check", config_dir=config_dir)
    report = build_report(config, CommandContext())
    if config.output is not None:
        report.write(convert(config.output, Path, "output"))
    return report


def preview(*overrides: str, config_dir: str | Path | None = None) -> Preview:
    """Draw samples as the model receives them, after the transforms, as `seglab preview` does.

    An override with several values, such as `transforms.size=64,96`, draws one row for each value.
    """
    rows = compose_rows(overrides, "preview", config_dir)
    drawn = build_preview(rows, overrides)
    if any(override.startswith("output=") for override in overrides):
        drawn.save(str(next(iter(rows.values())).output))
    return drawn


def explore(
    *overrides: str,
    checkpoint: str | os.PathLike[str] | None = None,
    config_dir: str | Path | None = None,
) -> Explorer:
    """Return a notebook widget for browsing the samples that `seglab preview OVERRIDES` draws.

    With `checkpoint`, it shows that model's predictions beside the ground truth, worst first.
    """
    if find_spec("ipywidgets") is None:
        raise ConfigError("seglab.explore needs ipywidgets. In a clone: pip install '.[notebook]'")
    from seglab.api.explorer import PredictionExplorer, SampleExplorer

    if checkpoint is not None:
        overrides = (f"checkpoint={quoted(os.fspath(checkpoint))}", *overrides)
    configure = partial(compose, *overrides, config_name="preview", config_dir=config_dir)
    if configure().checkpoint is None:
        return SampleExplorer(configure)
    return PredictionExplorer(configure, overrides)


def build_report(config: DictConfig, context: CommandContext) -> Report:
    """Check the config's dataset, and return a report that also lists the autotuned settings."""
    hardware = build(config.hardware, "hardware")
    cores = min(hardware.cores, MOST_THREADS)
    threads = max(cores if hardware.num_workers is None else hardware.workers, 1)
    # Without the model, the pipeline does not import timm to look up its weights' statistics.
    data = OmegaConf.masked_copy(config, [str(key) for key in config if key != "model"])
    preset = build_preset(data.transforms)
    splits = Splits(build_dataset(data, preset))
    with scan_workers(threads):
        choose_pixel_options(splits, auto_options(config), preset.keeps_16_bits)
        report = check_dataset(splits)
    if not report.ok:
        return report
    _, choices = with_choices(config, choose_settings(config, splits, hardware, context))
    return replace(report, choices=tuple(choices))


def build_preview(rows: Mapping[str, DictConfig], overrides: Sequence[str]) -> Preview:
    """Draw a row of transformed samples for each config in `rows`, or a model's predictions."""
    from seglab.api.previews import preview_predictions, preview_samples

    config, *others = rows.values()
    if config.checkpoint is None:
        return preview_samples(rows)
    if others:
        raise ConfigError("A preview of a checkpoint shows one setting. Give each key one value.")
    return preview_predictions(config, overrides)


def compose_rows(
    overrides: Sequence[str], config_name: str, config_dir: str | Path | None
) -> dict[str, DictConfig]:
    """Compose one config for each combination of comma-separated override values, as a sweep does.

    Each config is one row of a preview image. Return them by row label.
    """
    parsed = parse_overrides([respell(override) for override in overrides])
    columns = [_alternatives(override) for override in parsed]
    if math.prod(map(len, columns)) > MOST_ROWS:
        raise ConfigError(f"One preview compares at most {MOST_ROWS} settings. List fewer.")
    rows = {}
    for chosen in itertools.product(*columns):
        varied = [text for text, column in zip(chosen, columns, strict=True) if len(column) > 1]
        rows[_row_name(varied)] = compose(*chosen, config_name=config_name, config_dir=config_dir)
    return rows


def _alternatives(override: Override) -> list[str]:
    """Expand `key=a,b` into `key=a` and `key=b`."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep() or override.value_type is ValueType.GLOB_CHOICE_SWEEP:
        raise ConfigError(f"{override.input_line}: list the values to compare, as in a,b,c.")
    values = itertools.islice(override.sweep_string_iterator(), MOST_ROWS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]


def _row_name(overrides: Sequence[str]) -> str:
    """Label a preview row with its overrides, shortening `a.b.c=1` to `c=1` if unambiguous."""
    short = [re.sub(r"^[^=]*\.", "", override) for override in overrides]
    clash = len({override.partition("=")[0] for override in short}) < len(short)
    return "\n".join(overrides if clash else short)
