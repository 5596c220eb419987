"""The ops in plain torch: the specification that the compiled kernels are checked against.

Sequences are shaped (batch, time, channels) and states (batch, rows, channels). The arithmetic
runs in the state's type, which is fp32 or better, and outputs take the inputs' type.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EMPTY_TOP = -1e38
NORM_EPS = 1e-5

# What a gradient is multiplied by: 0 asks for none. A tensor stays on the device, unread.
Scale = float | Tensor


def wants_gradient(scale: Scale) -> bool:
    return isinstance(scale, Tensor) or scale != 0


def wkv4(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, gate: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """sigmoid(gate) times the average of the values so far.

    The current value has weight exp(bonus + key), and one from n + 1 steps ago has weight
    exp(n * decay + key). The state's rows are the numerator, the denominator and the exponent `top`
    that both are divided by. The returned `top` only sets a scale, so no gradient flows through it.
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


def lif(stream: Tensor, current: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The stream plus the spikes of a leaky integrate-and-fire neuron.

    Its time constant is 2, its threshold 1, and it resets to 0.
    """
    membrane = state[:, 0]
    spikes = []
    for x in current.to(state.dtype).unbind(1):
        charged = membrane + (x - membrane) / 2
        spikes.append(step(charged - 1))
        membrane = charged * (1 - spikes[-1])
    return stream + torch.stack(spikes, dim=1), membrane[:, None]


def gated_lif(stream: Tensor, value: Tensor, gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return lif(stream, torch.sigmoid(gate.to(stream.dtype)) * value, state)


def gated_add(stream: Tensor, value: Tensor, gate: Tensor) -> Tensor:
    return stream + torch.sigmoid(gate.to(stream.dtype)) * value


def squared_relu(x: Tensor) -> Tensor:
    active = F.relu(x)
    return active * active  # not square(), which autocast on CUDA would widen to fp32


def dropout(stream: Tensor, rate: float, seed: int | Tensor) -> Tensor:
    """The mask is a hash of place and seed, so backward can make it again instead of keeping it."""
    places = torch.arange(stream.numel(), device=stream.device).view(stream.shape)
    kept = _scrambled(_scrambled(places & 0xFFFFFFFF) ^ seed) >> 8 >= drop_below(rate)
    return stream * kept * (1 / (1 - rate))


def drop_below(rate: float) -> int:
    return round(rate * 2**24)


def _scrambled(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
    return bits ^ bits >> 16


def mix(
    table: Tensor, stream: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """The stream itself, then mixes of its layer norm with that of the token before.

    The table's rows are the norm's weight, its bias, and each mix's share of the current token.
    The state is the last token's norm.
    """
    weight, bias, *shares = table
    normed = F.layer_norm(stream, weight.shape, weight, bias, NORM_EPS)
    before = torch.cat([state, normed[:, :-1]], dim=1)
    change = normed - before
    mixes = [(before + change * share).to(dtype) for share in shares]
    return [stream, *mixes], normed[:, -1:].clone()  # a view would keep the sequence alive


def cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, penalty: float, scale: Scale
) -> Tensor:
    """Per row: its cross-entropy and its largest logit squared, or zeros if its target is negative.

    Unless `scale` is 0, `logits` is overwritten with `scale` times the gradient of the entropy
    plus `penalty` times the square. Columns from `vocab_size` on are padding, and get zero.
    """
    wide = logits[:, :vocab_size].to(torch.promote_types(logits.dtype, torch.float32))
    wanted, scored = targets[:, None].clamp(min=0), targets[:, None] >= 0
    top, likeliest = wide.max(1, keepdim=True)
    logs = wide.log_softmax(1)
    results = torch.where(scored, torch.cat([-logs.gather(1, wanted), top * top], dim=1), 0)
    if wants_gradient(scale):
        slopes = logs.exp_().scatter_add_(1, wanted, -torch.ones_like(top))
        slopes.scatter_add_(1, likeliest, 2 * penalty * top)
        logits[:, :vocab_size] = slopes.mul_(scale).masked_fill_(~scored, 0)
        logits[:, vocab_size:] = 0
    return results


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
