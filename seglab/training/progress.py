"""The progress bar. Where output goes to a file, an occasional line takes its place."""

from __future__ import annotations

import logging
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

log = logging.getLogger(__name__)

SECONDS_BETWEEN_REDRAWS = 0.2
SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """Steps done, the latest loss, and the time left."""

    def __init__(self, step: int, steps: int, enabled: bool) -> None:
        console = Console()
        self._drawn = enabled and console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description:<10}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # Loader workers fork, which does not mix with a drawing thread.
            transient=True,
            speed_estimate_period=300,
        )
        self._task = self._bar.add_task("training", total=steps, completed=step, note="")
        self._shown_at = time.monotonic()
        if self._drawn:
            self._bar.start()

    def training(self, step: int, loss: float) -> None:
        """Show that `step` steps are done."""
        self._bar.update(self._task, description="training", completed=step)
        self._show(f"loss {loss:.3f}")

    def validating(self, done: int, batches: int) -> None:
        """Show how far a validation has come."""
        self._bar.update(self._task, description="validating")
        self._show(f"batch {done}/{batches}")

    def close(self) -> None:
        """Take the bar off the screen."""
        if self._drawn:
            self._bar.stop()

    def _show(self, note: str) -> None:
        gap = SECONDS_BETWEEN_REDRAWS if self._drawn else SECONDS_BETWEEN_LINES
        if time.monotonic() - self._shown_at < gap:
            return
        self._shown_at = time.monotonic()
        if self._drawn:
            self._bar.update(self._task, note=note, refresh=True)
            return
        task = self._bar.tasks[0]
        left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        log.info("Step %d/%d: %s, %s%s", task.completed, task.total, task.description, note, left)
