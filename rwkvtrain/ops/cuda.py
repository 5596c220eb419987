"""The CUDA backend: `cuda/*.cu`, compiled for the card at hand and launched on torch's stream."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from rwkvtrain.ops import glue, head_glue, nvrtc, wkv_glue, wkv_tiles
from rwkvtrain.ops.backend import BackendError
from rwkvtrain.ops.build import read_sources
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, Kernel, as_c, kernel_of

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


class Problem(NamedTuple):
    """All that a launch's geometry may depend on."""

    batch: int
    time: int
    channels: int
    head_size: int
    t_max: int


class Geometry(NamedTuple):
    blocks: int
    threads_x: int
    threads_y: int = 1


def _by_elements(problem: Problem) -> Geometry:
    elements = problem.batch * problem.time * problem.channels
    return Geometry(math.ceil(elements / (THREADS * STEPS)), THREADS)


def _by_tokens(problem: Problem) -> Geometry:
    return Geometry(problem.batch * problem.time, THREADS)


def _by_runs_of_tokens(problem: Problem) -> Geometry:
    return Geometry(problem.batch * math.ceil(problem.time / MIX_ROWS), THREADS)


def _by_lanes(problem: Problem) -> Geometry:
    blocks = problem.batch * math.ceil(problem.channels / LANES)
    return Geometry(blocks, LANES, chunks_per_block(problem.t_max))


def _by_channels(problem: Problem) -> Geometry:
    return Geometry(problem.batch * math.ceil(problem.channels / 32), 32)


def _by_heads(problem: Problem) -> Geometry:
    return Geometry(problem.batch * problem.channels // problem.head_size, problem.head_size)


def _by_heads_and_runs(problem: Problem) -> Geometry:
    heads, threads, _ = _by_heads(problem)
    return Geometry(heads * math.ceil(problem.time / MIX_ROWS), threads)


@dataclass(frozen=True)
class CudaKernel(Kernel):
    """Its source is `cuda/SOURCE.cu`."""

    geometry: Callable[[Problem], Geometry]
    # For a scan, which runs in spans of --t_max: the steps between the states that it saves.
    saved_every: Callable[[int], int] | None = None
    defines: tuple[str, ...] = ()  # where one source has several builds


def _in_tiles(passes: wkv_tiles.Passes) -> CudaKernel:
    def by_tiles(problem: Problem) -> Geometry:
        blocks = passes.tile.blocks(problem.batch, problem.time, problem.channels)
        return Geometry(blocks, passes.tile.threads)

    return CudaKernel("wkv_tiled", None, by_tiles, defines=passes.defines)


def _every_round(t_max: int) -> int:
    return STEPS * chunks_per_block(t_max)


def _every_chunk(t_max: int) -> int:
    return STEPS


KERNELS = {
    "mix": CudaKernel("mix", glue.mix, _by_runs_of_tokens),
    "wkv4": CudaKernel("wkv4", glue.keeping_inputs, _by_lanes, _every_round),
    "lif": CudaKernel("lif", glue.keeping_inputs, _by_lanes, _every_chunk),
    "gated_lif": CudaKernel("lif", glue.keeping_inputs, _by_lanes, _every_chunk),
    "gated_add": CudaKernel("pointwise", glue.keeping_inputs, _by_elements),
    "squared_relu": CudaKernel("pointwise", glue.keeping_output, _by_elements),
    "dropout": CudaKernel("pointwise", glue.dropout, _by_elements),
    "cross_entropy": CudaKernel("loss", None, _by_tokens),
    "wkv5": CudaKernel("heads", wkv_glue.Tiled(head_glue.DECAYING), _by_heads),
    "wkv6": CudaKernel("heads", wkv_glue.Tiled(head_glue.DECAYING), _by_heads),
    "wkv7": CudaKernel("heads", wkv_glue.Tiled(head_glue.ERASING), _by_heads),
    **{passes.op.name: _in_tiles(passes) for passes in wkv_tiles.PASSES.values()},
    "mix6": CudaKernel("heads", head_glue.per_token, _by_heads_and_runs),
    "keys7": CudaKernel("heads", head_glue.per_token, _by_heads_and_runs),
    "values7": CudaKernel("heads", head_glue.per_token, _by_heads_and_runs),
    "norm6": CudaKernel("heads", head_glue.per_token, _by_heads_and_runs),
    "norm7": CudaKernel("heads", head_glue.per_token, _by_heads_and_runs),
    "classic": CudaKernel("classic", None, _by_channels),  # only `bench` launches it
}


def source_of(op: Op) -> str:
    return kernel_of(op, KERNELS).source


def defines(op: Op, dtype: torch.dtype, t_max: int) -> list[str]:
    sizes = {"T_MAX": t_max, "LANES": LANES, "CHUNKS": chunks_per_block(t_max), "STEPS": STEPS}
    sizes |= {"THREADS": THREADS, "MIX_ROWS": MIX_ROWS, "SIZE": op.size} | head_glue.DEFINES
    element = str(dtype).removeprefix("torch.").upper()
    own = kernel_of(op, KERNELS).defines
    return [f"-DELEMENT_{element}", *own, *(f"-D{name}={size}" for name, size in sizes.items())]


def sources(op: Op) -> dict[str, str]:
    return read_sources(f"{source_of(op)}.cu", "*.cuh", "shared/*.h")


def geometry(op: Op, batch: int, time: int, channels: int, t_max: int) -> Geometry:
    return kernel_of(op, KERNELS).geometry(Problem(batch, time, channels, op.size, t_max))


class CudaBackend(CompiledBackend):
    name = "cuda"
    kernels = KERNELS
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
        count = attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.processors: int = _call(driver.cuDeviceGetAttribute, count, card)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, card)
        self._kernels: dict[tuple[object, ...], Any] = {}
        self._modules: dict[tuple[object, ...], Any] = {}
        self.description = "NVRTC {}.{}, sm_{}, T_MAX {}".format(*nvrtc.version(), self.arch, t_max)

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        saved_every = kernel_of(op, KERNELS).saved_every
        assert saved_every
        per_span = math.ceil(min(time, self.t_max) / saved_every(self.t_max))
        return math.ceil(time / self.t_max), per_span * state.numel()

    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        batch, time, channels = sequence.shape
        blocks, x, y = geometry(op, batch, time, channels, self.t_max)
        grid, block, shared_bytes = (blocks, 1, 1), (x, y, 1), 0
        where = *grid, *block, shared_bytes, self.stream()
        longest = self.t_max if kernel_of(op, KERNELS).saved_every else time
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
        return nvrtc.compile_cubin(f"{source_of(op)}.cu", sources(op), options, self.arch).image

    def _kernel(self, op: Op, direction: str, dtype: torch.dtype) -> Any:
        module = source_of(op), kernel_of(op, KERNELS).defines, op.size, dtype
        name = f"{op.name}_{direction}".encode()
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
