"""The ops: what each takes, which formula specifies it, and which source implements it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.ops import head_reference, reference


class Kind(Enum):
    PARAMETER = "(channels), in fp32"
    TABLE = "(table_rows, channels), in fp32"
    SEQUENCE = "(batch, time, channels), in the type of the matrix products"
    STREAM = "(batch, time, channels), in fp32"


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
    table_rows: int = 0
    outputs: int = 1

    def shapes(self, batch: int, time: int, channels: int) -> list[tuple[int, ...]]:
        small = {Kind.PARAMETER: (channels,), Kind.TABLE: (self.table_rows, channels)}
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
# By name: rows of the table, further inputs, outputs.
_HEAD_OPS = {
    "wkv5": (1, (_S,) * 3, 1),
    "wkv6": (1, (_S,) * 4, 1),
    "wkv7": (1, (_S,) * 6, 1),
    "mix6": (5, (_S,) * 7, 5),
    "keys7": (3, (_S,) * 2, 3),
    "values7": (1, (_S,) * 3, 1),
    "norm6": (3, (_R,) + (_S,) * 4, 1),
    "norm7": (3, (_R,) + (_S,) * 4, 1),
}


@functools.cache
def mix(count: int, dtype: torch.dtype) -> Op:
    formula = functools.partial(reference.mix, dtype=dtype)
    return Op("mix", "mix", (Kind.TABLE, _R), formula, 1, count, dtype, 2 + count)


@functools.cache
def head_op(name: str, size: int) -> Op:
    """An op of RWKV-5, 6 or 7, for heads of `size` channels. Recurrences give fp32."""
    rows, kinds, outputs = _HEAD_OPS[name]
    formula = functools.partial(getattr(head_reference, name.replace("5", "6")), size)
    state_rows = size if name.startswith("wkv") else 0
    return Op(name, "heads", (Kind.TABLE, *kinds), formula, state_rows, size, None, rows, outputs)


def head_ops(size: int) -> tuple[Op, ...]:
    return tuple(head_op(name, size) for name in _HEAD_OPS)


def every_op(dtype: torch.dtype) -> tuple[Op, ...]:
    """One of each op that `Backend.run` takes, but for the head ops."""
    return WKV4, LIF, GATED_LIF, GATED_ADD, SQUARED_RELU, mix(3, dtype)


def random_inputs(
    op: Op, shape: tuple[int, int, int], dtype: torch.dtype, seed: int = 0, key_range: float = 3
) -> list[Tensor]:
    """On the CPU, in the ranges that training meets."""
    generator = torch.Generator().manual_seed(seed)
    ranges = [(-2.0, 4.0)] * len(op.inputs)
    if op.formula is reference.wkv4:
        ranges = [(-8, 3), (-3, 3), (-key_range, key_range), (-2, 2), (-4, 4)]
    elif op.source == "heads":
        ranges = [(-7, 2) if op.state_rows else (-1, 1)] + [(-1.5, 1.5)] * (len(op.inputs) - 1)
    inputs = []
    for kind, size, (low, high) in zip(op.inputs, op.shapes(*shape), ranges, strict=True):
        values = low + (high - low) * torch.rand(size, generator=generator, device="cpu")
        inputs.append(values.to(dtype if kind is _S else torch.float32))
    if op.formula is reference.wkv4:
        inputs[0] = -inputs[0].exp()
    if op.name == "wkv7":  # anything but a unit key would let the state grow without bound
        unit = torch.nn.functional.normalize(inputs[5].unflatten(2, (-1, op.size)), dim=3)
        inputs[5:] = unit.flatten(2), unit.flatten(2) * inputs[6].sigmoid()
    return inputs
