"""How messages and errors reach the terminal."""

import logging
import logging.handlers
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import rich.console
from rich.segment import Segment

from seglab.errors import Interrupted, SeglabError
from seglab.wording import printable

INTERRUPTED_STATUS = 130
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]+")
"""Not unusual spaces and joiners: a printed command has to keep those of its paths."""


def _as_text(lines: str) -> str:
    """So that no name can steer the terminal."""
    return CONTROL_CODES.sub(lambda codes: printable(codes[0]), lines)


def say(text: str) -> None:
    """Print a line, and carry on if the reader of a pipe, such as `head`, has seen enough."""
    try:
        print(_as_text(text), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Console(rich.console.Console):
    """rich's console, through which only its own control codes pass."""

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else segment._replace(text=_as_text(segment.text))


class PlainFormatter(logging.Formatter):
    """Gives printable lines."""

    def format(self, record: logging.LogRecord) -> str:
        return _as_text(super().format(record))


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        say(prefix + self.format(record))


@contextmanager
def show_messages() -> Iterator[None]:
    """Print seglab's log messages as plain lines; `SEGLAB_DEBUG=1` adds the debug ones."""
    logger = logging.getLogger("seglab")
    if any(isinstance(handler, _TerminalHandler) for handler in logger.handlers):
        yield
        return
    handler, level, propagate = _TerminalHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if _debugging() else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def overheard() -> Iterator[list[logging.LogRecord]]:
    """A list that fills with seglab's messages as they are shown."""
    logger, handler = logging.getLogger("seglab"), logging.handlers.BufferingHandler(sys.maxsize)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn a fault that is the user's to mend into its message and a non-zero exit."""
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as stop:
        print(_as_text(str(stop)) or "Stopped.", file=sys.stderr)
        raise SystemExit(INTERRUPTED_STATUS) from None
    except (SeglabError, OSError) as error:
        if _debugging():
            raise
        print(_as_text(f"Error: {error}"), file=sys.stderr)
        raise SystemExit(1) from None


def _debugging() -> bool:
    return "1" in (os.environ.get("SEGLAB_DEBUG"), os.environ.get("HYDRA_FULL_ERROR"))


@contextmanager
def quiet(*names: str, level: int = logging.ERROR) -> Iterator[None]:
    """Let the named loggers say nothing below `level`."""
    before = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in before:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, old in before.items():
            logger.setLevel(old)
