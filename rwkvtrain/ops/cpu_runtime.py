"""Settings of the process that make training on a CPU faster, undone when it ends."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from rwkvtrain.base import console
from rwkvtrain.ops import compiler
from rwkvtrain.ops.backend import Backend, BackendError
from rwkvtrain.ops.cpu import CpuBackend


@contextmanager
def tuned(backend: Backend) -> Iterator[None]:
    with ExitStack() as stack:
        if isinstance(backend, CpuBackend):
            # Trained weights and their gradients can be so small that matrix products stall.
            backend.flush_denormals(True)
            stack.callback(backend.flush_denormals, False)
            if sys.platform == "linux" and (pool := _memory_pool()):
                pool.use_pool(True)
                stack.callback(pool.use_pool, False)
        yield


@functools.cache
def _memory_pool() -> ctypes.CDLL | None:
    """The one source that needs torch's headers, and the one that training can do without."""
    home = Path(torch.__file__).parent
    flags = ["-O1", "-std=c++20", "-fPIC", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    try:
        command = compiler.find()
        return compiler.load("cpu/allocator", command, flags, torch.__version__)
    except BackendError as error:
        cause = str(error).rpartition(". ")[0]
        console.warn(f"Steps are slower without the memory pool, which needs C++20: {cause}.")
        return None
