"""Time that the device spends on stretches of work, measured without waiting for it."""

import time
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stretches: list[list[Any]] = []

    def start(self, *_: object) -> None:
        self._stretches.append([self._now()])

    def stop(self, *_: object) -> None:
        """Of several stops, the last counts. Both methods can serve as torch hooks."""
        if self._stretches:
            began = self._stretches[-1][0]
            self._stretches[-1] = [began, self._now()]

    def take_seconds(self) -> float:
        """The sum since the last call. The device must have finished that work."""
        done, self._stretches = [pair for pair in self._stretches if len(pair) == 2], []
        if self._on_gpu:
            return sum(first.elapsed_time(last) for first, last in done) / 1000
        return sum(last - first for first, last in done)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
