"""List and clear cached data."""

import argparse
from pathlib import Path

from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from seglab.core.console import Console, say
from seglab.core.errors import ConfigError, suggest
from seglab.core.locations import cache_folder
from seglab.data import cache_listing, worker_cache

AS_OVERRIDES = {"cache.dir=": "--dir=", "loader.worker_cache_root=": "--worker-cache-root="}


def main(arguments: list[str]) -> None:
    """Run `seglab cache [list|clear] [ID ...]`."""
    options = _parser().parse_intermixed_args([_as_option(word) for word in arguments])
    folder = (options.dir or cache_folder()).expanduser()
    items = [
        *cache_listing.decoded(folder),
        *cache_listing.generated(folder),
        *cache_listing.remembered(folder),
    ]
    if options.worker_cache_root or not options.dir:
        root = options.worker_cache_root or worker_cache.default_root()
        items += cache_listing.copies(root.expanduser())
    items = _chosen(items, options.ids)
    total = decimal(sum(item.size for item in items))
    if not items:
        say(f"Nothing is cached in {folder}.")
    elif options.action == "clear":
        for item in items:
            item.remove()
        say(f"Cleared {total}.")
    else:
        Console().print(_table(items))
        say(f"{total} in all. The cache is in {folder}.")
        say("Add `clear` to remove all of it, or `clear ID` for one row.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seglab cache", description=__doc__)
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("ids", nargs="*", metavar="ID", help="rows of the list (default: all)")
    parser.add_argument("--dir", type=Path, help="the cache folder, if runs set cache.dir")
    parser.add_argument("--worker-cache-root", type=Path, help="if runs set one of their own")
    return parser


def _as_option(word: str) -> str:
    """The other commands' spelling works here too."""
    for override, option in AS_OVERRIDES.items():
        if word.startswith(override):
            return option + word.removeprefix(override)
    return word


def _chosen(items: list[cache_listing.Item], ids: list[str]) -> list[cache_listing.Item]:
    known = {item.id: item for item in items}
    for name in ids:
        if name not in known:
            advice = suggest(name, known) if known else "The cache is empty."
            raise ConfigError(f"Nothing in the cache has the id '{name}'. {advice}")
    return [known[name] for name in dict.fromkeys(ids)] or items


def _table(items: list[cache_listing.Item]) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Files", "Size"))
    table = Table("ID", "Kind", Column("Of", overflow="fold"), *numbers, box=None)
    for item in items:
        cells = item.id, item.kind, item.title, f"{item.files:,}", decimal(item.size)
        table.add_row(*map(Text, cells))
    return table
