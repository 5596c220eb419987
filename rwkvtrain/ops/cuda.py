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
from rwkvtrain.ops.backend import LIF, BackendError, CompiledBackend, Op
from rwkvtrain.ops.build import read_sources

# Sixteen fp16 channels fill a 32-byte memory sector, and give 144 blocks at batch 3, width 768.
LANES = 16
STEPS = 8
MOST_CHUNKS = 16


class _Span(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("time", "channels", "start", "length")]


def chunks_per_block(t_max: int) -> int:
    return min(MOST_CHUNKS, math.ceil(t_max / STEPS))


def defines(dtype: torch.dtype, t_max: int) -> list[str]:
    sizes = {"T_MAX": t_max, "LANES": LANES, "CHUNKS": chunks_per_block(t_max), "STEPS": STEPS}
    element = str(dtype).removeprefix("torch.").upper()
    return [f"-DELEMENT_{element}", *(f"-D{name}={size}" for name, size in sizes.items())]


def sources(op: Op) -> dict[str, str]:
    return read_sources("", f"{op.name}.cu", "*.cuh")


class CudaBackend(CompiledBackend):
    name = "cuda"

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
        self._kernels: dict[tuple[str, torch.dtype], dict[str, Any]] = {}
        self.description = "NVRTC {}.{}, sm_{}, T_MAX {}".format(*nvrtc.version(), self.arch, t_max)

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        every = STEPS if op is LIF else STEPS * chunks_per_block(self.t_max)
        per_span = math.ceil(min(time, self.t_max) / every)
        return math.ceil(time / self.t_max), per_span * state.numel()

    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Tensor]) -> None:
        batch, time, channels = sequence.shape
        sequential = op is LIF and direction == "forward"
        block = (LANES, 1 if sequential else chunks_per_block(self.t_max), 1)
        grid = (batch * math.ceil(channels / LANES), 1, 1)
        state, saved, *others = arguments
        spans = list(enumerate(range(0, time, self.t_max)))
        with self._current_context():
            kernel = self._kernel(op, sequence.dtype)[direction]
            for index, start in spans if direction == "forward" else reversed(spans):
                values: list[Any] = [_Span(time, channels, start, min(self.t_max, time - start))]
                values += [ctypes.c_void_p(t.data_ptr()) for t in (state, saved[index], *others)]
                packed = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
                where = (*grid, *block, 0, self.stream())
                _call(driver.cuLaunchKernel, kernel, *where, ctypes.addressof(packed), 0)

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def cubin(self, op: Op, dtype: torch.dtype) -> bytes:
        options = defines(dtype, self.t_max)
        return nvrtc.compile_cubin(f"{op.name}.cu", sources(op), options, self.arch).image

    def _kernel(self, op: Op, dtype: torch.dtype) -> dict[str, Any]:
        if (op.name, dtype) not in self._kernels:
            module = _call(driver.cuModuleLoadData, self.cubin(op, dtype))
            self._kernels[op.name, dtype] = {
                way: _call(driver.cuModuleGetFunction, module, f"{op.name}_{way}".encode())
                for way in ("forward", "backward")
            }
        return self._kernels[op.name, dtype]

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
