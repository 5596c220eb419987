"""Time rivals in turns, so that a machine whose speed drifts treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from rwkvtrain.base import hardware

Work = Callable[[], object]
_QUEUED_SECONDS = 0.02
_SLOW_SECONDS = 2.0


def race(rivals: Mapping[str, Work], device: torch.device, seconds: float) -> dict[str, float]:
    """Each rival's median time, over as many rounds as fit into `seconds`, and at least one.

    A slow rival that takes over half of `seconds` is timed just once, in its warm-up.
    """
    deadline = time.monotonic() + seconds
    first = {name: _time(work, device) for name, work in rivals.items()}
    racing = [name for name in rivals if first[name] < max(seconds / 2, _SLOW_SECONDS)]
    deadline += sum(first[name] for name in rivals if name not in racing)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    while racing and (time.monotonic() < deadline or not times[racing[0]]):
        for name in racing:
            earlier = times[name][-1] if times[name] else first[name]
            repeats = max(1, int(_QUEUED_SECONDS / earlier))
            times[name].append(_time(rivals[name], device, repeats))
    return {name: statistics.median(times[name] or [first[name]]) for name in rivals}


def _time(work: Work, device: torch.device, repeats: int = 1) -> float:
    hardware.finish(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    hardware.finish(device)
    return (time.perf_counter() - began) / repeats
