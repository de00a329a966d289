"""Turning a signal to stop into a request that a training loop can answer between steps."""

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
    """While entered, a stop signal only sets `requested`. A second Ctrl-C does not wait.

    A scheduler's warning is passed on at the end, to a handler such as submitit's, which requeues.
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
        """Take the signals, also back from a library that has put in handlers of its own."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._note))

    def _note(self, number: int, _: FrameType | None) -> None:
        self.requested = True
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
