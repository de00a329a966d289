"""Running a command under Hydra: once, as a sweep, or to show its config."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import version

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from seglab.cli.completion import shell_completion
from seglab.cli.flags import parse_flags
from seglab.cli.help import print_help
from seglab.config.build import explain_value_error
from seglab.config.compose import compose_in, hydra_session, quoted, respell
from seglab.config.override_errors import refuse_several_values
from seglab.core.allocator import importing
from seglab.core.command import CommandContext
from seglab.core.console import plain_errors, say

# seglab keeps its own run folders and logs, so Hydra is told to leave nothing behind.
HYDRA_SETTINGS = [
    "hydra.job.chdir=false",
    "hydra.run.dir=.",
    "hydra.sweep.subdir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]


def run_command(command: str, arguments: Sequence[str], program: Sequence[str]) -> None:
    """Parse Hydra's flags and the overrides, then do what they ask."""
    words = [*program, *arguments]
    job = partial(_run, command, CommandContext.of(words))
    flags = parse_flags(arguments, program)
    if flags.version:
        say(version("seglab"))
        return
    if flags.shell_completion:
        shell_completion(flags.overrides, command, program)
        return
    overrides = [respell(override) for override in flags.overrides]
    config_name = flags.config_name or command
    with hydra_session(flags.config_dir) as hydra:
        # As for a sweep, since the config itself may ask for one.
        with importing():
            settings = [] if flags.cfg or flags.info else HYDRA_SETTINGS
            config = compose_in(hydra, config_name, [*settings, *overrides], RunMode.MULTIRUN)
        sweeping = flags.multirun or config.hydra.mode is RunMode.MULTIRUN
        if not sweeping:
            refuse_several_values(overrides)
        if flags.help:
            print_help(hydra, command, config)
        elif flags.cfg or flags.info:
            _show(hydra, config_name, overrides, flags)
        elif not sweeping:
            if OmegaConf.missing_keys(config.hydra.runtime.choices):
                compose_in(hydra, config_name, overrides)  # Only a sweep may leave a group open.
            _run_once(hydra, job, config)
        elif command == "train":
            with importing():
                from seglab.sweeps.running import run_sweep
            run_sweep(hydra, config_name, config, [*HYDRA_SETTINGS, *overrides], words)
        elif command == "preview":
            from seglab.cli.preview import compare

            compare(overrides, config_name, flags.config_dir)
        else:
            with tempfile.TemporaryDirectory() as folder:
                settings = [*HYDRA_SETTINGS, f"hydra.sweep.dir={quoted(folder)}"]
                hydra.multirun(config_name, job, [*settings, *overrides], False)


def _run_once(hydra: Hydra, job: Callable[[DictConfig], object], config: DictConfig) -> None:
    """What `Hydra.run` does, without composing the config a second time."""
    config.hydra.mode, name = RunMode.RUN, config.hydra.job.config_name
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=name)
    context = HydraContext(hydra.config_loader, callbacks)
    result = run_job(job, config, "hydra.run.dir", None, context, configure_logging=False)
    callbacks.on_run_end(config=config, config_name=name, job_return=result)
    _ = result.return_value  # It raises the job's error.


def _run(command: str, context: CommandContext, config: DictConfig) -> float | None:
    # Handled here, or Hydra would wrap the message in a report of its own.
    with plain_errors():
        with importing():
            module = import_module(f"seglab.cli.{command}")
        try:
            return module.run(config, context)
        except OmegaConfBaseException as error:
            raise explain_value_error(error) from None


def _show(hydra: Hydra, config_name: str, overrides: list[str], flags: Namespace) -> None:
    if flags.cfg:
        try:
            hydra.show_cfg(config_name, overrides, flags.cfg, flags.package, flags.resolve)
        except OmegaConfBaseException as error:
            raise explain_value_error(error) from None
    else:
        hydra.show_info(flags.info, config_name, overrides)
