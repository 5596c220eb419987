"""What a device can do: from data sheets for --gpus, or measured on the device at hand."""

import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from rwkvtrain.base import hardware
from rwkvtrain.base.errors import UserError

GIB = 2**30
# Dense tensor-core TFLOP/s with fp32 sums, fp32 TFLOP/s, memory GB/s, GB/s over the best link
# between cards, compute capability, and the sizes in GiB that it comes in.
_DATA_SHEETS = {
    "P100": (0, 10, 732, 30, (6, 0), (16, 12)),
    "V100": (125, 15.7, 900, 60, (7, 0), (16, 32)),
    "T4": (65, 8.1, 320, 10, (7, 5), (16,)),
    "A10": (125, 31, 600, 20, (8, 6), (24,)),
    "A100": (312, 19.5, 1555, 200, (8, 0), (40, 80)),
    "L4": (121, 30, 300, 20, (8, 9), (24,)),
    "H100": (989, 67, 3350, 350, (9, 0), (80,)),
    "GTX1080Ti": (0, 11.3, 484, 10, (6, 1), (11,)),
    "RTX2080Ti": (54, 13.4, 616, 10, (7, 5), (11,)),
    "RTX3060": (25, 12.7, 360, 10, (8, 6), (12, 8)),
    "RTX3070": (41, 20.3, 448, 10, (8, 6), (8,)),
    "RTX3080": (60, 29.8, 760, 10, (8, 6), (10, 12)),
    "RTX3090": (71, 35.6, 936, 20, (8, 6), (24,)),
    "RTX4060Ti": (44, 22, 288, 10, (8, 9), (8, 16)),
    "RTX4070": (58, 29, 504, 10, (8, 9), (12,)),
    "RTX4080": (97, 48.7, 717, 10, (8, 9), (16,)),
    "RTX4090": (165, 82.6, 1008, 10, (8, 9), (24,)),
    "RTX5090": (209, 105, 1792, 20, (12, 0), (32,)),
    "RTXA6000": (155, 38.7, 768, 40, (8, 6), (48,)),
}
_BRANDS = r"nvidia|geforce|tesla|[rg]tx|[\s_]"
_BEST_SHARE_OF_PEAK = 0.75  # what a lone, large operation reaches, and so what measuring finds


@dataclass(frozen=True)
class Card:
    """Rates are peaks, per second. A process's share of a CPU is a card too."""

    name: str
    tensor_flops: float  # 0 without tensor cores
    flops: float
    bandwidth: float
    link: float
    capability: hardware.Capability | None  # None for a CPU
    memory: int  # that a process may use, in bytes
    overhead: int  # of that, what the process takes before any tensor


def parse(text: str) -> tuple[int, Card]:
    """`4xV100-16GB`; the count and the size may be left out."""
    plain = re.sub(r"^(\d+)\s*[x×*]", r"\1*", text.strip().lower())
    found = re.fullmatch(r"(?:(\d{1,5})\*)?(.+?)(?:[-:\s](\d{1,4})\s*g(?:i?b)?)?", plain)
    known = {re.sub(_BRANDS, "", name.lower()): name for name in _DATA_SHEETS}
    name = known.get(re.sub(f"{_BRANDS}|-", "", found[2])) if found else None
    if not (found and name and (count := int(found[1] or 1))):
        raise UserError(
            f"--gpus {text} is not understood. Write it like 4xV100-16GB, with one of "
            f"{', '.join(_DATA_SHEETS)}. For another card, run `plan` on it without --gpus."
        )
    tensor, flops, bandwidth, link, capability, sizes = _DATA_SHEETS[name]
    size = int(found[3] or sizes[0])
    rates = tensor * 1e12, flops * 1e12, bandwidth * 1e9, link * 1e9
    return count, Card(f"{name}-{size}GB", *rates, capability, size * GIB, GIB)


def at_hand(device: torch.device) -> Card:
    capability = hardware.capability(device)
    cores = capability is not None and capability >= (7, 0)
    tensor = _product_rate(device, torch.float16) if cores else 0.0
    rates = tensor, _product_rate(device, torch.float32), _copy_rate(device)
    # A GPU's context is already missing from its free memory; NCCL's buffers are still to come.
    overhead = GIB // 2 if capability else psutil.Process().memory_info().rss
    memory = hardware.free_memory(device) + (0 if capability else overhead)
    link = 20e9 if capability else 2e9
    return Card(hardware.describe(device), *rates, link, capability, memory, overhead)


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 2048 if device.type == "cuda" else 512
    first, second, result = torch.full((3, size, size), 0.01, device=device, dtype=dtype)
    return _peak(2 * size**3, lambda: torch.mm(first, second, out=result), device)


@functools.cache
def _copy_rate(device: torch.device) -> float:
    source, target = torch.ones(2, 1 << (24 if device.type == "cuda" else 21), device=device)
    return _peak(2 * source.nbytes, lambda: target.copy_(source), device)


def _peak(amount: int, work: Callable[[], object], device: torch.device) -> float:
    """From the best of many short tries, which is what the device gives when it is not shared."""
    times = []
    for _ in range(16):
        began = time.perf_counter()
        work()
        hardware.finish(device)
        times.append(time.perf_counter() - began)
    return amount / min(times) / _BEST_SHARE_OF_PEAK
