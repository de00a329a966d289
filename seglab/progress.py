"""A progress bar on a terminal, and an occasional line where output goes to a file."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import timedelta
from importlib.util import find_spec
from typing import TypeVar

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)

from seglab.terminal import Console

log = logging.getLogger(__name__)

Item = TypeVar("Item")
SECONDS_BETWEEN_REDRAWS = 0.2
SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """How much of `total` is done, a note, and the time left. Quick work shows nothing."""

    def __init__(
        self, title: str, total: int, done: int = 0, drawn: bool = True, seconds: float = 0
    ) -> None:
        """`seconds` is the time that all of it is expected to take, if its start is slower."""
        self._expected_end = time.monotonic() + seconds
        console = Console()
        # In Jupyter, rich needs ipywidgets to draw a bar, and warns where that is missing.
        can_draw = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
        self._drawn, self._shown_at = drawn and bool(can_draw), time.monotonic()
        self._bar = Progress(
            *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()),
            *(TextColumn("{task.fields[note]}"), TimeElapsedColumn()),
            TextColumn("{task.fields[left]}"),
            console=console,
            auto_refresh=False,  # Loader workers fork, which does not mix with a drawing thread.
            transient=True,
            speed_estimate_period=300,
        )
        self._row = self._bar.add_task(title, total=total, completed=done, note="", left="")

    def update(self, done: int, note: str = "") -> None:
        """Show that this much is done."""
        self._bar.update(self._row, completed=done, note=note)
        gap = SECONDS_BETWEEN_REDRAWS if self._drawn else SECONDS_BETWEEN_LINES
        if time.monotonic() - self._shown_at < gap:
            return
        self._shown_at = time.monotonic()
        row, expected = self._bar.tasks[0], round(self._expected_end - self._shown_at)
        seconds = min(row.time_remaining or 0, expected) if expected > 0 else row.time_remaining
        left = f"{timedelta(seconds=seconds)} left" if seconds else ""
        if self._drawn:
            self._bar.update(self._row, left=left)
            self._bar.start()
            self._bar.refresh()
            return
        log.info(", ".join(filter(None, [f"{row.description}: {done}/{row.total}", note, left])))

    def set_total(self, total: int) -> None:
        """Change how much there is to do."""
        self._bar.update(self._row, total=total)

    def close(self) -> None:
        """Take the bar off the screen."""
        if self._bar.live.is_started:
            self._bar.stop()


def with_progress(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    """The items, while showing how many of them are done."""
    with closing(ProgressBar(title, total)) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done)
