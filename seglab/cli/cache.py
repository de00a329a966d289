"""List and clear cached data."""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from seglab.core.console import Console, print_line
from seglab.core.errors import ConfigError, suggest
from seglab.data import worker_cache
from seglab.io.cache import Cache
from seglab.io.cache_keys import digest_of


class Row(NamedTuple):
    """One row of `seglab cache list`: a cache entry, or a local copy of a dataset."""

    folder: Path
    kind: str
    title: str
    sizes: list[int]
    remove: Callable[[], None]


def main(arguments: list[str]) -> None:
    words = [re.sub(r"^cache\.dir=", "--dir=", word) for word in arguments]
    parser = argparse.ArgumentParser(prog="seglab cache", description=__doc__)
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("ids", nargs="*", metavar="ID", help="rows of the list (default: all)")
    parser.add_argument("--dir", type=Path, help="the cache folder, if runs set cache.dir")
    parser.add_argument("--worker-cache-root", type=Path, help="if runs set that loader option")
    options = parser.parse_intermixed_args(words)
    cache = Cache(dir=options.dir)
    found = _rows(cache, options.worker_cache_root)
    rows = _select({digest_of(row.folder.absolute()).hex()[:6]: row for row in found}, options.ids)
    total = decimal(sum(sum(row.sizes) for row in rows.values()))
    if not rows:
        print_line(f"Nothing is cached in {cache.root}.")
    elif options.action == "clear":
        for row in rows.values():
            row.remove()
        print_line(f"Cleared {total}.")
    else:
        Console().print(_table(rows))
        print_line(f"{total} in all. The cache is in {cache.root}.")
        print_line("Add `clear` to remove all of it, or `clear ID` for one row.")


def _rows(cache: Cache, worker_root: Path | None) -> Iterator[Row]:
    for entry in sorted(cache.entries(), key=lambda entry: (entry.kind, -entry.last_used())):
        sizes = list(entry.files().values())
        yield Row(entry.folder, entry.kind, entry.title, sizes, partial(cache.clear, entry))
    if worker_root or not cache.dir:  # `--dir` alone leaves out the local copies.
        for copy in worker_cache.copies((worker_root or worker_cache.default_root()).expanduser()):
            sizes = worker_cache.file_sizes(copy, worker_cache.listing(copy))
            yield Row(copy, "copy", str(copy), sizes, partial(worker_cache.remove, copy))


def _select(rows: dict[str, Row], ids: list[str]) -> dict[str, Row]:
    for name in ids:
        if name not in rows:
            advice = suggest(name, rows) if rows else "The cache is empty."
            raise ConfigError(f"Nothing in the cache has the id '{name}'. {advice}")
    return {name: rows[name] for name in ids} or rows


def _table(rows: dict[str, Row]) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Files", "Size"))
    table = Table("ID", "Kind", Column("Of", overflow="fold"), *numbers, box=None)
    for name, row in rows.items():
        cells = name, row.kind, row.title, f"{len(row.sizes):,}", decimal(sum(row.sizes))
        table.add_row(*map(Text, cells))
    return table
