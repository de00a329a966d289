"""Looking at the data of some overrides: as a data module, a check or a preview."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from seglab.check.check import check_dataset
from seglab.check.report import Report
from seglab.config.auto import choose_settings, with_choices
from seglab.config.build import build, convert, plain
from seglab.config.compose import compose, respell
from seglab.config.datasets import survey_dataset
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError
from seglab.core.parallel import MOST_THREADS

if TYPE_CHECKING:
    from seglab.check.preview import Preview
    from seglab.data.module import DataModule

MOST_SETTINGS = 24


def datamodule(*overrides: str, config_dir: str | Path | None = None) -> DataModule:
    """The data module that `seglab train OVERRIDES` would train on, ready to use."""
    data = _as_trained_on(compose(*overrides, config_dir=config_dir), CommandContext.of(overrides))
    data.setup()
    return data


def _as_trained_on(config: DictConfig, context: CommandContext) -> DataModule:
    # Only here, as `check` does without Lightning.
    from seglab.config.data import build_datamodule, with_new_settings

    hardware = build(config.hardware, "hardware")
    data = build_datamodule(config, hardware=hardware)
    choices = choose_settings(config, lambda: data.splits, hardware, context)
    return with_new_settings(data, with_choices(config, choices), hardware) if choices else data


def check(*overrides: str, config_dir: str | Path | None = None) -> Report:
    """Read a whole data set, as `seglab check OVERRIDES` does. Only `output=` writes files."""
    config = compose(*overrides, config_name="check", config_dir=config_dir)
    report = build_report(config, CommandContext.of(overrides))
    if config.output is not None:
        report.write(convert(config.output, Path, "output"))
    return report


def preview(*overrides: str, config_dir: str | Path | None = None) -> Preview:
    """Draw what the model receives. Several values, as in `tiling=off,on`, get a row each."""
    settings = compose_settings(overrides, "preview", config_dir)
    drawn = build_preview(settings, comparison(overrides))
    if any(override.startswith("output=") for override in overrides):
        drawn.save(str(next(iter(settings.values())).output))
    return drawn


def build_report(config: DictConfig, context: CommandContext) -> Report:
    """Check the data set of a config, and say what training would choose for it."""
    hardware = build(config.hardware, "hardware")
    threads = (
        min(hardware.cores, MOST_THREADS) if hardware.num_workers is None else hardware.workers
    )
    # Without the model, the recipe does not load timm to look up its weights' statistics.
    data = OmegaConf.masked_copy(config, [str(key) for key in config if key != "model"])
    report = check_dataset(survey_dataset(data), max(threads, 1))
    if not report.ok:
        return report
    choices = choose_settings(config, lambda: report.data, hardware, context)
    return replace(report, choices=tuple(choices))


def build_preview(settings: Mapping[str, DictConfig], context: CommandContext) -> Preview:
    """Draw named configs side by side."""
    from seglab.check.preview import Layer, draw_preview
    from seglab.check.preview_samples import View

    def view(config: DictConfig) -> View:
        hints = get_type_hints(View)
        return View(**{key: convert(config[key], hint, key) for key, hint in hints.items()})

    layers = plain(next(iter(settings.values())).layers)
    layers = convert([layers] if isinstance(layers, str) else layers, list[Layer], "layers")
    built = {
        name: (_as_trained_on(config, context), view(config)) for name, config in settings.items()
    }
    return draw_preview(built, layers)


def compose_settings(
    overrides: Sequence[str], config_name: str, config_dir: str | Path | None
) -> dict[str, DictConfig]:
    """One config for each combination of the listed values, named by what differs."""
    spelt = [respell(override) for override in overrides]
    try:
        parsed = OverridesParser.create().parse_overrides(spelt)
    except HydraException:
        return {"": compose(*spelt, config_name=config_name, config_dir=config_dir)}
    choices = [
        [f"{override.get_key_element()}={value}" for value in _values(override)]
        if override.is_sweep_override()
        else [text]
        for override, text in zip(parsed, spelt, strict=True)
    ]
    if math.prod(map(len, choices)) > MOST_SETTINGS:
        raise ConfigError(f"One preview compares at most {MOST_SETTINGS} settings. List fewer.")
    settings = {}
    for chosen in itertools.product(*choices):
        varied = [text for text, all_of in zip(chosen, choices, strict=True) if len(all_of) > 1]
        settings[_name(varied)] = compose(*chosen, config_name=config_name, config_dir=config_dir)
    return settings


def comparison(overrides: Sequence[str]) -> CommandContext:
    """The invocation of a preview, whose settings are chosen as those of a sweep's jobs are."""
    parsed = OverridesParser.create().parse_overrides([respell(word) for word in overrides])
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    return replace(CommandContext.of(overrides), swept=swept)


def _values(override: Override) -> list[str]:
    globbed = override.value_type is ValueType.GLOB_CHOICE_SWEEP
    if not (override.is_choice_sweep() or override.is_range_sweep()) or globbed:
        raise ConfigError(f"{override.input_line}: list the values to compare, as in a,b,c.")
    return list(itertools.islice(override.sweep_string_iterator(), MOST_SETTINGS + 1))


def _name(overrides: Sequence[str]) -> str:
    """Overrides under the last part of their keys, or their whole keys where those clash."""
    keys, values = ([text.split("=", 1)[part] for text in overrides] for part in (0, 1))
    short = [key.rpartition(".")[2] for key in keys]
    shown = short if len(set(short)) == len(short) else keys
    return "\n".join(f"{key}={value}" for key, value in zip(shown, values, strict=True))
