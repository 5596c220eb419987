"""Time intervals of a step on the device and on the host, by CUDA events and without a sync."""

import time
from typing import Any, NamedTuple

import torch


class Elapsed(NamedTuple):
    """Seconds. The device's clock runs on while it waits for the host's next launch."""

    device: float
    host: float


class _Mark(NamedTuple):
    event: Any
    time: float


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._intervals: list[list[_Mark]] = []

    def start(self, *_: object) -> None:
        self._intervals.append([self._now()])

    def stop(self, *_: object) -> None:
        """Of several stops, the last counts. Both methods can serve as torch hooks."""
        if self._intervals:
            began = self._intervals[-1][0]
            self._intervals[-1] = [began, self._now()]

    def take(self) -> Elapsed:
        """The sums since the last call. The device must have finished that work."""
        done, self._intervals = [pair for pair in self._intervals if len(pair) == 2], []
        host = sum(last.time - first.time for first, last in done)
        if not self._on_gpu:
            return Elapsed(device=host, host=host)
        device = sum(first.event.elapsed_time(last.event) for first, last in done) / 1000
        return Elapsed(device=device, host=host)

    def _now(self) -> _Mark:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else None
        if event is not None:
            event.record()
        return _Mark(event, time.perf_counter())
