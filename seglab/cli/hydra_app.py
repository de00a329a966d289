"""Run a command under Hydra: once, as a sweep, or only to show its config or its help."""

import logging
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from seglab.cli.completion import shell_completion
from seglab.cli.help import print_help
from seglab.config.build import convert, explaining_value_errors
from seglab.config.compose import compose_in, hydra_session, parse_overrides, quoted, respell
from seglab.core.allocator import importing
from seglab.core.command import HYDRA_SETTINGS, CommandContext
from seglab.core.console import Console, plain_errors

log = logging.getLogger(__name__)

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def run_command(command: str, arguments: Sequence[str], program: Sequence[str]) -> None:
    """Parse Hydra's flags and the overrides, compose the config, and run the command."""
    context = CommandContext.of([*program, *arguments])
    job = partial(_run, command, context)
    flags = _parse_flags(arguments, program)
    if flags.shell_completion:
        shell_completion(flags.overrides, command, program)
        return
    overrides = [respell(override) for override in flags.overrides]
    config_name = flags.config_name or command
    with hydra_session(flags.config_dir) as hydra:
        # Compose in multirun mode, because the config itself may ask for a sweep.
        with importing():
            settings = [] if flags.cfg or flags.info else HYDRA_SETTINGS
            config = compose_in(hydra, config_name, [*settings, *overrides], RunMode.MULTIRUN)
        sweeping = flags.multirun or config.hydra.mode is RunMode.MULTIRUN
        parse_overrides(overrides, allow_sweeps=sweeping)
        if flags.help:
            print_help(hydra, command, config)
        elif flags.cfg:
            with explaining_value_errors():
                hydra.show_cfg(config_name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, config_name, overrides)
        elif not sweeping:
            if OmegaConf.missing_keys(config.hydra.runtime.choices):
                compose_in(hydra, config_name, overrides)  # Raises for the unset config group.
            _run_once(hydra, job, config)
        elif command == "train":
            with importing():
                from seglab.sweeps.planning import Plan
                from seglab.sweeps.running import run_sweep
            run_sweep(Plan(hydra, config_name, config), context)
        elif command == "preview":
            from seglab.api.inspection import compose_rows

            _preview(compose_rows(overrides, config_name, flags.config_dir), overrides)
        else:
            with tempfile.TemporaryDirectory() as folder:
                settings = [*HYDRA_SETTINGS, f"hydra.sweep.dir={quoted(folder)}"]
                hydra.multirun(config_name, job, [*settings, *overrides], False)


def _parse_flags(arguments: Sequence[str], program: Sequence[str]) -> Namespace:
    """Parse Hydra's flags, such as `--multirun`. Hydra's own parser fails on Python 3.14."""
    parser = ArgumentParser(" ".join(program), "%(prog)s [-m] [KEY=VALUE ...]", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("--help", "-h", "--hydra-help", action="store_true")
    add("--version", action="version", version=version("seglab"))
    add("--multirun", "-m", action="store_true")
    add("--run", "-r", action="store_true")
    add("--config-dir", "-cd")
    add("--config-name", "-cn")
    add("--cfg", "-c", choices=("job", "hydra", "all"))
    add("--resolve", action="store_true")
    add("--package", "-p")
    add("--info", "-i", nargs="?", const="all", choices=INFO_TOPICS)
    add("--shell-completion", "-sc", action="store_true")
    return parser.parse_intermixed_args(arguments)


def _run_once(hydra: Hydra, job: Callable[[DictConfig], object], config: DictConfig) -> None:
    """Run one job with Hydra's callbacks, as `Hydra.run` does, but reuse the composed config."""
    config.hydra.mode, name = RunMode.RUN, config.hydra.job.config_name
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(hydra.config_loader, callbacks)
    result = run_job(job, config, "hydra.run.dir", None, context, configure_logging=False)
    callbacks.on_run_end(config=config, config_name=name, job_return=result)
    _ = result.return_value  # This property raises the job's error.


@plain_errors()  # Hydra would wrap an error's message in a report of its own.
@explaining_value_errors()
def _run(command: str, context: CommandContext, config: DictConfig) -> float | None:
    """Import and run one command. Return its score, if any, for a Hydra sweeper to optimise."""
    overrides = HydraConfig.get().overrides.task
    if command == "train":
        with importing():
            from seglab.api.training import train_config
        return train_config(config, context).score
    if command == "evaluate":
        with importing():
            from seglab.api.evaluation import evaluate_config
        return evaluate_config(config, overrides).score
    if command == "check":
        _check(config, context)
    elif command == "preview":
        _preview({"": config}, overrides)
    elif command == "suggest":
        with importing():
            from seglab.api.suggestions import suggest_config
        suggest_config(config, overrides)
    else:
        with importing():
            from seglab.api.inference import export_config, predict_config
        if command == "predict":
            predict_config(config, overrides)
        else:
            export_config(config)
    return None


def _check(config: DictConfig, context: CommandContext) -> None:
    """Run `seglab check`: print and save the dataset report, and exit with 1 if it found errors."""
    with importing():
        from seglab.api.inspection import build_report
        from seglab.inspection.report import print_report
    output = convert(config.output, Path | None, "output")
    runs = convert(config.output_dir, Path, "output_dir")
    report = build_report(config, context)
    print_report(report, Console())
    page = report.write(output or runs / f"check-{Path(report.root).resolve().name}")
    log.info("Charts and images: %s", page)
    if not report.ok:
        raise SystemExit(1)


def _preview(rows: Mapping[str, DictConfig], overrides: Sequence[str]) -> None:
    """Run `seglab preview`: save an image with one row of transformed samples for each config."""
    with importing():
        from seglab.api.inspection import build_preview
        from seglab.inspection.preview import image_path
    output = image_path(str(next(iter(rows.values())).output))
    log.info("Wrote %s", build_preview(rows, overrides).save(output))
