"""The CUDA backend: `cuda/*.cu`, compiled for the card at hand and launched on torch's stream."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from rwkvtrain.ops import nvrtc
from rwkvtrain.ops.backend import BackendError
from rwkvtrain.ops.build import read_sources
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, as_c
from rwkvtrain.ops.heads import ANCHOR_EVERY

# Sixteen fp16 channels fill a 32-byte memory sector, and give 144 blocks at batch 3, width 768.
LANES = 16
STEPS = 8
MOST_CHUNKS = 16
THREADS = 256  # in a block of the kernels that are no recurrences
MIX_ROWS = 8  # more would spill registers in mix_backward


class _Span(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("batch", "time", "channels", "start", "length")]


def chunks_per_block(t_max: int) -> int:
    return min(MOST_CHUNKS, math.ceil(t_max / STEPS))


def defines(op: Op, dtype: torch.dtype, t_max: int) -> list[str]:
    sizes = {"T_MAX": t_max, "LANES": LANES, "CHUNKS": chunks_per_block(t_max), "STEPS": STEPS}
    sizes |= {
        "THREADS": THREADS,
        "MIX_ROWS": MIX_ROWS,
        "SIZE": op.size,
        "ANCHOR_EVERY": ANCHOR_EVERY,
    }
    element = str(dtype).removeprefix("torch.").upper()
    return [f"-DELEMENT_{element}", *(f"-D{name}={size}" for name, size in sizes.items())]


def sources(op: Op) -> dict[str, str]:
    return read_sources(f"{op.source}.cu", "*.cuh", "shared/*.h")


def geometry(op: Op, batch: int, time: int, channels: int, t_max: int) -> tuple[int, int, int]:
    """(blocks, threads along x, threads along y)."""
    match op.source:
        case "pointwise":
            return math.ceil(batch * time * channels / (THREADS * STEPS)), THREADS, 1
        case "mix":
            return batch * math.ceil(time / MIX_ROWS), THREADS, 1
        case "heads":
            runs = 1 if op.state_rows else math.ceil(time / MIX_ROWS)
            return batch * runs * channels // op.size, op.size, 1
        case "loss":
            return batch * time, THREADS, 1
        case "classic":
            return batch * math.ceil(channels / 32), 32, 1
    return batch * math.ceil(channels / LANES), LANES, chunks_per_block(t_max)


class CudaBackend(CompiledBackend):
    name = "cuda"
    mix_rows = MIX_ROWS

    def __init__(self, device: torch.device, t_max: int) -> None:
        self.device, self.t_max = device, t_max
        _call(driver.cuInit, 0)
        card = _call(driver.cuDeviceGet, device.index or 0)
        attributes = driver.CUdevice_attribute
        major, minor = (
            _call(driver.cuDeviceGetAttribute, attribute, card)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch = 10 * major + minor
        self._context = _call(driver.cuDevicePrimaryCtxRetain, card)
        self._kernels: dict[tuple[object, ...], Any] = {}
        self._modules: dict[tuple[object, ...], Any] = {}
        self.description = "NVRTC {}.{}, sm_{}, T_MAX {}".format(*nvrtc.version(), self.arch, t_max)

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        every = STEPS if op.source == "lif" else STEPS * chunks_per_block(self.t_max)
        per_span = math.ceil(min(time, self.t_max) / every)
        return math.ceil(time / self.t_max), per_span * state.numel()

    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        batch, time, channels = sequence.shape
        blocks, x, y = geometry(op, batch, time, channels, self.t_max)
        where = blocks, 1, 1, x, y, 1, 0, self.stream()
        longest = self.t_max if op.source in ("wkv4", "lif") else time
        spans = list(enumerate(range(0, time, longest)))
        values = [None, *map(as_c, arguments)]
        with self._current_context():
            kernel = self._kernel(op, direction, sequence.dtype)
            for index, start in spans if direction == "forward" else reversed(spans):
                values[0] = _Span(batch, time, channels, start, min(longest, time - start))
                if len(spans) > 1:
                    values[2] = as_c(arguments[1][index])  # each span has its own saved states
                packed = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))  # type: ignore[arg-type]
                _call(driver.cuLaunchKernel, kernel, *where, ctypes.addressof(packed), 0)

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def cubin(self, op: Op, dtype: torch.dtype) -> bytes:
        options = defines(op, dtype, self.t_max)
        return nvrtc.compile_cubin(f"{op.source}.cu", sources(op), options, self.arch).image

    def _kernel(self, op: Op, direction: str, dtype: torch.dtype) -> Any:
        module, name = (op.source, op.size, dtype), f"{op.name}_{direction}".encode()
        if (module, name) not in self._kernels:
            if module not in self._modules:
                self._modules[module] = _call(driver.cuModuleLoadData, self.cubin(op, dtype))
            found = _call(driver.cuModuleGetFunction, self._modules[module], name)
            self._kernels[module, name] = found
        return self._kernels[module, name]

    @contextmanager
    def _current_context(self) -> Iterator[None]:
        # Autograd's thread may have no current context, or that of another card.
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(
            f"{function.__name__} gave {status.name}. Check that the NVIDIA driver is new enough "
            "for torch's CUDA version; `rwkvtrain doctor` shows both"
        )
    return results[0] if results else None
