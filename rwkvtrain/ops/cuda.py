"""The CUDA backend: `cuda/*.cu`, compiled for the card at hand and launched on torch's stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from rwkvtrain.ops import glue, multihead_glue, nvrtc, wkv_glue, wkv_tiles
from rwkvtrain.ops.backend import BackendError
from rwkvtrain.ops.build import read_sources
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, Glue, Kernel, kernel_of
from rwkvtrain.ops.cuda_arguments import ArgumentBlock, flattened

# Sixteen fp16 channels fill a 32-byte memory sector, and give 144 blocks at batch 3, width 768.
LANES = 16
STEPS = 8
CHUNKS = 16
THREADS = 256  # in a block of the kernels that are no recurrences
BACKWARD_SLICE = 32  # tokens whose parameter gradients a thread keeps in registers
WARP = 32
VECTOR = 4  # channels per thread in token_shift.cu and per_token.cu
MAX_VECTOR = 8  # 16 bytes of fp16
PER_TOKEN_THREADS = 64
PER_TOKEN_FORWARD_SLICE = 2
MAX_LAUNCHES = 4096  # that stay prepared; scoring and generating may bring ever new shapes
_SAVED = 2  # the index of a scan's saved states; each launch of --t_max steps has its own part


class Layout(NamedTuple):
    """What a build may assume about its tensors. See cuda/vectors.cuh."""

    channels: int = 768
    aligned: bool = True


class Problem(NamedTuple):
    """All that a launch's geometry may depend on."""

    batch: int
    time: int
    channels: int
    op_size: int  # the head size, or the number of lerps
    t_max: int
    direction: str = "forward"
    aligned: bool = True


class Geometry(NamedTuple):
    blocks: int
    threads_x: int
    threads_y: int = 1


def _by_elements(problem: Problem) -> Geometry:
    elements = problem.batch * problem.time * problem.channels
    return Geometry(math.ceil(elements / (THREADS * STEPS)), THREADS)


def _by_tokens(problem: Problem) -> Geometry:
    warps = min(32, math.ceil(problem.channels / (WARP * MAX_VECTOR)))
    return Geometry(problem.batch * problem.time, WARP * warps)


def _by_tokens_in_half_blocks(problem: Problem) -> Geometry:
    # More threads would leave each too few registers for its summaries.
    warps = min(16, math.ceil(problem.channels / (WARP * MAX_VECTOR)))
    return Geometry(problem.batch * problem.time, WARP * warps)


def _by_whole_tokens(problem: Problem) -> Geometry:
    return Geometry(problem.batch * problem.time, THREADS)


