"""The ops in plain torch: the specification that the compiled kernels are checked against.

Sequences are shaped (batch, time, channels) and states (batch, rows, channels). The arithmetic
runs in the state's type, which is fp32 or better, and outputs take the inputs' type.
"""

import math
from typing import Any

import torch
from torch import Tensor

EMPTY_TOP = -1e38


def empty_wkv4_state(like: Tensor) -> Tensor:
    """Rows: numerator, denominator, and the exponent `top` that both are divided by."""
    state = _zero_state(like, rows=3)
    state[:, 2] = EMPTY_TOP
    return state


def empty_lif_state(like: Tensor) -> Tensor:
    return _zero_state(like, rows=1)


def wkv4(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, gate: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """sigmoid(gate) times the average of the values so far.

    The current value has weight exp(bonus + key), and one from n + 1 steps ago has weight
    exp(n * decay + key). The returned `top` only sets a scale, so no gradient flows through it.
    """
    numerator, denominator, top = state.unbind(1)
    decay, bonus = decay.to(state.dtype), bonus.to(state.dtype)
    averages = []
    for k, v in zip(key.to(state.dtype).unbind(1), value.to(state.dtype).unbind(1), strict=True):
        peak = torch.maximum(top, k + bonus).detach()
        past, now = torch.exp(top - peak), torch.exp((k - peak) + bonus)
        averages.append((past * numerator + now * v) / (past * denominator + now))

        # Subtracting the exponents first is exact, so the rounding of `top` cancels out.
        peak = torch.maximum(top + decay, k).detach()
        past, now = torch.exp((top - peak) + decay), torch.exp(k - peak)
        numerator, denominator, top = past * numerator + now * v, past * denominator + now, peak
    output = torch.sigmoid(gate.to(state.dtype)) * torch.stack(averages, dim=1)
    return output.to(key.dtype), torch.stack([numerator, denominator, top], dim=1)


def lif(current: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Leaky integrate-and-fire: time constant 2, threshold 1, reset to 0."""
    membrane = state[:, 0]
    spikes = []
    for x in current.to(state.dtype).unbind(1):
        charged = membrane + (x - membrane) / 2
        spikes.append(step(charged - 1))
        membrane = charged * (1 - spikes[-1])
    return torch.stack(spikes, dim=1).to(current.dtype), membrane[:, None]


def step(z: Tensor) -> Tensor:
    """1 where z >= 0, else 0, with the arctangent surrogate as its gradient."""
    return _Step.apply(z)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return (z >= 0).to(z.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        return grad / (1 + (math.pi * z) ** 2)


def _zero_state(like: Tensor, rows: int) -> Tensor:
    batch, _, channels = like.shape
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_zeros((batch, rows, channels), dtype=dtype)
