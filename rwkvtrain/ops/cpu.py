"""The native CPU backend: `cuda/cpu/*.cpp`, built through ninja and called through ctypes."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.ops import compiler
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, as_c
from rwkvtrain.ops.heads import ANCHOR_EVERY

SAVE_EVERY = 16


class _Shape(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("batch", "time", "channels", "size", "threads")]


class CpuBackend(CompiledBackend):
    name = "cpu"
    device = torch.device("cpu")
    mix_rows = 64

    def __init__(self) -> None:
        command = compiler.find()
        flags = ["-O3", "-std=c++17", "-fPIC", "-fno-math-errno"]
        flags += [f"-DSAVE_EVERY={SAVE_EVERY}", f"-DMIX_ROWS={self.mix_rows}"]
        flags += compiler.first_accepted(command, "-march=native", "-mcpu=native")
        # With GCC this binds to the OpenMP runtime that torch has loaded, so they share threads.
        flags += compiler.first_accepted(command, "-fopenmp")
        macros = compiler.macros(command, flags)
        self._library = compiler.load("cpu", command, flags, macros)
        heads = [*flags, f"-DANCHOR_EVERY={ANCHOR_EVERY}"]
        self._head_library = functools.cache(
            lambda size: compiler.load("cpu/heads", command, [*heads, f"-DSIZE={size}"], macros)
        )
        known = {"__AVX512F__": "AVX-512", "__AVX2__": "AVX2", "__ARM_NEON": "NEON"}
        vectors = next((known[name] for name in known if f"#define {name} 1" in macros), "128-bit")
        threads = "OpenMP" if "-fopenmp" in flags else "one thread: the compiler lacks OpenMP"
        self.description = f"native C++, {vectors}, {threads}"

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        return (math.ceil(time / SAVE_EVERY) * state.numel(),)

    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        library = self._head_library(op.size) if op.source == "heads" else self._library
        kernel = getattr(library, f"{op.name}_{direction}")
        kernel(_Shape(*sequence.shape, op.size, torch.get_num_threads()), *map(as_c, arguments))

    def flush_denormals(self, on: bool) -> None:
        """In every thread of torch's pool; torch's own switch reaches only the caller's."""
        self._library.flush_denormals(torch.get_num_threads(), on)
