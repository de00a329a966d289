"""The `seglab` program: picks the command and hands it the arguments."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from seglab.cli.commands import HYDRA_COMMANDS, PLAIN_COMMANDS
from seglab.core.console import plain_errors, say, show_messages
from seglab.core.errors import ConfigError, suggest


def main(arguments: Sequence[str] | None = None, program: Sequence[str] | None = None) -> None:
    """Run `seglab ARGUMENTS`. `program` is how the user called the command, if not that way."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with show_messages(), plain_errors():
        if command in ("-h", "--help"):
            say(_usage())
        elif command == "--version":
            say(version("seglab"))
        elif command in PLAIN_COMMANDS:
            import_module(f"seglab.cli.{command}").main(rest)
        elif command in HYDRA_COMMANDS:
            from seglab.cli.hydra_app import run_command

            run_command(command, rest, program or ["seglab", command])
        else:
            advice = suggest(command, HYDRA_COMMANDS | PLAIN_COMMANDS)
            raise ConfigError(f"'{command}' is not a seglab command. {advice}")


def _usage() -> str:
    commands = HYDRA_COMMANDS | PLAIN_COMMANDS
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in commands.items())
    return f"usage: seglab COMMAND [KEY=VALUE ...]\n\n{rows}\n\n`seglab COMMAND --help` says more."
