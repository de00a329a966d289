"""How messages and errors reach the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from seglab.errors import Interrupted, SeglabError

INTERRUPTED_STATUS = 130


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # Looked up on each call, because a progress bar swaps the stream to print above itself.
        print(prefix + self.format(record), file=sys.stdout, flush=True)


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
def plain_errors() -> Iterator[None]:
    """Turn a fault that is the user's to mend into its message and a non-zero exit."""
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        raise SystemExit(INTERRUPTED_STATUS) from None
    except (SeglabError, OSError) as error:
        if _debugging():
            raise
        print(f"Error: {error}", file=sys.stderr)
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
