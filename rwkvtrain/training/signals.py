"""Signals that stop a run before its end, and the loss of its launcher, which counts as one."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass
class StopRequest:
    number: int = 0  # of the signal; 0 while there has been none
    since: float = 0.0


@contextmanager
def signals_deferred() -> Iterator[StopRequest]:
    """Note SIGTERM and Ctrl-C instead of dying. A later, second Ctrl-C still interrupts."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        # A terminal and a launcher may both pass on one key press, so a quick repeat is no second.
        if not request.number:
            request.number, request.since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.since > 1:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def tied_to_launcher() -> Iterator[None]:
    """Treat the launcher's death as SIGTERM; otherwise its workers would train on unseen."""
    launcher, over = os.getppid(), threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            if os.getppid() != launcher:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
