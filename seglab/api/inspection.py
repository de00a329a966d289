"""The functions that inspect the data of a config: `datamodule`, `check` and `preview`."""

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

from seglab.api.preparation import choose_settings, index_dataset
from seglab.autotune.pixels import choose_pixel_options
from seglab.config.build import build, convert, plain
from seglab.config.compose import compose, respell
from seglab.config.datasets import auto_options, build_dataset, pixel_options, with_pixel_options
from seglab.config.layers import with_choices
from seglab.config.pipelines import validate_pipelines
from seglab.config.transforms import build_preset
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError
from seglab.core.parallel import MOST_THREADS
from seglab.index.scan import scan_workers
from seglab.inspection.check import check_dataset
from seglab.inspection.report import Report
from seglab.splits.splits import Splits

if TYPE_CHECKING:
    from seglab.data.module import DataModule
    from seglab.inspection.preview import Preview

MOST_SETTINGS = 24


def datamodule(*overrides: str, config_dir: str | Path | None = None) -> DataModule:
    """Return the data module that `seglab train OVERRIDES` would train on, ready to use."""
    data = _training_data(compose(*overrides, config_dir=config_dir), CommandContext())
    data.setup()
    return data


def _training_data(config: DictConfig, context: CommandContext, split: str = "train") -> DataModule:
    """Take the steps of training as far as the data module, of which `split` will be used."""
    # Imported here, because `check` must start without Lightning.
    from seglab.config.data import assemble_datamodule, loading_arguments, open_splits

    hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
    validate_pipelines(config, dataset)
    loading_arguments(config, hardware)
    splits = index_dataset(config, open_splits(config, dataset), needed=split)
    pixels = pixel_options(splits.dataset)
    choices = choose_settings(config, splits, hardware, context)
    config, _ = with_choices(with_pixel_options(config, pixels), choices)
    return assemble_datamodule(config, dataset.with_pixel_options(**pixels), hardware, splits)


def check(*overrides: str, config_dir: str | Path | None = None) -> Report:
    """Read a whole dataset, as `seglab check OVERRIDES` does. Only `output=` writes files."""
    config = compose(*overrides, config_name="check", config_dir=config_dir)
    report = build_report(config, CommandContext())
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
    """Check the dataset of a config, and add the settings that training would choose for it."""
    hardware = build(config.hardware, "hardware")
    cores = min(hardware.cores, MOST_THREADS)
    threads = max(cores if hardware.num_workers is None else hardware.workers, 1)
    # Without the model, the pipeline does not import timm to look up its weights' statistics.
    data = OmegaConf.masked_copy(config, [str(key) for key in config if key != "model"])
    preset = build_preset(plain(data.transforms))
    splits = Splits(build_dataset(data, preset))
    with scan_workers(threads):
        choose_pixel_options(splits, auto_options(config), preset.keeps_16_bits)
    report = check_dataset(splits, threads)
    if not report.ok:
        return report
    _, choices = with_choices(config, choose_settings(config, splits, hardware, context))
    return replace(report, choices=tuple(choices))


def build_preview(settings: Mapping[str, DictConfig], context: CommandContext) -> Preview:
    """Draw the batches of each config in a row of its own, under its name."""
    from seglab.inspection.preview import Layer, View, draw_preview

    def view(config: DictConfig) -> View:
        hints = get_type_hints(View)
        return View(**{key: convert(config[key], hint, key) for key, hint in hints.items()})

    layers = plain(next(iter(settings.values())).layers)
    layers = convert([layers] if isinstance(layers, str) else layers, list[Layer], "layers")
    built = {
        name: (_training_data(config, context, str(config.split)), view(config))
        for name, config in settings.items()
    }
    return draw_preview(built, layers)


def compose_settings(
    overrides: Sequence[str], config_name: str, config_dir: str | Path | None
) -> dict[str, DictConfig]:
    """Compose a config for each combination of the listed values, named by those values."""
    override_value = [respell(override) for override in overrides]
    try:
        parsed = OverridesParser.create().parse_overrides(override_value)
    except HydraException:
        return {"": compose(*override_value, config_name=config_name, config_dir=config_dir)}
    choices = [
        [f"{override.get_key_element()}={value}" for value in _values(override)]
        if override.is_sweep_override()
        else [text]
        for override, text in zip(parsed, override_value, strict=True)
    ]
    if math.prod(map(len, choices)) > MOST_SETTINGS:
        raise ConfigError(f"One preview compares at most {MOST_SETTINGS} settings. List fewer.")
    settings = {}
    for chosen in itertools.product(*choices):
        varied = [text for text, all_of in zip(chosen, choices, strict=True) if len(all_of) > 1]
        settings[_name(varied)] = compose(*chosen, config_name=config_name, config_dir=config_dir)
    return settings


def comparison(overrides: Sequence[str]) -> CommandContext:
    """Return the context of a preview, whose rows get their settings as a sweep's jobs do."""
    parsed = OverridesParser.create().parse_overrides([respell(word) for word in overrides])
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    return CommandContext(swept=swept)


def _values(override: Override) -> list[str]:
    globbed = override.value_type is ValueType.GLOB_CHOICE_SWEEP
    if not (override.is_choice_sweep() or override.is_range_sweep()) or globbed:
        raise ConfigError(f"{override.input_line}: list the values to compare, as in a,b,c.")
    return list(itertools.islice(override.sweep_string_iterator(), MOST_SETTINGS + 1))


def _name(overrides: Sequence[str]) -> str:
    """Name a row by its overrides, with each key cut to its last part unless those clash."""
    keys, values = ([text.split("=", 1)[part] for text in overrides] for part in (0, 1))
    short = [key.rpartition(".")[2] for key in keys]
    shown = short if len(set(short)) == len(short) else keys
    return "\n".join(f"{key}={value}" for key, value in zip(shown, values, strict=True))
