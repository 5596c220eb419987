"""The ops: what each takes, which formula specifies it, and which source implements it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.ops import reference


class Kind(Enum):
    PARAMETER = "(channels), in fp32"
    TABLE = "(2 + size, channels), in fp32"
    SEQUENCE = "(batch, time, channels), in the type of the matrix products"
    STREAM = "(batch, time, channels), in fp32: the residual stream"


@dataclass(frozen=True)
class Op:
    """Its kernels are `NAME_forward` and `NAME_backward`, in `cuda/SOURCE.cu` and `cuda/cpu`."""

    name: str
    source: str
    inputs: tuple[Kind, ...]
    formula: Callable[..., Any]
    state_rows: int = 0  # a state is shaped (batch, rows, channels)
    size: int = 0  # a compile-time constant
    output_type: torch.dtype | None = None  # where no input has it

    def shapes(self, batch: int, time: int, channels: int) -> list[tuple[int, ...]]:
        small = {Kind.PARAMETER: (channels,), Kind.TABLE: (2 + self.size, channels)}
        return [small.get(kind, (batch, time, channels)) for kind in self.inputs]

    def empty_state(self, like: Tensor) -> Tensor:
        batch, _, channels = like.shape
        dtype = torch.promote_types(like.dtype, torch.float32)
        state = like.new_zeros((batch, self.state_rows, channels), dtype=dtype)
        if self.formula is reference.wkv4:
            state[:, 2] = reference.EMPTY_TOP
        return state


_P, _S, _R = Kind.PARAMETER, Kind.SEQUENCE, Kind.STREAM
WKV4 = Op("wkv4", "wkv4", (_P, _P, _S, _S, _S), reference.wkv4, state_rows=3)
LIF = Op("lif", "lif", (_R, _S), reference.lif, state_rows=1)
GATED_LIF = Op("gated_lif", "lif", (_R, _S, _S), reference.gated_lif, state_rows=1)
GATED_ADD = Op("gated_add", "pointwise", (_R, _S, _S), reference.gated_add)
SQUARED_RELU = Op("squared_relu", "pointwise", (_S,), reference.squared_relu)
# These two take numbers as well, so each has a method of its own in Backend.
DROPOUT = Op("dropout", "pointwise", (_R,), reference.dropout)
CROSS_ENTROPY = Op("cross_entropy", "loss", (_S,), reference.cross_entropy)
MOST_MIXES = 6


@functools.cache
def mix(count: int, dtype: torch.dtype) -> Op:
    formula = functools.partial(reference.mix, dtype=dtype)
    return Op("mix", "mix", (Kind.TABLE, _R), formula, 1, count, dtype)


def every_op(dtype: torch.dtype) -> tuple[Op, ...]:
    """One of each op that `Backend.run` takes."""
    return WKV4, LIF, GATED_LIF, GATED_ADD, SQUARED_RELU, mix(3, dtype)


def random_inputs(
    op: Op, shape: tuple[int, int, int], dtype: torch.dtype, seed: int = 0, key_range: float = 3
) -> list[Tensor]:
    """On the CPU, in the ranges that training meets."""
    generator = torch.Generator().manual_seed(seed)
    ranges = [(-2.0, 4.0)] * len(op.inputs)
    if op.formula is reference.wkv4:
        ranges = [(-8, 3), (-3, 3), (-key_range, key_range), (-2, 2), (-4, 4)]
    inputs = []
    for kind, size, (low, high) in zip(op.inputs, op.shapes(*shape), ranges, strict=True):
        values = low + (high - low) * torch.rand(size, generator=generator, device="cpu")
        inputs.append(values.to(dtype if kind is _S else torch.float32))
    if op.formula is reference.wkv4:
        inputs[0] = -inputs[0].exp()
    return inputs