def _token_shift_constants(num_lerps: int, layout: Layout) -> dict[str, int]:
    # More threads would leave each too few registers for its parameters and their gradients.
    max_warps = 8 if num_lerps > 3 else 16 if layout.aligned else 12
    warps = math.ceil(layout.channels / (WARP * VECTOR))
    slabs = math.ceil(warps / max_warps)
    threads = WARP * math.ceil(warps / slabs)
    return {
        "THREADS": threads,
        "SLABS": slabs,
        "WIDTH": layout.channels if layout.aligned else 0,
        "FORWARD_SLICE": max(1, 8 // slabs),
    }


def _by_token_slices(problem: Problem) -> Geometry:
    constants = _token_shift_constants(problem.op_size, Layout(problem.channels, problem.aligned))
    slice_length = constants["FORWARD_SLICE"] if problem.direction == "forward" else BACKWARD_SLICE
    return Geometry(problem.batch * math.ceil(problem.time / slice_length), constants["THREADS"])


def _by_lanes(problem: Problem) -> Geometry:
    return Geometry(problem.batch * math.ceil(problem.channels / LANES), LANES, CHUNKS)


def _by_channels(problem: Problem) -> Geometry:
    return Geometry(problem.batch * math.ceil(problem.channels / 32), 32)


def _by_heads(problem: Problem) -> Geometry:
    return Geometry(problem.batch * problem.channels // problem.op_size, problem.op_size)


def _head_lanes(head_size: int) -> int:
    """A power of two, as sums by shuffles need."""
    return 1 << (math.ceil(head_size / VECTOR) - 1).bit_length()


def _per_token_constants(head_size: int, _: Layout) -> dict[str, int]:
    return {
        "THREADS": PER_TOKEN_THREADS,
        "HEAD_LANES": _head_lanes(head_size),
        "FORWARD_SLICE": PER_TOKEN_FORWARD_SLICE,
    }


def _by_heads_and_slices(problem: Problem) -> Geometry:
    lanes = problem.channels // problem.op_size * _head_lanes(problem.op_size)
    slice_length = PER_TOKEN_FORWARD_SLICE if problem.direction == "forward" else BACKWARD_SLICE
    slices = problem.batch * math.ceil(problem.time / slice_length)
    return Geometry(slices * math.ceil(lanes / PER_TOKEN_THREADS), PER_TOKEN_THREADS)


@dataclass(frozen=True)
class CudaKernel(Kernel):
    """Its source is `cuda/SOURCE.cu`."""

    geometry: Callable[[Problem], Geometry]
    # For a scan, which takes --t_max steps per launch: the steps between the states that it saves.
    save_every: int = 0
    # If it has vector loads: what the width, or the head size, must divide by to use them.
    vector: int = 0
    # Further definitions for its build, from the op's size and the layout.
    constants: Callable[[int, Layout], dict[str, int]] = lambda size, layout: {}
    defines: tuple[str, ...] = ()  # where one source has several builds


def _in_tiles(build: wkv_tiles.TiledBuild) -> CudaKernel:
    def by_tiles(problem: Problem) -> Geometry:
        blocks = build.tile.blocks(problem.batch, problem.time, problem.channels)
        return Geometry(blocks, build.tile.threads)

    return CudaKernel("wkv_tiled", None, by_tiles, defines=build.defines)


def _scan(source: str, save_every: int) -> CudaKernel:
    return CudaKernel(source, glue.saving_inputs, _by_lanes, save_every, MAX_VECTOR)


def _pointwise(how: Glue) -> CudaKernel:
    return CudaKernel("pointwise", how, _by_elements, vector=MAX_VECTOR)


_PER_TOKEN = CudaKernel(
    "per_token",
    multihead_glue.per_token,
    _by_heads_and_slices,
    vector=VECTOR,
    constants=_per_token_constants,
)
KERNELS = {
    "token_shift": CudaKernel(
        "token_shift",
        glue.token_shift,
        _by_token_slices,
        vector=VECTOR,
        constants=_token_shift_constants,
    ),
    "wkv4": _scan("wkv4", save_every=STEPS * CHUNKS),
    "lif": _scan("lif", save_every=STEPS),
    "gated_lif": _scan("lif", save_every=STEPS),
    "gated_add": _pointwise(glue.saving_inputs),
    "squared_relu": _pointwise(glue.saving_output),
    "swiglu": _pointwise(glue.saving_inputs),
    "rope": CudaKernel("rope", glue.rope, _by_whole_tokens),
    "dropout": _pointwise(glue.dropout),
    "cross_entropy": CudaKernel("loss", None, _by_tokens, vector=MAX_VECTOR),
    "divergence": CudaKernel("divergence", None, _by_tokens_in_half_blocks, vector=MAX_VECTOR),
    "sample": CudaKernel("sample", None, _by_tokens_in_half_blocks),
    # Heads of 64 on sm_70 or later run wkv_tiled.cu, and all others heads.cu.
    "wkv5": CudaKernel("heads", wkv_glue.Tiled(multihead_glue.WKV6), _by_heads),
    "wkv6": CudaKernel("heads", wkv_glue.Tiled(multihead_glue.WKV6), _by_heads),
    "wkv7": CudaKernel("heads", wkv_glue.Tiled(multihead_glue.WKV7), _by_heads),
    **{build.op.name: _in_tiles(build) for build in wkv_tiles.TILED_BUILDS.values()},
    "ddlerp": _PER_TOKEN,
    "kv_update": _PER_TOKEN,
    "gated_group_norm6": _PER_TOKEN,
    "gated_group_norm7": _PER_TOKEN,
    "classic": CudaKernel("classic", None, _by_channels),  # only `bench` launches it
}


def source_of(op: Op) -> str:
    return kernel_of(op, KERNELS).source


def layout_of(op: Op, channels: int, aligned_pointers: bool = True) -> Layout:
    vector, width = kernel_of(op, KERNELS).vector, op.size if op.is_multihead else channels
    return Layout(channels, bool(vector) and aligned_pointers and width % vector == 0)


def defines(op: Op, dtype: torch.dtype, t_max: int, layout: Layout | None = None) -> list[str]:
    layout = layout or layout_of(op, Layout().channels)
    sizes = {"T_MAX": t_max, "LANES": LANES, "CHUNKS": CHUNKS, "STEPS": STEPS}
    sizes |= {
        "THREADS": THREADS,
        "BACKWARD_SLICE": BACKWARD_SLICE,
        "SIZE": op.size,
    } | multihead_glue.DEFINES
    sizes |= {"ALIGNED": int(layout.aligned)} | kernel_of(op, KERNELS).constants(op.size, layout)
    element = str(dtype).removeprefix("torch.").upper()
    own = kernel_of(op, KERNELS).defines
    return [f"-DELEMENT_{element}", *own, *(f"-D{name}={size}" for name, size in sizes.items())]


def sources(op: Op) -> dict[str, str]:
    return read_sources(f"{source_of(op)}.cu", "*.cuh", "shared/*.h")


def geometry(op: Op, batch: int, time: int, channels: int, t_max: int) -> Geometry:
    return kernel_of(op, KERNELS).geometry(Problem(batch, time, channels, op.size, t_max))


class _Launch(NamedTuple):
    """All of a launch that depends only on shapes and types."""

    kernel: Any
    sizes: tuple[int, ...]  # of the grid, the block and the dynamic shared memory
    ranges: list[tuple[int, tuple[int, ...]]]  # (index, LaunchRange's sizes), in launch order
    arguments: ArgumentBlock


class CudaBackend(CompiledBackend):
    name = "cuda"
    kernels = KERNELS
    backward_slice_length = BACKWARD_SLICE
    skips_frozen_params = True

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
        self.sm_count = _call(driver.cuDeviceGetAttribute, count, card)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, card)
        self._launches: dict[tuple[object, ...], _Launch] = {}
        self._modules: dict[tuple[object, ...], Any] = {}
        self.description = "NVRTC {}.{}, sm_{}, T_MAX {}".format(*nvrtc.version(), self.arch, t_max)

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        save_every = kernel_of(op, KERNELS).save_every
        assert save_every
        per_launch = math.ceil(min(time, self.t_max) / save_every)
        return math.ceil(time / self.t_max), per_launch * state.numel()

    def some_lerps(
        self, op: Op, params: Tensor, x: Tensor, state: Tensor | None, indices: Sequence[int]
    ) -> list[Tensor]:
        self._check(op, (params, x), state)
        return glue.some_lerps(self, op, params, x, state, indices)

    def launch(self, op: Op, direction: str, like: Tensor, arguments: list[Any]) -> None:
        values, aligned = flattened(arguments)
        key = op.name, op.size, direction, like.dtype, self._shape_of(op, like), aligned
        # Autograd's thread may have no current context, or that of another card.
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            if key not in self._launches:
                if len(self._launches) >= MAX_LAUNCHES:
                    self._launches.clear()
                self._launches[key] = self._prepare(op, direction, like, arguments, aligned)
            kernel, sizes, ranges, block = self._launches[key]
            stream, cu_seqlens = self.stream(), self.cu_seqlens_address(op)
            with block.lock:
                for index, launch_range in ranges:
                    if len(ranges) > 1:
                        values[_SAVED] = arguments[_SAVED][index].data_ptr()
                    block.fill((*launch_range, cu_seqlens), values)
                    _call(driver.cuLaunchKernel, kernel, *sizes, stream, block.address, 0)
        finally:
            driver.cuCtxPopCurrent()

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def cubin(self, op: Op, dtype: torch.dtype, layout: Layout | None = None) -> bytes:
        options = defines(op, dtype, self.t_max, layout)
        return nvrtc.compile_cubin(f"{source_of(op)}.cu", sources(op), options, self.arch).image

    def _shape_of(self, op: Op, like: Tensor) -> tuple[int, int, int]:
        return *self.sequences_in(op, like), like.shape[2]

    def _prepare(
        self, op: Op, direction: str, like: Tensor, arguments: list[Any], aligned: bool
    ) -> _Launch:
        batch, time, channels = self._shape_of(op, like)
        kernel, layout = kernel_of(op, KERNELS), layout_of(op, channels, aligned)
        problem = Problem(batch, time, channels, op.size, self.t_max, direction, layout.aligned)
        blocks, x, y = kernel.geometry(problem)
        longest = self.t_max if kernel.save_every else time
        ranges: list[tuple[int, tuple[int, ...]]] = [
            (index, (batch, time, channels, start, min(longest, time - start)))
            for index, start in enumerate(range(0, time, longest))
        ]
        return _Launch(
            self._kernel(op, direction, like.dtype, layout),
            (blocks, 1, 1, x, y, 1, 0),
            ranges if direction == "forward" else ranges[::-1],
            ArgumentBlock(arguments),
        )

    def _kernel(self, op: Op, direction: str, dtype: torch.dtype, layout: Layout) -> Any:
        build = source_of(op), *defines(op, dtype, self.t_max, layout)
        if build not in self._modules:
            self._modules[build] = _call(driver.cuModuleLoadData, self.cubin(op, dtype, layout))
        name = f"{op.name}_{direction}".encode()
        return _call(driver.cuModuleGetFunction, self._modules[build], name)


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function.__name__} gave {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(
            f"{function.__name__} gave {status.name}. Check that the NVIDIA driver is new enough "
            "for torch's CUDA version; `rwkvtrain doctor` shows both"
        )
    return results[0] if results else None
