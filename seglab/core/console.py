"""Terminal output: log messages, errors and progress bars."""

from __future__ import annotations

import html
import io
import logging
import logging.handlers
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.segment import Segment

from seglab.core.errors import Interrupted, SeglabError
from seglab.core.formatting import printable

log = logging.getLogger(__name__)

Item = TypeVar("Item")
SECONDS_BETWEEN_REDRAWS, SECONDS_BETWEEN_LINES = 0.2, 30
INTERRUPTED_STATUS = 130
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]+")
"""Unusual spaces and joiners are not escaped, so that a printed path can still be copied."""


class ProgressBar:
    """A progress bar with a status text and the remaining time. Quick work shows nothing.

    Outside a terminal or a notebook, or with `drawn=False`, it logs an occasional line instead.
    `seconds`, the expected duration, caps the remaining time, which slow first steps would inflate.
    """

    def __init__(
        self, title: str, total: int, done: int = 0, drawn: bool = True, seconds: float = 0
    ) -> None:
        self._shown_at, self._expected_end = time.monotonic(), time.monotonic() + seconds
        self._bar = Progress(
            *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            "{task.fields[status]}",
            console=(console := Console()),
            auto_refresh=False,  # A refresh thread is unsafe when loader workers fork.
            transient=True,
            speed_estimate_period=300,
        )
        self._bar.add_task(title, total=total, completed=done, status="")
        self._task = self._bar.tasks[0]
        self._drawn = drawn and (console.is_jupyter or console.is_terminal)
        self._in_notebook: Any = None

    def update(self, done: int, note: str = "") -> None:
        self._bar.update(self._task.id, completed=done)
        gap = SECONDS_BETWEEN_REDRAWS if self._drawn else SECONDS_BETWEEN_LINES
        if (now := time.monotonic()) - self._shown_at < gap:
            return
        self._shown_at, expected = now, round(self._expected_end - now)
        seconds = self._task.time_remaining or 0
        seconds = min(seconds, expected) if expected > 0 else seconds
        self.draw(done, note, f"{timedelta(seconds=seconds)} left" if seconds else "")

    def draw(self, done: int, *notes: str) -> None:
        """Draw the bar now. One that is not drawn logs a line, if it is given `notes`."""
        task, status = self._task, list(filter(None, notes))
        self._bar.update(task.id, completed=done, status=", ".join(status))
        text = ", ".join([f"{task.description}: {done}/{task.total}", *status])
        if self._drawn and self._bar.console.is_jupyter:
            # rich would draw in a widget, which leaves an error in the saved notebook.
            from IPython.display import HTML, display

            bar = f'<progress value="{done}" max="{task.total}"></progress> {html.escape(text)}'
            self._in_notebook = self._in_notebook or display(HTML(bar), display_id=True)
            self._in_notebook.update(HTML(bar))
        elif self._drawn:
            self._bar.start()
            self._bar.refresh()
        elif notes:
            log.info("%s", text)

    def set_total(self, total: int) -> None:
        self._bar.update(self._task.id, total=total)

    def close(self) -> None:
        if self._in_notebook:
            self._in_notebook.update({"text/plain": ""}, raw=True)
        if self._bar.live.is_started:
            self._bar.stop()


def with_progress(items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    with closing(ProgressBar(title, total)) as bar:
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done)


def _escape_control_codes(lines: str) -> str:
    """Escape control characters, so that a file name cannot send commands to the terminal."""
    return CONTROL_CODES.sub(lambda codes: printable(codes[0]), lines)


def _escape_unencodable() -> None:
    """Make stdout write an escape sequence, not raise, for a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def print_line(text: str) -> None:
    """Print a line with control characters escaped. A closed pipe (`| head`) is ignored."""
    try:
        _escape_unencodable()
        print(_escape_control_codes(text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Console(rich.console.Console):
    """A rich console that escapes the control characters in the text that it prints."""

    def __init__(self, **options: Any) -> None:
        _escape_unencodable()
        super().__init__(**options)

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **options):
            text = segment.text if segment.control else _escape_control_codes(segment.text)
            yield segment._replace(text=text)


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape_control_codes(super().format(record))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print_line(prefix + self.format(record))


TERMINAL = _TerminalHandler()


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Attach `handler` to seglab's logger inside this context, then detach and close it."""
    logging.getLogger("seglab").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("seglab").removeHandler(handler)
        handler.close()


@contextmanager
def show_messages(only: Callable[[logging.LogRecord], bool] = bool) -> Iterator[None]:
    """Print seglab's log messages inside this context, or `only` some of them.

    `SEGLAB_DEBUG=1` prints them all, and debug messages too.
    """
    logger = logging.getLogger("seglab")
    with ExitStack() as stack:
        if TERMINAL not in logger.handlers:
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate, level = False, logging.DEBUG if _debugging() else logging.INFO
            stack.enter_context(logging_to(TERMINAL))
            stack.enter_context(quiet("seglab", level=level))
        stack.callback(setattr, TERMINAL, "filters", TERMINAL.filters)
        TERMINAL.filters = [] if _debugging() else [*TERMINAL.filters, only]
        yield


@contextmanager
def recorded_messages() -> Iterator[list[logging.LogRecord]]:
    """Collect seglab's log records in a list, in addition to their normal output."""
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    with logging_to(handler):
        yield handler.buffer
        handler.buffer = []  # Closing the handler empties its buffer.


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report a `SeglabError` or `OSError` without a traceback, and exit with a non-zero status."""
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as stop:
        print(_escape_control_codes(str(stop)) or "Stopped.", file=sys.stderr)
        raise SystemExit(INTERRUPTED_STATUS) from None
    except (SeglabError, OSError) as error:
        if _debugging():
            raise
        print(_escape_control_codes(f"Error: {error}"), file=sys.stderr)
        raise SystemExit(1) from None


def _debugging() -> bool:
    return "1" in (os.environ.get("SEGLAB_DEBUG"), os.environ.get("HYDRA_FULL_ERROR"))


@contextmanager
def quiet(*names: str, level: int = logging.ERROR) -> Iterator[None]:
    before = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in before:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, old in before.items():
            logger.setLevel(old)
