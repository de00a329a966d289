"""A progress bar on a terminal, and an occasional line in a log file."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30


def with_progress(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """The items, while showing how many of them are done."""
    console = Console()
    # In Jupyter, rich needs ipywidgets to draw a bar, and warns where that is missing.
    if find_spec("ipywidgets") if console.is_jupyter else console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            yield from bar.track(items, total, description=title)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done < total and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %d of %d", title, done, total)
