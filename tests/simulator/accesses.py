"""Tell the card which memory a piece of work touches, so that it finds races and stale buffers."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tests.simulator import library

# By recorded call: its name, and the tensors that it uses from outside the graph's own memory.
_borrowed: list[tuple[str, list[StorageWeakRef]]] = []


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """This runs for every operator, where torch's pytree would take longer than the work."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def on_card(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and leaf.is_cuda]


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """In elements, from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def announce(read: Iterable[Tensor], written: Iterable[Tensor]) -> None:
    """For the next piece of work that this thread submits."""
    ranges = [
        (x.data_ptr(), extent(x.shape, x.stride()) * x.element_size(), is_written)
        for is_written, tensors in enumerate((read, written))
        for x in tensors
        if x.numel()
    ]
    numbers = (ctypes.c_uint64 * (3 * len(ranges)))(*leaves(ranges))
    library().simulator_announce(numbers, len(ranges))


def watch_lifetimes(name: str, tensors: Iterable[Tensor]) -> None:
    """During a recording: each replay is to check that these still exist.

    The card alone cannot tell, since torch's allocator keeps freed memory and hands it out again.
    """
    if not library().simulator_is_recording():
        return
    storages = [
        StorageWeakRef(tensor.untyped_storage())
        for tensor in tensors
        if tensor.numel()
        and not library().simulator_is_graph_memory(ctypes.c_void_p(tensor.data_ptr()))
    ]
    if storages:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        library().simulator_check_at_replay(stream, _check_lifetimes, len(_borrowed))
        _borrowed.append((name, storages))


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _check_lifetimes(number: int) -> None:
    name, storages = _borrowed[number]
    if any(storage.expired() for storage in storages):
        library().simulator_fault(f"stale buffer: a replayed {name} uses a freed tensor".encode())
