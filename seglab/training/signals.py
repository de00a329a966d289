"""Turning a stop signal into a flag that the training loop checks between steps."""

from __future__ import annotations

import logging
import signal
import threading
from typing import Any

from seglab.core.errors import Interrupted
from seglab.core.parallel import STOP_SIGNALS, WARNING_SIGNALS

log = logging.getLogger(__name__)


class StopRequest:
    """A context that catches Ctrl-C and SIGTERM and sets `requested`, so training can save.

    A second Ctrl-C stops at once. A scheduler's time limit warning (SIGUSR1 or SIGUSR2) is caught
    too, and on exit goes to the previous handler, such as submitit's, which requeues the job.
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
        """Install the stop signal handlers. Call it again if a library has replaced them."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def _handle(self, number: int, _: object) -> None:
        self.requested = True
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
