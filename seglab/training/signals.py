"""Turning a stop signal into a flag that the training loop checks between steps."""

from __future__ import annotations

import logging
import signal
import threading
from types import FrameType
from typing import Any

from seglab.core.errors import Interrupted
from seglab.core.parallel import STOP_SIGNALS, WARNING_SIGNALS

log = logging.getLogger(__name__)


class StopRequest:
    """A context in which a stop signal only sets `requested`. A second Ctrl-C stops at once.

    On exit, a scheduler's warning signal is forwarded to the previous handler, such as the one with
    which submitit requeues the job.
    """

    def __init__(self) -> None:
        self.requested = False
        self._received: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        self.listen()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        handlers, self._previous = self._previous, {}
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for number in self._received & WARNING_SIGNALS:
            if callable(handlers[number]):
                if isinstance(error, Interrupted):  # The handler may end the process.
                    log.info("%s", str(error).partition(" To continue")[0])
                handlers[number](number, None)

    def listen(self) -> None:
        """Install the signal handlers, replacing any that a library has installed since."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.requested = True
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
