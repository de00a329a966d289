"""Hydra's flags. Its own parser fails on Python 3.14, and has flags that mean nothing here."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def parse_flags(arguments: Sequence[str], program: Sequence[str]) -> Namespace:
    """The flags, and all other words as `overrides`."""
    parser = ArgumentParser(" ".join(program), "%(prog)s [-m] [KEY=VALUE ...]", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("--help", "-h", "--hydra-help", action="store_true")
    add("--version", action="store_true")
    add("--multirun", "-m", action="store_true")
    add("--run", "-r", action="store_true")
    add("--config-dir", "-cd")
    add("--config-name", "-cn")
    add("--cfg", "-c", choices=("job", "hydra", "all"))
    add("--resolve", action="store_true")
    add("--package", "-p")
    add("--info", "-i", nargs="?", const="all", choices=TOPICS)
    add("--shell-completion", "-sc", action="store_true")
    return parser.parse_intermixed_args(arguments)
