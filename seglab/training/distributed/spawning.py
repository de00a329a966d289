"""Starting one process for each device of this machine, and waiting for their result."""

from __future__ import annotations

import math
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, TypeVar

import psutil

from seglab.core.allocator import importing
from seglab.core.errors import Interrupted, SeglabError
from seglab.training.distributed.environment import DistributedEnvironment
from seglab.training.signals import StopRequest

Outcome = TypeVar("Outcome")

POLL_SECONDS = 0.05
EXIT_GRACE_SECONDS = 5.0


def spawn_ranks(work: Callable[[DistributedEnvironment], Outcome], devices: int) -> Outcome:
    """Run the picklable `work` in one new process for each device. Return rank zero's result.

    The processes do not rerun the command line, which could start other jobs of a Hydra sweep. They
    meet through a private file and talk over loopback, so no port is open to the network.
    """
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, own in interfaces if any(x.address == "127.0.0.1" for x in own))
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.realpath, sys.path))
    with tempfile.TemporaryDirectory(prefix="seglab-") as folder, StopRequest() as stop:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        command = [sys.executable, "-m", __name__, folder, str(devices)]
        # A new session keeps the terminal's Ctrl-C from the ranks. This process forwards it.
        start = partial(Popen, stdin=PIPE, bufsize=0, env=variables, start_new_session=True)
        processes = [start([*command, str(rank)]) for rank in range(devices)]
        try:
            statuses = _wait(processes, stop)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
        return _outcome(Path(folder), statuses, stop)


def _wait(processes: list[Popen[Any]], stop: StopRequest) -> list[int | None]:
    """Return the exit statuses. Once one rank has failed, the others get only a few seconds."""
    deadline, uninformed = math.inf, [process.stdin for process in processes if process.stdin]
    while None in (statuses := [process.poll() for process in processes]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + EXIT_GRACE_SECONDS)
        if time.monotonic() > deadline:
            break
        while stop.requested and uninformed:
            with suppress(OSError):  # The rank has already ended.
                uninformed.pop().write(b"s")  # On Windows, `terminate` would not let it save.
        time.sleep(POLL_SECONDS)
    return statuses


def _outcome(folder: Path, statuses: list[int | None], stop: StopRequest) -> Any:
    """Return the run's result, or raise the error that best explains why there is none."""
    outcomes = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    first = outcomes[0] if outcomes else SeglabError(f"The ranks ended with statuses {statuses}.")
    if not isinstance(first, SeglabError):
        return first
    if isinstance(first, Interrupted):
        raise first
    if stop.requested:
        raise Interrupted("Stopped.")
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
            raise SeglabError(f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
    # Printed only if no rank was killed, as the tracebacks would then show just a lost connection.
    for path in sorted(folder.glob("traceback-*"))[:1]:
        print(path.read_text(encoding="utf-8"), file=sys.stderr)
    raise first


def _serve(folder: Path, devices: int, rank: int) -> None:
    """The entry point of a spawned rank: call the pickled function, save its result or error."""
    threading.Thread(target=_follow_parent, daemon=True).start()
    store = str(folder / "store")
    environment = DistributedEnvironment(rank=rank, count=devices, devices=devices, file=store)
    try:
        with importing():
            work = pickle.loads((folder / "work").read_bytes())
        outcome = work(environment)
    except SeglabError as error:
        outcome = error
    except Exception as error:
        (folder / f"traceback-{rank}").write_text(traceback.format_exc(), encoding="utf-8")
        outcome = SeglabError(f"Rank {rank} failed: {type(error).__name__}: {error}")
    (folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    sys.exit(isinstance(outcome, SeglabError) and not isinstance(outcome, Interrupted))


def _follow_parent() -> None:
    """Ask this rank to save and stop when its parent writes a byte. Exit when the parent ends."""
    while os.read(0, 1):
        signal.raise_signal(signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
