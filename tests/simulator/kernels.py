"""Our own kernels on the simulated card: NVRTC's real cubins, run as the emulator's twins."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tests.simulator import accesses, library

_KERNEL_INFO = b".nv.info."  # the start of a section's name; the kernel's own name follows
_SIZED_RECORD, _ARGUMENT_INFO = 4, 0x17


def give_twins_to(backend: Any) -> None:
    real_cubin, real_launch = backend.cubin, backend.launch

    def cubin(self: Any, *build: Any) -> bytes:
        from tests.emulator import twin_of

        image, twin = real_cubin(self, *build), bytes(twin_of(self.t_max, *build))
        library().simulator_begin_module()
        for name, sizes in _argument_sizes(image).items():
            numbers = (ctypes.c_int * len(sizes))(*sizes)
            library().simulator_add_kernel(name, numbers, len(sizes), twin)
        return image

    def launch(self: Any, op: Any, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        tensors = [leaf for leaf in accesses.leaves(arguments) if isinstance(leaf, Tensor)]
        assert not self.packing or self.packing.cu_seqlens.is_cuda
        assert all(tensor.is_cuda for tensor in tensors), f"{op.name} got a tensor of the host"
        accesses.watch_lifetimes(op.name, tensors)
        accesses.announce([], tensors)  # which of them it only reads is not known here
        real_launch(self, op, direction, sequence, arguments)

    backend.cubin, backend.launch = cubin, launch


def _argument_sizes(cubin: bytes) -> dict[bytes, list[int]]:
    """By kernel. A recording has to copy the arguments, and a launch does not give their sizes."""
    return {
        name.removeprefix(_KERNEL_INFO): [size for _, size in sorted(_arguments_in(contents))]
        for name, contents in _sections(cubin)
        if name.startswith(_KERNEL_INFO)
    }


def _sections(elf: bytes) -> Iterator[tuple[bytes, bytes]]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    entries = [struct.unpack_from("<I20xQQ", elf, table + n * entry_size) for n in range(count)]
    _, names_start, _ = entries[names_index]
    for name_offset, start, size in entries:
        name_start = names_start + name_offset
        yield elf[name_start : elf.index(0, name_start)], elf[start : start + size]


def _arguments_in(info: bytes) -> Iterator[tuple[int, int]]:
    """Each argument's place and size."""
    at = 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        at += 4
        if form == _SIZED_RECORD:
            if attribute == _ARGUMENT_INFO:
                place, flags = struct.unpack_from("<4xH2xI", info, at)
                yield place, flags >> 18
            at += length
