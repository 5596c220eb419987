"""Settings of the process that make training on a CPU faster, undone when it ends."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.cpu import CpuBackend

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@contextmanager
def tuned(device: torch.device, backend: Backend) -> Iterator[None]:
    with ExitStack() as stack:
        if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            stack.enter_context(_memory_kept())
        if isinstance(backend, CpuBackend):
            # Trained weights and their gradients can be so small that matrix products stall.
            backend.flush_denormals(True)
            stack.callback(backend.flush_denormals, False)
        yield


@contextmanager
def _memory_kept() -> Iterator[None]:
    """Otherwise each large tensor comes fresh from the system, and pays a fault for every page."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 65536)  # glibc's default
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)  # the most that glibc would choose by itself
        libc.malloc_trim(0)
