"""The entry point of the `seglab` program. Each command is imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from seglab.cli import HYDRA_COMMANDS, PLAIN_COMMANDS
from seglab.core.console import plain_errors, print_line, show_messages
from seglab.core.errors import ConfigError, suggest


def main(arguments: Sequence[str] | None = None, program: Sequence[str] | None = None) -> None:
    """Run the command line `seglab ARGUMENTS`.

    `program` is the command to show in messages when a script calls this, as in `python train.py`.
    """
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with show_messages(), plain_errors():
        if command in ("-h", "--help"):
            print_line(_usage())
        elif command == "--version":
            print_line(version("seglab"))
        elif command == "report":
            _report(rest)
        elif command in PLAIN_COMMANDS:
            import_module(f"seglab.cli.{command}").main(rest)
        elif command in HYDRA_COMMANDS:
            from seglab.cli.hydra_app import run_command

            run_command(command, rest, program or ["seglab", command])
        else:
            advice = suggest(command, HYDRA_COMMANDS | PLAIN_COMMANDS)
            raise ConfigError(f"'{command}' is not a seglab command. {advice}")


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="seglab report", description=PLAIN_COMMANDS["report"])
    parser.add_argument("folder", type=Path, help="a sweep's folder, or any folder of runs")
    parser.add_argument("--output", type=Path, help="where to write the tables and images instead")
    options = parser.parse_args(arguments)
    from seglab.sweeps.report import show_report

    show_report(options.folder, options.output)


def _usage() -> str:
    commands = HYDRA_COMMANDS | PLAIN_COMMANDS
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in commands.items())
    return f"usage: seglab COMMAND [KEY=VALUE ...]\n\n{rows}\n\nFor more: seglab COMMAND --help"
