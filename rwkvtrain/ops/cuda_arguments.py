"""A kernel's arguments in the form that cuLaunchKernel takes: laid out once, and then refilled."""

import ctypes
import struct
import threading
from collections.abc import Sequence

from torch import Tensor

from rwkvtrain.ops.compiled import MAX_POINTERS, Argument

ALIGNMENT = 16  # bytes in the widest load
_LAUNCH_RANGE = "5iP"  # batch, time, channels, start, length and cu_seqlens; see cuda/common.cuh


def flattened(arguments: Sequence[Argument]) -> tuple[list[int | float], bool]:
    """(addresses and numbers, whether all tensors that vector loads may touch are aligned)."""
    values: list[int | float] = []
    low_bits = 0
    for argument in arguments:
        if argument is None:
            values.append(0)
        elif isinstance(argument, Tensor):
            values.append(address := argument.data_ptr())
            if address % ALIGNMENT and argument.ndim > 1:  # seeds and vectors are read singly
                low_bits |= address
        elif isinstance(argument, (int, float)):
            values.append(argument)
        else:
            for tensor in argument:
                values.append(address := 0 if tensor is None else tensor.data_ptr())
                low_bits |= address
            values += [0] * (MAX_POINTERS - len(argument))
    return values, low_bits % ALIGNMENT == 0


class ArgumentBlock:
    """For a `LaunchRange`, then arguments of the same kinds as `example`.

    Hold `lock` from `fill` until the launch returns, by when the driver has its own copy.
    """

    def __init__(self, example: Sequence[Argument]) -> None:
        codes = [_LAUNCH_RANGE, *map(_code_of, example)]
        self._layout = struct.Struct("".join(codes))
        self._memory = (ctypes.c_uint64 * (self._layout.size // 8 + 1))()
        ends = (struct.calcsize("".join(codes[: index + 1])) for index in range(len(codes)))
        starts = [end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)]
        base = ctypes.addressof(self._memory)
        self._pointers = (ctypes.c_void_p * len(codes))(*(base + start for start in starts))
        self.address = ctypes.addressof(self._pointers)
        self.lock = threading.Lock()

    def fill(self, launch_range: Sequence[int], values: Sequence[int | float]) -> None:
        self._layout.pack_into(self._memory, 0, *launch_range, *values)


def _code_of(argument: Argument) -> str:
    if argument is None or isinstance(argument, Tensor):
        return "P"
    if isinstance(argument, int | float):
        return "i" if isinstance(argument, int) else "f"
    return f"{MAX_POINTERS}P"
