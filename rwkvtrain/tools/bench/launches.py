"""How often a step calls on the device, and how long the device then works."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from rwkvtrain.base import hardware
from rwkvtrain.tools.bench.timing import Work

_WITHOUT_WORK = {"_unsafe_view", "promote_types", "set_", "_local_scalar_dense"}
_LAUNCHING = ("LaunchKernel", "GraphLaunch", "MemcpyAsync", "MemsetAsync")


class Activity(NamedTuple):
    launches: int  # a graph is one
    busy_seconds: float | None  # only of a GPU


class TorchCalls(TorchDispatchMode):
    """Counts the calls that would launch work on a GPU. Our own kernels are not among them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        is_free = function.is_view or "empty" in name or name in _WITHOUT_WORK
        if not is_free and function.namespace != "profiler":
            self.counts[name] += 1
        return function(*arguments, **keywords or {})


def observe(step: Work, device: torch.device) -> Activity:
    if device.type != "cuda":
        with TorchCalls() as calls:
            step()
        return Activity(calls.counts.total(), None)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as found:
        step()
        hardware.finish(device)
    events = [event for event in found.events() if not event.is_user_annotation]
    on_card = [event.time_range for event in events if event.device_type == DeviceType.CUDA]
    return Activity(
        launches=sum(any(word in event.name for word in _LAUNCHING) for event in events),
        # Where the profiler may not read the card, it sees nothing there.
        busy_seconds=covered([(span.start, span.end) for span in on_card]) / 1e6 or None,
    )


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union, since streams overlap."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
