"""Reasons to stop a run before its end: signals, the clock, a lost launcher, too little memory."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.schedule import largest_divisor
from rwkvtrain.config.settings import Settings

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


@contextmanager
def memory_explained(settings: Settings, training: bool = True) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "; or ".join(_memory_advice(settings, training))
        raise UserError(
            f"Out of memory at --batch_size {settings.batch_size or 'auto'}. Try {advice}."
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return exhausted or any(text in str(error) for text in ("allocate memory", "ALLOC_FAILED"))


def _memory_advice(settings: Settings, training: bool) -> Iterator[str]:
    size = settings.batch_size
    if size > 1:
        smaller = largest_divisor(size, size // 2)
        turns = f" --grad_accum {settings.grad_accum * size // smaller} (the same global batch)"
        yield f"--batch_size {smaller}{turns * training}"
    if training and not settings.grad_cp:
        yield "--grad_cp, which recomputes activations"
    if training and size == 1:
        yield "--deepspeed zero2-offload or zero3, which take optimizer and weights off the card"
    yield f"--ctx_len {max(1, settings.ctx_len // 2)}"
