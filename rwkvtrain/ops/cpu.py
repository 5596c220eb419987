"""The native CPU backend: `cuda/cpu/*.cpp`, built through ninja and called through ctypes."""

import ctypes
import math
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.ops.backend import BackendError
from rwkvtrain.ops.build import cached_build, read_sources
from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, as_c

SAVE_EVERY = 16
LIBRARY = "kernels.so"
_CURE = "Install g++ (Debian: apt-get install g++), or set CXX to a C++17 compiler"


class _Shape(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("batch", "time", "channels", "size", "threads")]


class CpuBackend(CompiledBackend):
    name = "cpu"
    device = torch.device("cpu")
    mix_rows = 64

    def __init__(self) -> None:
        compiler = _find_compiler()
        flags = ["-O3", "-std=c++17", "-fPIC", "-fno-math-errno"]
        flags += [f"-DSAVE_EVERY={SAVE_EVERY}", f"-DMIX_ROWS={self.mix_rows}"]
        flags += _first_accepted(compiler, "-march=native", "-mcpu=native")
        # With GCC this binds to the OpenMP runtime that torch has loaded, so they share threads.
        flags += _first_accepted(compiler, "-fopenmp")
        # The macros name the compiler's version and every CPU feature that it will use.
        macros = _run_compiler(compiler, *flags, "-dM", "-E")
        if macros.returncode:
            raise BackendError(f"{shlex.join(compiler)} does not work: {_cause(macros)}. {_CURE}")
        sources = read_sources("cpu", "*.cpp", "*.h")
        key = (sources, compiler, flags, sorted(macros.stdout.splitlines()), platform.libc_ver())
        folder = cached_build("cpu", key, lambda draft: _build(draft, sources, compiler, flags))
        try:
            self._library = ctypes.CDLL(str(folder / LIBRARY))
        except OSError as error:
            raise BackendError(f"cannot load the build ({error}). Delete {folder}") from None
        known = {"__AVX512F__": "AVX-512", "__AVX2__": "AVX2", "__ARM_NEON": "NEON"}
        vectors = next((known[macro] for macro in known if macro in macros.stdout), "128-bit")
        threads = "OpenMP" if "-fopenmp" in flags else "one thread: the compiler lacks OpenMP"
        self.description = f"native C++, {vectors}, {threads}"

    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        return (math.ceil(time / SAVE_EVERY) * state.numel(),)

    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        kernel = getattr(self._library, f"{op.name}_{direction}")
        kernel(_Shape(*sequence.shape, op.size, torch.get_num_threads()), *map(as_c, arguments))

    def flush_denormals(self, on: bool) -> None:
        """In every thread of torch's pool; torch's own switch reaches only the caller's."""
        self._library.flush_denormals(torch.get_num_threads(), on)


def _find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not (path := shutil.which(chosen[0])):
            raise BackendError(f"CXX names {chosen[0]}, which was not found. {_CURE}")
        return [str(Path(path).absolute()), *chosen[1:]]
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BackendError(f"no C++ compiler was found. {_CURE}")


def _run_compiler(compiler: list[str], *flags: str) -> subprocess.CompletedProcess[str]:
    return _run([*compiler, *flags, "-x", "c++", os.devnull])


def _first_accepted(compiler: list[str], *flags: str) -> list[str]:
    for flag in flags:
        if _run_compiler(compiler, flag, "-shared", "-o", os.devnull).returncode == 0:
            return [flag]
    return []


def _build(folder: Path, sources: dict[str, str], compiler: list[str], flags: list[str]) -> None:
    # Building on copies keeps the user's paths, with their spaces, out of the ninja file.
    for name, text in sources.items():
        (folder / name).write_text(text, encoding="utf-8")
    units = [name for name in sources if name.endswith(".cpp")]
    command = shlex.join([*compiler, *flags]).replace("$", "$$")
    rules = [
        f"rule compile\n  command = {command} -c $in -o $out",
        f"rule link\n  command = {command} -shared $in -o $out",
        *(f"build {unit}.o: compile {unit}" for unit in units),
        f"build {LIBRARY}: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    (folder / "build.ninja").write_text("\n".join(rules) + "\n", encoding="utf-8")
    result = _run([_find_ninja(), "-C", str(folder)])
    if result.returncode:
        raise BackendError(f"{shlex.join(compiler)} failed: {_cause(result)}. {_CURE}")


def _find_ninja() -> str:
    # The package's copy comes first: it is not on PATH unless the environment was activated.
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = None
    if found := shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja"):
        return found
    raise BackendError("ninja was not found. Run: pip install ninja")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"cannot run {command[0]}: {error.strerror}. {_CURE}") from None


def _cause(result: subprocess.CompletedProcess[str]) -> str:
    lines = (result.stdout + result.stderr).strip().splitlines()
    fallback = lines[-1] if lines else f"exit status {result.returncode}"
    return next((line for line in lines if "error" in line.lower()), fallback).strip()[:200]
